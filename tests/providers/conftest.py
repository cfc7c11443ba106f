import time
from contextlib import AsyncExitStack

import pytest

from moebus.store.sqlite import SqliteStore
from tests.providers.support import open_harness


@pytest.fixture
async def start_harness(tmp_path):
    """`await start_harness(settings)`. A test's harnesses share one store, like separate processes."""
    async with AsyncExitStack() as stack:

        async def start(settings):
            store = await stack.enter_async_context(SqliteStore(tmp_path / "state.db").lifespan())
            await stack.enter_async_context(store.heartbeat.lifespan())
            return await stack.enter_async_context(open_harness(store, settings))

        yield start


@pytest.fixture
def advance_clock(time_machine):
    """Advance the wall clock by a number of seconds."""
    return lambda seconds: time_machine.move_to(time.time() + seconds)
