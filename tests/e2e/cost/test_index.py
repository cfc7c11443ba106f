"""The request index counts each usage record once, in any order."""

import asyncio
import itertools
import time
from contextlib import closing

import pytest

from bus.protocols import Record
from edge.http.request_index.index import MIGRATIONS
from moebus.core.sqlite import open_database
from tests.edge.console.outcomes import build_result_record, build_usage_record, create_key_headers
from tests.edge.console.test_requests import fetch_indexed
from tests.support import pipeline_config, running


async def fetch_costs(gateway):
    rows = (await fetch_indexed(gateway, "/v1/requests"))["data"]
    return [row["known_cost"] for row in rows], (await fetch_indexed(gateway, "/v1/overview"))["total"]["usd"]


async def test_detail_of_indexed_request_does_not_wait_for_stalled_index(gateway, monkeypatch):
    await gateway.edge.bus.publish([build_result_record("indexed", at=time.time() - 5, cost=1.0)])
    assert await fetch_costs(gateway) == ([1.0], 1.0)
    history = gateway.edge.request_index
    monkeypatch.setattr(history, "_sync_topics", asyncio.Event().wait)
    monkeypatch.setattr(type(history).sync_with_log, "__defaults__", (600,))
    async with asyncio.timeout(30):
        assert (await gateway.http.get("/v1/requests/indexed")).json()["cost"] == 1.0


async def test_order_and_repetition_of_records_do_not_change_cost(gateway):
    timestamp = time.time() - 5
    orders = list(itertools.permutations(range(3)))
    for index, order in enumerate(orders):
        result = build_result_record(f"r{index}", at=timestamp, cost=1.0)
        traced_call = result.event.trace[0].calls[0]
        background = build_usage_record(f"r{index}", timestamp, 4.0)
        records = [result, background, build_usage_record(f"r{index}", timestamp, None, call=traced_call)]
        for record_index in (*order, *order):
            await gateway.edge.bus.publish([Record.from_event(records[record_index].event)])
            await fetch_indexed(gateway, "/v1/requests")
    assert await fetch_costs(gateway) == ([5.0] * len(orders), 5.0 * len(orders))


async def test_usage_record_matches_only_request_with_its_owner_and_time(gateway):
    timestamp = time.time() - 5
    await gateway.edge.bus.publish(
        [
            build_result_record("same", at=timestamp, cost=1.0),
            build_result_record("same", at=timestamp + 1, cost=2.0),
            build_result_record("same", at=timestamp + 2, owner="ada", cost=4.0),
            build_usage_record("same", timestamp, 8.0),
            build_usage_record("same", timestamp + 2, 16.0),
            Record("usage", b"not JSON", b"key"),
        ]
    )
    assert await fetch_costs(gateway) == ([4.0, 2.0, 9.0], 31.0)
    assert (await fetch_indexed(gateway, "/v1/overview", await create_key_headers(gateway, "ada")))["total"][
        "usd"
    ] == 4.0


async def test_unpriced_background_call_is_named_and_leaves_known_cost(gateway):
    timestamp = time.time() - 5
    usage = [build_usage_record("r", timestamp, None), build_usage_record("r", timestamp, 2.0, started_at=1.0)]
    await gateway.edge.bus.publish([build_result_record("r", at=timestamp, cost=1.0), *usage])
    (row,) = (await fetch_indexed(gateway, "/v1/requests"))["data"]
    assert (row["cost"], row["known_cost"], row["unpriced_models"], row["calls"]) == (None, 3.0, "learner@lab", 3)
    total = (await fetch_indexed(gateway, "/v1/overview"))["total"]
    assert (total["usd"], total["background_usd"], total["unpriced"]) == (3.0, 2.0, 1)


@pytest.mark.parametrize("index_state", ["kept", "deleted", "first_format"])
async def test_restart_keeps_cost(tmp_path, upstream, index_state):
    timestamp, path = time.time() - 5, tmp_path / "data" / "requests.db"
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream)) as gateway:
        await gateway.edge.bus.publish(
            [build_result_record("r", at=timestamp, cost=1.0), build_usage_record("r", timestamp, 4.0)]
        )
        assert await fetch_costs(gateway) == ([5.0], 5.0)
    if index_state != "kept":
        path.unlink()
    if index_state == "first_format":
        with closing(open_database(path, MIGRATIONS[:1])) as database:
            insert_request(database, timestamp)
    async with running.run_gateway(tmp_path, pipeline_config.build_config(upstream)) as gateway:
        assert await fetch_costs(gateway) == ([5.0], 5.0)


def insert_request(database, timestamp):
    columns = "topic, part, position, logged_at, id, owner, received_at, known_cost"
    database.execute(
        f"INSERT INTO requests ({columns}) VALUES ('judge.done', 0, 0, ?, 'r', 'admin', ?, 1)", (timestamp, timestamp)
    )
    database.execute("INSERT INTO positions VALUES ('judge.done', 0, 1)")
