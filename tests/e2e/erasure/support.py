"""Traffic that leaves a marker string in every store, and searches for it."""

import json
import subprocess

from bus.protocols import Record
from tests.memory import support as memory
from tests.support import pipeline_config
from tests.support.running import wait_until

# Lower case letters only, so that the full-text index and the search column hold them unchanged.
SECRETS = {"alice-zq": "zqalicesecret", "bob-zq": "zqbobsecret"}
ERASED_USER, OTHER_USER = SECRETS
ERASED_TEXT, OTHER_TEXT = SECRETS.values()
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object", "properties": {}}}}]


def create_script():
    return memory.build_script(general=lambda request: f"Noted: {request.body['messages'][-1]['content'][-200:]}")


def create_settings(**changes):
    return memory.build_settings(log_bodies=True, **{"tuning": memory.TUNING} | changes)


async def send_traffic(gateway, user):
    """A document, a pipeline request, a direct request, a job, an imported note and a dead letter."""
    http, secret = gateway.http, SECRETS[user]
    document = {"source": f"{secret}.md", "text": f"Quillon Harbour is guarded by {secret.title()}. {secret}"}
    replies = [
        await http.post("/v1/memory", params={"user": user}, json=document),
        await http.post(
            "/v1/chat/completions", json=pipeline_config.build_chat_body(f"Who is {secret}?", "both", user=user)
        ),
        await http.post(
            "/v1/chat/completions", json=pipeline_config.build_chat_body(secret, "general@lab", user=user, tools=TOOLS)
        ),
        await http.post(
            "/v1/jobs?wait=30",
            json=pipeline_config.build_chat_body(f"{secret} " * 900, "both", user=user, id=f"job-{secret[2]}"),
        ),
    ]
    assert [reply.text for reply in replies if not reply.is_success] == []
    note = {"notes": [{"source": "notes", "text": f"A note on {secret}."}], "owner": "admin", "user": user}
    malformed_job = json.dumps({"owner": "admin", "user": user, "messages": secret}).encode()
    await gateway.edge.bus.publish(
        [Record("ingest", json.dumps(note).encode()), Record("request.received", malformed_job)]
    )

    async def is_logged():
        return all(
            [secret in str(await gateway.read_events(topic)) for topic in ("direct.done", "dead.letters", "judge.done")]
        )

    await wait_until(is_logged)
    await wait_until_consumed(gateway)


async def wait_until_consumed(gateway):
    async def has_no_lag():
        progress = await gateway.edge.log.get_group_lag({"curate": "judge.done", "ingest": "ingest", "learn": "learn"})
        return not any(group.lag for group in progress.values())

    await wait_until(has_no_lag, 90)


async def read_routes(gateway):
    """The text of every route that shows requests or knowledge."""
    paths = ["/v1/requests", "/v1/requests.csv", "/v1/dead-letters", "/v1/jobs/job-a", "/v1/jobs/job-b"]
    paths += ["/v1/jobs/job-a/events", "/v1/jobs/job-b/events", "/v1/memory/export?all_users=true&owner=admin"]
    await gateway.http.get("/v1/requests.csv")  # waits until the index is complete
    paths += [f"/v1/requests/{row['id']}" for row in (await gateway.http.get("/v1/requests")).json()["data"]]
    return {path: (await gateway.http.get(path)).text for path in paths}


async def erase_user(gateway, user=ERASED_USER):
    return await gateway.http.delete("/v1/memory", params={"everything": "true", "owner": "admin", "user": user})


def find_files(directory, *texts):
    """The names of the files under `directory` whose bytes contain one of `texts`, in any case.

    It uses another process: closing a database file in this one would release SQLite's POSIX locks.
    """
    patterns = [argument for text in texts for argument in ("-e", text)]
    result = subprocess.run(["grep", "-rliaF", *patterns, "."], cwd=directory, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stderr
    return sorted(name.removeprefix("./") for name in result.stdout.splitlines())
