import pytest

from tests.dialects.clients import CLIENTS


@pytest.fixture(params=[(name, stream) for name in CLIENTS for stream in (False, True)], ids=str)
def open_conversation(request):
    """Factory for a conversation through an official SDK, parametrized by dialect and streaming."""
    name, stream = request.param
    return lambda gateway: CLIENTS[name](gateway.url, stream)
