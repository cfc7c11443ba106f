"""Resource limits of the built-in tools, and the process pool that enforces them."""

import asyncio
import sys

import psutil
import pytest

from moebus.core.errors import MoebusError
from moebus.tools.builtin.process_pool import MAX_PROCESSES, ToolProcessPool
from tests.support.running import wait_until
from tests.tools.support import find_child_processes

WORKER_MODULE = "moebus.tools.builtin.subprocess_main"
UNBOUNDED_CALL = ("calculate", {"expression": "factorial(10^9)"})
FAST_CALL = ("calculate", {"expression": "6*7"})


@pytest.fixture
async def process_pool():
    process_pool = ToolProcessPool(cpu_seconds=1.5)
    yield process_pool
    await process_pool.close()
    assert not find_child_processes(WORKER_MODULE)


async def test_calls_share_bounded_pool_without_api_keys(process_pool, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "secret")
    results = await asyncio.gather(*(process_pool.call_tool("calculate", {"expression": f"{n}^2"}) for n in range(50)))
    assert results == [str(n * n) for n in range(50)]
    assert ["LAB_KEY" in child.environ() for child in find_child_processes(WORKER_MODULE)] == [False] * MAX_PROCESSES

    for call, reason in (
        (("calculate", {"expression": "1/0"}), "undefined"),
        (("rm", {}), "Call one of calculate"),
        (("calculate", ["1"]), "an object of arguments"),
        (("statistics_calc", {"numbers": [1] * 200_000}), "may have 262144 bytes"),
    ):
        with pytest.raises(MoebusError, match=reason):
            await process_pool.call_tool(*call)


@pytest.mark.parametrize(
    "call", [UNBOUNDED_CALL, ("unit_convert", {"value": 1, "from_unit": "m**9**9**9", "to_unit": "m"})]
)
async def test_cpu_limit_stops_call_and_next_call_succeeds(process_pool, call):
    with pytest.raises(MoebusError, match="exceeded its CPU limit"):
        await process_pool.call_tool(*call)
    assert await process_pool.call_tool(*FAST_CALL) == "42"


async def test_slow_call_does_not_block_others_and_is_cancellable():
    process_pool = ToolProcessPool(cpu_seconds=600)
    slow_call = asyncio.create_task(process_pool.call_tool(*UNBOUNDED_CALL))
    await wait_until(lambda: find_child_processes(WORKER_MODULE))
    assert await process_pool.call_tool(*FAST_CALL) == "42" and not slow_call.done()
    slow_call.cancel()
    await asyncio.wait([slow_call])
    await process_pool.close()
    assert not find_child_processes(WORKER_MODULE)


async def test_killed_worker_process_raises_error(process_pool):
    call = asyncio.create_task(process_pool.call_tool(*UNBOUNDED_CALL))
    (await wait_until(lambda: find_child_processes(WORKER_MODULE)))[0].kill()
    with pytest.raises(MoebusError, match="ended with status -9"):
        await call


async def test_worker_exits_when_parent_is_killed():
    script = (
        f"import asyncio; from {ToolProcessPool.__module__} import {ToolProcessPool.__name__} as Pool\n"
        "async def main():\n"
        f"    pool = Pool(); print(await pool.{ToolProcessPool.call_tool.__name__}(*{FAST_CALL}), flush=True)\n"
        "    await asyncio.Event().wait()\n"
        "asyncio.run(main())"
    )
    server = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE)
    try:
        assert await server.stdout.readline() == b"42\n"
        (worker,) = psutil.Process(server.pid).children()
    finally:
        server.kill()
        await server.wait()

    def has_exited():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await wait_until(has_exited)
