import pytest

from tests.memory import support


@pytest.fixture(autouse=True)
def relaxed_timeouts(tuning):
    tuning.update(support.TUNING)


@pytest.fixture
def start_memory_gateway(start_gateway, upstream):
    """`await start_memory_gateway(**overrides)` starts moebus with memory enabled and returns an admin client."""
    upstream.script = support.build_script()

    async def start_client(**overrides):
        gateway = await start_gateway(**support.build_settings(**overrides))
        await gateway.edge.services.embedder.embed_query("Load the model.")
        return support.MemoryClient(gateway, upstream)

    return start_client


@pytest.fixture
async def client(start_memory_gateway):
    return await start_memory_gateway()
