"""The admin API for premature stop patterns, and the review queue."""

import time
from functools import partial

import pytest

from moebus.agents import stop_samples
from moebus.agents.patterns import PatternStore
from stages.direct.stop_review import get_redacted_tail
from tests.agents.support import CHAT_PATH, build_agent_request
from tests.edge.console.outcomes import create_key_headers
from tests.support import pipeline_config
from tests.support.pipeline_config import respond_in_sequence
from tests.support.running import wait_until

UNMATCHED_TEXT = "Onwards into the source tree."


async def is_retried(gateway, upstream, text, headers=None):
    upstream.script, upstream.requests = respond_in_sequence(text), []
    assert (await gateway.http.post(CHAT_PATH, json=build_agent_request(), headers=headers)).status_code == 200
    return len(upstream.requests) == 2


async def list_review_queue(gateway, headers=None, **query):
    return (await gateway.http.get("/v1/endings", params=query, headers=headers)).json()["data"]


async def test_pattern_can_be_tested_created_updated_disabled_and_deleted(gateway, upstream):
    http = gateway.http
    test_result = await http.post("/v1/patterns/try", json={"text": UNMATCHED_TEXT, "pattern": "ONWARDS  into"})
    assert (test_result.json()["premature"], await is_retried(gateway, upstream, UNMATCHED_TEXT)) == (True, False)
    added = (await http.post("/v1/patterns", json={"pattern": "onwards into"})).json()
    assert added in (await http.get("/v1/patterns")).json()["data"]
    assert (await http.post("/v1/patterns/try", json={"text": UNMATCHED_TEXT})).json()["pattern_id"] == added["id"]
    path = f"/v1/patterns/{added['id']}"
    for change, expect_retry in [
        ({}, True),
        ({"pattern": "^onwards"}, False),
        ({"kind": "regex"}, True),
        ({"enabled": False}, False),
        ({"enabled": True}, True),
    ]:
        assert (await http.patch(path, json=change)).status_code == 200
        assert await is_retried(gateway, upstream, UNMATCHED_TEXT) == expect_retry, change
    assert [(await http.delete(path)).status_code for _ in range(2)] == [200, 404]
    assert not await is_retried(gateway, upstream, UNMATCHED_TEXT)


async def test_pattern_test_route_matches_runtime_retry_decision(gateway, upstream):
    tools = build_agent_request()["tools"]
    for text, reason in {
        'read(path="a")': "near_call",
        '{"name": "read", "arguments": {"path": 1}}': "markup",
        '{"name": "Ann", "age": 3}': None,
        "(no content)": "empty",
        "Let me check.": "announcement",
    }.items():
        test_result = (await gateway.http.post("/v1/patterns/try", json={"text": text, "tools": tools})).json()
        assert (test_result["reason"], test_result["premature"]) == (reason, await is_retried(gateway, upstream, text))
    rejected = await gateway.http.post("/v1/patterns/try", json={"text": "", "tools": [{"name": "read"}]})
    assert (rejected.status_code, rejected.json()["error"]["param"]) == (400, "tools[0].function")


async def test_built_in_patterns_can_be_disabled_and_restored(gateway, upstream):
    for pattern in (await gateway.http.get("/v1/patterns")).json()["data"]:
        assert (await gateway.http.patch(f"/v1/patterns/{pattern['id']}", json={"enabled": False})).status_code == 200
    assert not await is_retried(gateway, upstream, "Let me check.")
    assert await is_retried(gateway, upstream, "")
    await gateway.http.delete("/v1/patterns/let-me")
    assert await is_retried(gateway, upstream, "Let me check.")


async def test_invalid_pattern_returns_400(gateway):
    for source, expected_message in [
        ("(", "not a valid"),
        ("(?R)", "not a valid"),
        ("a*", "every reply"),
        ("((a{999}){999}){999}", "too many repeats"),
        ("a" * 5000, "4000"),
    ]:
        reply = await gateway.http.post("/v1/patterns", json={"pattern": source, "kind": "regex"})
        assert (reply.status_code, expected_message in reply.text) == (400, True), source


async def test_backtracking_pattern_is_disabled_as_too_slow(gateway, upstream):
    slow_pattern, text = {"pattern": "(a|aa)+$", "kind": "regex"}, "a" * 200 + "!"
    assert "takes over" in (await gateway.http.post("/v1/patterns/try", json=slow_pattern | {"text": text})).text
    await gateway.http.post("/v1/patterns", json=slow_pattern)
    assert [await is_retried(gateway, upstream, text) for _ in range(3)] == [False] * 3
    patterns = (await gateway.http.get("/v1/patterns")).json()["data"]
    assert [pattern["pattern"] for pattern in patterns if pattern["too_slow"]] == [slow_pattern["pattern"]]


async def test_pattern_change_propagates_to_other_process(gateway):
    other_patterns = PatternStore(gateway.edge.services.store)
    async with other_patterns.lifespan():
        added = (await gateway.http.post("/v1/patterns", json={"pattern": "onwards"})).json()
        assert await wait_until(lambda: other_patterns.find_match(UNMATCHED_TEXT)) == added["id"]


async def test_stop_sample_is_queued_classified_and_promoted(gateway, upstream):
    verdict = '```json\n{"premature": true, "reasoning": "It goes on."}\n```'
    upstream.script = pipeline_config.build_script(
        general="An early secret. " + "Filler. " * 100 + UNMATCHED_TEXT, critic=verdict
    )
    await gateway.http.post(CHAT_PATH, json=build_agent_request())
    (sample,) = await wait_until(lambda: list_review_queue(gateway))
    assert (len(sample["tail"]), sample["tail"].endswith(UNMATCHED_TEXT), sample["premature"]) == (300, True, None)
    assert upstream.models_called == ["general"]
    assert (await gateway.http.put("/v1/endings/classifier", json={"model": "typo"})).status_code == 400
    await gateway.http.put("/v1/endings/classifier", json={"model": "critic@lab"})
    (sample,) = await wait_until(lambda: list_review_queue(gateway, premature=True))
    assert (sample["reasoning"], "early secret" in upstream.requests[-1].text) == ("It goes on.", False)
    promoted = await gateway.http.post(f"/v1/endings/{sample['id']}/promote")
    assert (promoted.status_code, promoted.json()["pattern"]) == (201, UNMATCHED_TEXT[:-1])
    assert (await list_review_queue(gateway), await is_retried(gateway, upstream, UNMATCHED_TEXT)) == ([], True)


async def test_classifier_is_charged_to_key_and_respects_budget(gateway, upstream):
    upstream.script = pipeline_config.build_script(
        critic='{"premature": true}'
    )  # the mock server reports 15 tokens per call
    await gateway.http.put("/v1/endings/classifier", json={"model": "critic@lab"})
    high_budget_key, low_budget_key = (
        await create_key_headers(gateway, "ann", tokens_per_day=1000),
        await create_key_headers(gateway, "bob", tokens_per_day=15),
    )

    async def list_classified_samples(key):
        return [
            sample for sample in await list_review_queue(gateway, key) if sample["premature"] or sample["reasoning"]
        ]

    for key, verdict, tokens in ((high_budget_key, True, 30), (low_budget_key, None, 15)):
        await gateway.http.post(CHAT_PATH, json=build_agent_request(), headers=key)
        (sample,) = await wait_until(partial(list_classified_samples, key))
        used_tokens = (await gateway.http.get("/v1/me", headers=key)).json()["key"]["usage"]["day"]["tokens"]
        assert (sample["premature"], used_tokens) == (verdict, tokens)


async def test_stop_sample_access_is_limited_to_owner_and_admins(gateway, upstream):
    ann, bob = await create_key_headers(gateway, "ann"), await create_key_headers(gateway, "bob")
    await is_retried(gateway, upstream, "Not for the queue.", ann | {"cache-control": "no-store"})
    await is_retried(gateway, upstream, "I set password=hunter2 for you.", ann)
    (sample,) = await wait_until(lambda: list_review_queue(gateway, ann))
    assert sample["tail"] == "I set password=[secret] for you."
    assert (await list_review_queue(gateway), await list_review_queue(gateway, bob)) == ([sample], [])
    path = f"/v1/endings/{sample['id']}"
    for method, url, key, status in [
        ("DELETE", path, bob, 404),
        ("POST", f"{path}/promote", ann, 403),
        ("GET", "/v1/patterns", ann, 403),
        ("POST", "/v1/patterns", ann, 403),
        ("PUT", "/v1/endings/classifier", ann, 403),
        ("DELETE", "/v1/endings/x", ann, 404),
        ("DELETE", path, ann, 200),
    ]:
        assert (await gateway.http.request(method, url, headers=key)).status_code == status, url


async def test_deleting_all_memory_deletes_stop_samples(gateway, upstream):
    for user in ("ann", "bob"):
        await is_retried(gateway, upstream, f"Done for {user}.", {"x-openwebui-user-id": user})

    async def has_both_samples():
        return len(await list_review_queue(gateway)) == 2

    await wait_until(has_both_samples)
    await gateway.http.delete("/v1/memory", params={"everything": True, "user": "ann"})
    assert [sample["tail"] for sample in await list_review_queue(gateway)] == ["Done for bob."]
    await gateway.http.delete("/v1/memory", params={"everything": True})
    assert await list_review_queue(gateway) == []


async def test_review_queue_is_bounded_and_expires_samples(gateway, monkeypatch):
    monkeypatch.setattr(stop_samples, "MAX_SAMPLES", 3)
    store = gateway.edge.services.agents.stop_samples
    for index, age_days in enumerate([0, 0, 0, 6, 8]):
        fields = {"owner": "ann", "request_id": "r", "model": "m", "suggestion": ""}
        await store.add(stop_samples.StopSample(at=time.time() - age_days * 86400, tail=str(index), **fields))

    async def has_expected_samples():
        return [sample["tail"] for sample in await list_review_queue(gateway)] == ["3", "2"]

    await wait_until(has_expected_samples)


@pytest.mark.parametrize(
    ("prefix", "secret"),
    [
        ("Use ", "sk-" + "made-up-" * 3),
        ("export AWS_ACCESS_KEY_ID=", "AKIA" + "X" * 16),
        ("DB_PASSWORD: ", "'two words'"),
        ('{"api_key": ', '"plain"'),
        ("The password is ", "swordfish"),
        ("Authorization: Bearer ", "abc"),
        ("It is ", "9f8e7d6c5b4a39281706f5e4d3c2b1a0"),
        ("", "-----BEGIN RSA PRIVATE KEY-----\n" + "abc\n" * 800 + "-----END RSA PRIVATE KEY-----"),
    ],
    ids=lambda text: text[:12],
)
def test_secrets_are_redacted(prefix, secret):
    assert get_redacted_tail(f"{prefix}{secret} in postgres://me:pw@db/app") == (
        f"{prefix}[secret] in postgres://[secret]@db/app"
    )
