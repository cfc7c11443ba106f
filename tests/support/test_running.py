"""The wait helpers time out with a message that locates the cause."""

import asyncio

import pytest

from tests.support.running import wait_until


async def test_timeout_names_condition_and_last_value():
    def list_results():
        return []

    location = f"test_running.py:{list_results.__code__.co_firstlineno}"
    with pytest.raises(TimeoutError, match=rf"list_results at .*{location} last returned \[\]"):
        await wait_until(list_results, 0.01)


async def test_hanging_condition_times_out():
    with pytest.raises(TimeoutError, match="never returned"):
        await wait_until(asyncio.Event().wait, 0.01)


async def test_timeout_from_condition_propagates():
    def raise_timeout():
        raise TimeoutError("from the condition")

    with pytest.raises(TimeoutError, match=r"^from the condition$"):
        await wait_until(raise_timeout)


def test_unready_process_times_out(spawn_process):
    with pytest.raises(TimeoutError, match="`moebus --help` is not ready after 0 s"):
        spawn_process("--help").wait_until_ready(timeout_s=0)
