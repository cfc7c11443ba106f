import pytest

from tests.edge.gateway.support import MockEmbeddingServer, build_pool_config


@pytest.fixture
def start_vendor_pool(start_gateway, upstream):
    """Start a gateway on a pool of vendors. The arguments are those of `build_pool_config`, without `upstream`."""
    return lambda *arguments, **overrides: start_gateway(**build_pool_config(upstream, *arguments, **overrides))


@pytest.fixture
async def gateway(start_vendor_pool):
    return await start_vendor_pool()


@pytest.fixture
def embedding_server(upstream):
    return MockEmbeddingServer(upstream)
