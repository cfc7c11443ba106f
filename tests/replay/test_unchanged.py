"""An unchanged replay makes no call and returns the same answers, and no replay modifies live state.

Traffic generation dominates the run time, so PYTEST_REPLAY_REQUESTS defaults to 200.
The full run is `PYTEST_REPLAY_REQUESTS=1000 pytest tests/replay/test_unchanged.py`.
"""

import os
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing

import pytest
import redis
from aiokafka.admin import AIOKafkaAdminClient

from bus.topics import load_topics
from moebus.memory.graph.passage import Namespace
from stages.registry import REGISTRY
from tests.memory.support import MemoryClient
from tests.replay import traffic
from tests.replay.support import count_live_calls, run_replay, write_json
from tests.support.running import run_gateway

REQUEST_COUNT = int(os.environ.get("PYTEST_REPLAY_REQUESTS", 200))  # a multiple of 200
LEASE_KEYS = re.compile("edge:|providers:busy")  # the stopped server's leases, which expire by TTL


async def snapshot_stores(gateway, settings):
    """Return every SQLite row, Redis key and Kafka offset."""
    snapshot, data_dir = {}, gateway.options.data_dir
    for path in data_dir.rglob("*"):
        if path.suffix in (".db", ".sqlite3") and "replays" not in path.parts:
            with closing(sqlite3.connect(path)) as database:
                snapshot |= {(path.name, row): 1 for row in database.iterdump()}
    if settings:
        with redis.from_url(settings["redis"]) as client:
            snapshot |= {("redis", key.decode()): client.dump(key) for key in client.scan_iter(count=10_000)}
        for topic in load_topics():
            snapshot[topic, "ends"] = [offset_range.end for offset_range in await gateway.edge.log.get_ranges(topic)]
        admin = AIOKafkaAdminClient(bootstrap_servers=settings["kafka"])
        await admin.start()
        for group, _ in await admin.list_consumer_groups():
            snapshot[group, "offsets"] = await admin.list_consumer_group_offsets(group)
        await admin.close()
    return snapshot


@pytest.mark.timeout(600)
async def test_mixed_requests_replay_from_each_stage_with_no_call_and_no_write(tmp_path, upstream, bus):
    upstream.records_reviews = True  # a replay must not make these calls either
    upstream.script, searches = traffic.build_script(), []
    upstream.pages["/search"] = lambda request: searches.append(request) or traffic.SEARCH_RESULTS
    async with run_gateway(tmp_path, traffic.build_config(upstream, **bus)) as gateway:
        admin = MemoryClient(gateway, upstream).with_headers(x_api_key=gateway.edge.authenticator.local_token)
        key = await admin.request_json("POST", "/v1/keys", json={"owner": "ada", "tokens_per_day": 10**9})
        ada = admin.with_headers(x_api_key=key["secret"])
        await traffic.send_traffic(ada, REQUEST_COUNT, cancel_count=10)
        await ada.wait_until_idle()
        assert_traffic_coverage(
            [*await gateway.read_events("judge.done"), *await gateway.read_events("direct.done")], semantic=not bus
        )

        # Change the cache and the graph after recording, while the server is running.
        await gateway.edge.services.memory.delete_origin("ada", Namespace("ada").origins[0], time.time())
        await ada.ingest_document("harbour.md", "Quillon Harbour is guarded by Piet Brand.")
        searches.clear()
        upstream.requests.clear()
        for stage in reversed(REGISTRY.pipeline):
            report = await run_replay(gateway.options, "--from-stage", stage)
            assert (report["examples"], report["skipped"], count_live_calls(report)) == ([], {"cut_short": 10}, {})
            assert (report["requests"]["compared"], report["requests"]["changed"]) == (REQUEST_COUNT, 0)
            assert report["baseline"] == report["candidate"]
        assert upstream.requests == searches == []
        assert report["requests"]["untouched"] == REQUEST_COUNT // len(
            traffic.REQUEST_BUILDERS
        )  # the /v1/chat requests

    # The server has stopped, so only a replay could modify the stores.
    before = await snapshot_stores(gateway, bus)
    graph_template = write_json(tmp_path / "graphed.json", traffic.build_single_expert("general", enable_graphrag=True))
    for change in (["--live"], ["--template", graph_template]):
        report = await run_replay(gateway.options, *change, "--sample", 100 / REQUEST_COUNT)
        assert report["requests"]["changed"] > 20
    assert count_live_calls(report)["memory:graph"] > 20 and len(upstream.requests) > 100
    after = await snapshot_stores(gateway, bus)
    assert [key for key in after if before.get(key) != after[key]] == []
    assert [key for key in before if key not in after and not LEASE_KEYS.search(key[1])] == []


def assert_traffic_coverage(events, semantic):
    counts = Counter()
    for event in events:
        decisions = [step["decision"] or {} for step in event["trace"]]
        results = [result for decision in decisions for result in decision.get("results", [])]
        calls = [call for step in event["trace"] for call in step["calls"]]
        path = "direct" if event["request"]["direct"] else "pipeline" if event["request"]["edge"] else "job"
        counts.update({f"{path} {'hit' if event['cached'] else event['status']}"})
        counts.update({call["purpose"] for call in calls} | {result["doubt"] for result in results})
        counts.update({decision.get("chosen_by") for decision in decisions})
        counts["rounds"] += any("missing" in decision for decision in decisions)
        counts["knowledge"] += any(decision.get("knowledge") for decision in decisions)
        counts["tried again"] += event["request"]["chat"]["model"] == "flaky" and any(call["error"] for call in calls)
    expected = ["router", "classifier", "planner", "judge", "reader", "search", "tool", "mcp", "retry", "kanban"]
    expected += ["rounds", "knowledge", "tried again", "low_confidence", "disagreement", *["verifier"] * semantic]
    expected += [f"{path} {status}" for path in ("direct", "pipeline") for status in ("ok", "error", "hit")]
    assert [name for name in [*expected, "job ok", "job error"] if counts[name] < REQUEST_COUNT // 200] == [], counts
