"""Data that a release wrote opens whole. Every check goes through the HTTP API, the CLI or a documented topic."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from aiokafka import AIOKafkaConsumer

NEW_ANSWER = "Answered after the upgrade."
CACHED_QUESTION = "What is the tallest mountain in Peru?"
CACHED_ANSWER = "The tallest mountain in Peru is Huascaran."


def project_fields(actual, expected):
    """Return `actual` without the fields that `expected` lacks, since a later release may add fields."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: project_fields(actual[name], expected[name]) for name in expected if name in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(project_fields, actual, expected, strict=True))
    return actual


def assert_preserved(actual, expected):
    assert project_fields(actual, expected) == expected


def assert_rows_preserved(actual, expected, *key_fields):
    """Each row of `expected` is in `actual` exactly once. Other tests add rows."""
    assert expected
    for row in expected:
        assert_preserved(
            [candidate for candidate in actual if all(candidate[name] == row[name] for name in key_fields)], [row]
        )


def parse_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def get_recorded(installation, path):
    return installation.manifest["responses"][path]


def send_question(installation, key, model, question, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": question}], **fields}
    return installation.send_request(key, "POST", "/v1/chat/completions", json=body)


def capture_prompt(installation, key, model, question, **fields):
    """Return the prompt that the answering model received."""
    start_index = len(installation.upstream.requests)
    response = send_question(installation, key, model, question, **fields)
    assert response.status_code == 200, response.text
    calls = installation.upstream.requests[start_index:]
    (prompt,) = [call.text for call in calls if call.model == "general" and question in call.text]
    return prompt


def create_key(installation, owner):
    """Return the name of a new key, so that a test's calls do not change the usage of a stored key."""
    name = uuid4().hex
    created = installation.request_json("admin", "POST", "/v1/keys", json={"owner": owner, "name": name})
    installation.manifest["keys"][name] = created["secret"]
    return name


def search_passages(installation, question, **query):
    passages = installation.get_json("app", "/v1/memory/search", q=question, **query)["passages"]
    return [passage["text"] for passage in passages]


def test_keys_keep_their_settings_and_usage(installation):
    listed = installation.get_json("admin", "/v1/keys")["data"]
    recorded = get_recorded(installation, "/v1/keys")["data"]
    # The waiting jobs are charged to the admin key, and other tests call models with the restricted key.
    expected = [
        {name: value for name, value in key.items() if name != "usage" or key["name"] not in ("admin", "restricted")}
        for key in recorded
    ]
    assert_rows_preserved(listed, expected, "id")
    assert_preserved(installation.get_json("app", "/v1/me"), get_recorded(installation, "/v1/me"))
    output = installation.run_command("keys", "list", "--json")
    assert [key["id"] for key in recorded if key["id"] not in output] == []


@pytest.mark.parametrize(
    ("key", "model", "status"),
    [
        (None, "stored", 401),
        ("revoked", "stored", 401),
        ("restricted", "stored", 200),
        ("restricted", "general@lab", 403),
        ("exhausted", "general@lab", 429),
    ],
)
def test_keys_keep_their_restrictions(installation, key, model, status):
    response = send_question(installation, key, model, "Say hello.")
    assert response.status_code == status, response.text


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("admin", "/v1/templates/stored"),
        ("app", "/v1/templates/private"),
        ("admin", "/v1/profiles/coder"),
        ("app", "/v1/jobs/succeeded"),
        ("app", "/v1/jobs/failed"),
        ("admin", "/v1/dead-letters"),
    ],
)
def test_stored_resources_are_unchanged(installation, key, path):
    assert_preserved(installation.get_json(key, path), get_recorded(installation, path))


def test_stored_templates_and_profiles_serve_requests(installation):
    key = create_key(installation, "app")
    assert send_question(installation, key, "private", "Say hello.").status_code == 200
    assert send_question(installation, create_key(installation, "other"), "private", "Say hello.").status_code == 404
    tools = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object", "properties": {}}}}]
    assert "Prefer small commits." in capture_prompt(installation, key, "coder", "Read the README.", tools=tools)


def test_custom_roles_and_stop_patterns_are_unchanged(installation):
    roles = [role for role in get_recorded(installation, "/v1/roles")["roles"] if role["name"] == "reviewer"]
    assert_rows_preserved(installation.get_json("admin", "/v1/roles")["roles"], roles, "name")
    patterns = [row for row in get_recorded(installation, "/v1/patterns")["data"] if row["pattern"] == "onwards into"]
    assert_rows_preserved(installation.get_json("admin", "/v1/patterns")["data"], patterns, "id")


def test_finished_job_that_is_submitted_again_returns_its_stored_result(installation):
    question = "What is 6 times 7?"
    job = {"model": "neither", "messages": [{"role": "user", "content": question}], "id": "succeeded", "expected": "42"}
    result = installation.request_json("app", "POST", "/v1/jobs?wait=60", json=job)
    assert_preserved(result, get_recorded(installation, "/v1/jobs/succeeded"))
    assert not any(question in call.text for call in installation.upstream.requests)


async def consume_first_record(address, topic):
    async with (
        asyncio.timeout(60),
        AIOKafkaConsumer(topic, bootstrap_servers=address, auto_offset_reset="earliest") as consumer,
    ):
        return json.loads((await consumer.getone()).value)


def test_each_unfinished_job_runs_exactly_once(installation):
    job_ids = ["queued", "produced" if installation.kafka_address else "interrupted"]
    installation.wait_until_idle()
    for job_id in job_ids:
        result = installation.get_json("admin", f"/v1/jobs/{job_id}", owner="batch", wait=60)
        assert (result["status"], result["answer"]) == ("ok", NEW_ANSWER)
    prompts = [call.text.lower() for call in installation.upstream.requests]
    call_counts = Counter(job_id for job_id in job_ids for prompt in prompts if f"{job_id} job." in prompt)
    assert call_counts == dict.fromkeys(job_ids, 1)
    if installation.kafka_address:
        result = asyncio.run(consume_first_record(installation.kafka_address, "batch.results"))
        assert (result["id"], result["answer"]) == ("produced", NEW_ANSWER)


@pytest.mark.parametrize("path", ["/v1/memory", "/v1/memory?user=alice"])
def test_memory_lists_documents_and_learned_answers(installation, path):
    assert_preserved(installation.get_json("app", path), get_recorded(installation, path))


def export_memory(installation, key):
    response = installation.send_request(key, "GET", "/v1/memory/export?all_users=true")
    assert response.status_code == 200, response.text
    return sorted(parse_jsonl(response.text), key=lambda passage: passage["text"])


def read_released_export(installation, *field_names):
    passages = parse_jsonl((installation.directory / "memory-export.jsonl").read_text())
    assert len(passages) == 4
    field_names += ("source", "kind", "title", "text", "facts", "user", "local", "learned_at")
    return sorted(({name: row[name] for name in field_names} for row in passages), key=lambda row: row["text"])


def test_memory_exports_every_passage(installation):
    expected = read_released_export(installation, "model", "request", "doubts", "derived_from")
    assert_preserved(export_memory(installation, "app"), expected)


def test_memory_export_can_be_imported(installation):
    key = create_key(installation, "importer")
    content = (installation.directory / "memory-export.jsonl").read_bytes()
    installation.request_json(key, "POST", "/v1/memory/import", content=content)
    installation.wait_until_idle()
    assert_preserved(export_memory(installation, key), read_released_export(installation))


@pytest.mark.parametrize(
    ("owner", "user", "location", "guard", "is_visible"),
    [
        ("app", None, "Quillon Harbour", "Marta Voss", True),
        ("app", "alice", "Juniper Tower", "Petra Kolb", True),
        ("other", None, "Corvin Lighthouse", "Nadia Roth", True),
        ("other", None, "Quillon Harbour", "Marta Voss", False),
        ("app", "bob", "Juniper Tower", "Petra Kolb", False),
        ("app", "alice", "Elder Gate", "Oskar Lind", False),  # an answer with no recorded system prompt
        ("app", "bob", "Elder Gate", "Oskar Lind", False),
    ],
)
def test_passages_reach_only_the_prompts_of_their_readers(installation, owner, user, location, guard, is_visible):
    key, fields = create_key(installation, owner), {"user": user} if user else {}
    prompt = capture_prompt(installation, key, "graph", f"Who is the guard of {location}?", **fields)
    assert (guard in prompt) == is_visible


def test_rebuild_reads_the_ingest_log_and_restores_no_forgotten_source(installation):
    installation.run_command("rebuild")
    installation.wait_until_idle()
    assert_preserved(export_memory(installation, "app"), read_released_export(installation))
    assert "Bruno Falk" not in str(search_passages(installation, "Who guards Ashen Keep?"))
    assert "Marta Voss" in str(search_passages(installation, "Who guards Quillon Harbour?"))


def test_cache_entry_is_served_or_missed_and_can_be_rejected(installation):
    """A release may change the cache key, which makes a stored entry a miss."""
    key = create_key(installation, "app")

    def request_answer():
        response = send_question(installation, key, "cache", CACHED_QUESTION)
        assert response.status_code == 200, response.text
        return response.headers.get("x-moebus-cache") == "hit", response.json()["choices"][0]["message"]["content"]

    assert request_answer() in [(True, CACHED_ANSWER), (False, NEW_ANSWER)]
    feedback = {"request_id": installation.manifest["request_ids"]["cached"], "rating": "bad"}
    installation.request_json(key, "POST", "/v1/feedback", json=feedback)
    installation.wait_until_idle()
    assert request_answer()[1] == NEW_ANSWER


def test_request_index_lists_every_request_with_its_trace(installation):
    installation.wait_until(lambda: installation.get_json("app", "/v1/requests")["complete"])
    recorded = get_recorded(installation, "/v1/requests")["data"]
    assert_rows_preserved(installation.get_json("app", "/v1/requests", limit=1000)["data"], recorded, "id")
    details = {row["id"]: installation.get_json("app", f"/v1/requests/{row['id']}") for row in recorded}
    assert "Air scatters blue light most." in json.dumps(details[installation.manifest["request_ids"]["planned"]])


def test_stored_replay_report_opens(installation):
    report = installation.manifest["replay_report"]
    listed = installation.get_json("admin", "/v1/replays")["data"]
    assert_rows_preserved(listed, get_recorded(installation, "/v1/replays")["data"], "id")
    assert_preserved(installation.get_json("admin", f"/v1/replays/{report['id']}"), report)
    assert report["title"] in installation.send_request("admin", "GET", f"/v1/replays/{report['id']}/report").text


@pytest.mark.parametrize("source", ["log", "export"])
def test_recorded_requests_replay_from_their_recorded_calls(installation, source):
    """A release may change a pipeline's prompts, and so miss their calls. The direct path adds no prompt."""
    expected = installation.manifest["replay_report"]
    until = datetime.fromtimestamp(expected["created_at"], UTC).isoformat()
    selection = ["--file", "requests-export.jsonl"] if source == "export" else ["--until", until]
    report = json.loads(installation.run_command("replay", "--offline", "--json", *selection))
    requests = report["requests"]
    assert requests["selected"] == requests["compared"] + requests["missed"] == expected["requests"]["selected"]
    assert (requests["changed"], report["metrics"]["unreadable"]) == (0, 0)
    assert_preserved(report["calls_by_purpose"]["direct"], expected["calls_by_purpose"]["direct"])
