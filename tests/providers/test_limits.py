import asyncio
import random
import threading
import time

import orjson
import pytest

from moebus.config.providers import Limits
from moebus.core.caller import Caller, Priority
from moebus.core.chat import ChatRequest, Message, ResponseFormat
from moebus.providers.limits.counters import DAY_S, UsageCounter
from moebus.providers.limits.scheduler import LimiterState, ProcessLease
from moebus.store.protocols import StoreUnavailableError
from moebus.store.sqlite import SqliteStore
from tests.providers.support import build_request, configure_one_model, configure_three_models
from tests.support import pipeline_config
from tests.support.running import create_http_client, wait_until, write_config
from tests.support.scripted import MockResponse


@pytest.fixture
def release(upstream):
    """The upstream blocks until this event is set."""
    event = threading.Event()
    upstream.script = lambda request: MockResponse("Done.", release_event=event)
    return event


async def test_two_processes_share_one_limit_on_redis(tmp_path, upstream, valkey, spawn_process):
    settings = configure_one_model(upstream, limits={"rpm": 30}, max_wait_s=0)
    write_config(tmp_path, settings | {"redis": valkey})
    servers = [
        spawn_process("serve", "--port", "0", "--data-dir", str(tmp_path / name)) for name in ("first", "second")
    ]
    urls = [server.wait_until_ready().url for server in servers]
    async with create_http_client(urls[0]) as first, create_http_client(urls[1]) as second:
        requests = [
            http.post("/v1/chat/completions", json=pipeline_config.build_chat_body("Hi", "all"))
            for http in (first, second) * 40
        ]
        replies = await asyncio.gather(*requests)
    assert sorted(reply.status_code for reply in replies) == [200] * 30 + [429] * 50
    assert len(upstream.requests) == 30


def test_sliding_window_never_exceeds_rpm():
    rng, counter, now, send_times = random.Random(1), UsageCounter(), 1e9, []
    for _ in range(5000):
        now += rng.expovariate(rng.choice([0.3, 20]))
        if counter.get_ready_time(Limits(rpm=30), 0, 0, (1.0, 1.0))[0] <= now:
            counter.add(now, 0)
            send_times.append(now)
    assert min(later - earlier for earlier, later in zip(send_times, send_times[30:], strict=False)) > 60
    assert len(send_times) > 0.75 * 30 * (now - 1e9) / 60


@pytest.mark.parametrize(
    ("limits", "reason", "wait_s"),
    [
        ({"rpm": 1}, "RPM limit", 62),
        ({"tpm": 16}, "TPM limit", 62),
        ({"rpd": 1}, "RPD limit", DAY_S / 2),
        ({"tpd": 16}, "daily token cap", DAY_S / 2),
        ({"cooldown_s": 50}, "cooldown (", 50),
    ],
)
async def test_rate_limited_model_is_skipped_until_reset(
    start_harness, upstream, advance_clock, limits, reason, wait_s
):
    advance_clock((DAY_S / 2 - time.time()) % DAY_S)  # to noon: daily counters reset at midnight
    harness = await start_harness(configure_three_models(upstream, limits=limits, max_wait_s=0))
    assert (await harness.chat()).model == "a@one"
    reply = await harness.chat()
    assert reply.model == "b@two" and reply.attempts[0].reason.startswith(reason)
    error = await harness.expect_error("a@one")
    assert error.code == "rate_limited" and wait_s - 30 < error.retry_after_s <= wait_s
    advance_clock(wait_s)
    assert (await harness.chat()).model == "a@one"


async def test_limits_apply_per_endpoint_or_per_model(start_harness, upstream):
    settings = configure_three_models(upstream, limits={"rpm": 3}, model_limits={"rpm": 2}, max_wait_s=0)
    harness, other = await start_harness(settings), await start_harness(settings)
    await harness.chat("a@one"), await other.chat("a@one")
    assert (await harness.expect_error("a@one")).code == "rate_limited"
    await harness.chat("x@one")
    assert (await other.expect_error("y@one")).code == "rate_limited"


async def test_previously_sole_process_counts_usage_of_others(start_harness, upstream):
    harness, other = [
        await start_harness(configure_one_model(upstream, limits={"rpm": 4}, max_wait_s=0)) for _ in range(2)
    ]
    for caller in (harness, harness, harness, other):
        await caller.chat()
    assert (await harness.expect_error()).code == "rate_limited"


async def test_unused_output_tokens_are_refunded(start_harness, upstream):
    harness = await start_harness(configure_one_model(upstream, limits={"tpm": 1000}, max_wait_s=0))
    for _ in range(3):
        await harness.chat(request=build_request(max_tokens=900))
    assert len(upstream.requests) == 3


async def test_repair_counts_against_limit(start_harness, upstream):
    upstream.script = lambda request: "no JSON"
    harness = await start_harness(configure_one_model(upstream, limits={"rpm": 1}, max_wait_s=0))
    assert (await harness.expect_error(request=build_request(response_format=ResponseFormat()))).code == "rate_limited"
    assert len(upstream.requests) == 1


async def test_burst_is_queued(start_harness, upstream):
    harness, started_at = await start_harness(configure_one_model(upstream, limits={"cooldown_s": 0.1})), time.time()
    await asyncio.gather(*(harness.chat() for _ in range(5)))
    assert len(upstream.requests) == 5 and upstream.requests[-1].received_at - started_at >= 0.4


async def test_burst_is_rejected_when_wait_exceeds_max_wait(start_harness, upstream):
    harness = await start_harness(configure_one_model(upstream, limits={"cooldown_s": 20}))
    calls = [asyncio.create_task(harness.chat()) for _ in range(4)]
    await wait_until(lambda: sum(call.done() for call in calls) == 3)
    assert [call.exception().info.code for call in calls[2:]] == ["rate_limited"] * 2
    assert calls[1].cancel()


async def test_concurrency_limit_is_shared_between_processes(start_harness, upstream, release):
    harnesses = [await start_harness(configure_one_model(upstream, max_concurrency=3)) for _ in range(2)]
    calls = asyncio.gather(*(harness.chat() for harness in harnesses * 4))
    await wait_until(
        lambda: len(upstream.requests) >= 3 and sum(harness.count_waiting("lab") for harness in harnesses) == 5
    )
    assert len(upstream.requests) == 3
    release.set()
    assert len(await calls) == 8


async def test_random_cancellation_neither_leaks_nor_exceeds_slots(start_harness, upstream, release):
    rng, harnesses = (
        random.Random(3),
        [await start_harness(configure_one_model(upstream, max_concurrency=3)) for _ in range(2)],
    )
    upstream.script = lambda recorded: MockResponse(
        "Done.", delay=0.002, status=500 if "fail" in recorded.text else 200
    )
    calls = []
    for _ in range(200):
        caller, request = (
            Caller("ann", priority=rng.choice(list(Priority))),
            build_request(rng.choice(["fail", "a", "b"])),
        )
        calls.append(asyncio.create_task(rng.choice(harnesses).chat(request=request, caller=caller)))
        await asyncio.sleep(rng.choice([0, 0, 0.001]))
        rng.choice(calls[-3:] * 2 + calls[:1] * 9).cancel()
        limiter_state = await harnesses[0].model_gateway.failover.limiters["lab"].read_state()
        assert sum(sum(lease.running.values()) for lease in limiter_state.processes.values()) <= 3
    await asyncio.wait(calls)
    upstream.script = lambda recorded: MockResponse("Done.", release_event=release)
    last = asyncio.gather(*(harnesses[0].chat(request=build_request("last")) for _ in range(3)))
    await wait_until(lambda: sum("last" in recorded.text for recorded in upstream.requests) == 3)
    release.set()
    await last


async def test_idle_process_keeps_its_slot_until_its_heartbeat_ends(start_harness, upstream, tmp_path, monkeypatch):
    monkeypatch.setattr("moebus.store.heartbeat.GRACE_PERIOD_S", 0)
    harness = await start_harness(configure_one_model(upstream, max_concurrency=1, max_wait_s=0))
    async with SqliteStore(tmp_path / "state.db").lifespan() as other:
        async with other.heartbeat.lifespan():
            limiter_state = LimiterState(processes={other.heartbeat.process_id: ProcessLease(0.0, {"m": 1}, [])})
            await other.set("providers:ledger:lab", orjson.dumps(limiter_state))
            assert (await harness.expect_error()).code == "overloaded"
        await harness.chat()
    assert len(upstream.requests) == 1


async def test_queue_timeout_returns_overloaded(start_harness, upstream, release):
    harness = await start_harness(configure_one_model(upstream, max_concurrency=1, max_wait_s=0))
    first = asyncio.create_task(harness.chat())
    await wait_until(lambda: upstream.requests)
    assert (await harness.expect_error()).code == "overloaded"
    release.set()
    await first


@pytest.mark.parametrize("processes", [1, 3])
async def test_priority_order_is_interactive_then_job_then_background(start_harness, upstream, release, processes):
    harnesses = [await start_harness(configure_one_model(upstream, max_concurrency=1)) for _ in range(processes)]
    calls = [asyncio.create_task(harnesses[0].chat(request=build_request("first")))]
    await wait_until(lambda: upstream.requests)
    for harness, priority in zip(harnesses * 3, reversed(Priority), strict=False):
        calls.append(
            asyncio.create_task(harness.chat("all", build_request(priority.name), Caller("ann", priority=priority)))
        )
        await wait_until(lambda: sum(harness.count_waiting("lab") for harness in harnesses) == len(calls) - 1)
    release.set()
    await asyncio.gather(*calls)
    assert [request.body["messages"][0]["content"] for request in upstream.requests] == ["first", *Priority.__members__]


async def test_background_calls_leave_reserved_capacity(start_harness, upstream, release):
    harness = await start_harness(configure_one_model(upstream, max_concurrency=2, limits={"rpm": 10}))
    calls = [asyncio.create_task(harness.chat(caller=Caller("ann", priority=Priority.BACKGROUND))) for _ in range(10)]
    await wait_until(lambda: upstream.requests and harness.count_waiting("lab") == 9)
    assert harness.model_gateway.is_idle()
    interactive_call = asyncio.create_task(harness.chat())
    await wait_until(lambda: len(upstream.requests) == 2)
    assert not harness.model_gateway.is_idle()
    release.set()
    await wait_until(lambda: interactive_call.done() and sum(call.done() for call in calls) == 6)
    await asyncio.gather(*(harness.chat() for _ in range(3)))
    assert sum(call.cancel() for call in calls) == 4


async def test_limits_apply_and_calls_continue_during_store_outage(start_harness, upstream, monkeypatch):
    async def raise_unavailable(*_):
        raise StoreUnavailableError

    harness = await start_harness(configure_one_model(upstream, limits={"rpm": 2}, max_wait_s=0))
    await harness.chat()
    names = "get", "set", "compare_and_swap", "get_fields", "set_field", "increment_field"
    methods = {name: getattr(SqliteStore, name) for name in names}
    for method in methods:
        monkeypatch.setattr(SqliteStore, method, raise_unavailable)
    await harness.chat()
    assert (await harness.expect_error()).code == "rate_limited"
    with pytest.raises(StoreUnavailableError):
        await harness.model_gateway.failover.log.sync()
    for method, original in methods.items():
        monkeypatch.setattr(SqliteStore, method, original)
    assert len(await harness.model_gateway.failover.log.list_entries(None, 10, None, None)) == 2


async def test_large_request_processing_yields_event_loop(start_harness, upstream):
    model_gateway, order = (await start_harness(configure_one_model(upstream))).model_gateway, []

    async def make_pass(request):
        await model_gateway.client.yield_event_loop(request)
        order.append("pass")
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, order.append, "other")

    long, many = (
        ChatRequest([Message.from_text("user", "x" * 10**6)]),
        ChatRequest([Message.from_text("user", "x")] * 5000),
    )
    await asyncio.gather(*map(make_pass, (long, many, long)))
    assert order[:5] == ["pass", "other", "pass", "other", "pass"]
