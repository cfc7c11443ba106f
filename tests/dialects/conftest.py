import pytest

from tests.dialects.clients import CLIENTS, build_endpoints, build_minimal_body, parse_sse_events


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(endpoints=build_endpoints(upstream))


@pytest.fixture
def post_request(gateway):
    """Post the dialect's minimal request body with `overrides` applied."""

    async def post_request(dialect, model="m@chat", headers=None, body=None, **overrides):
        body = build_minimal_body(dialect, model, **overrides) | (body or {})
        return await gateway.http.post(CLIENTS[dialect].path, json=body, headers=headers)

    return post_request


@pytest.fixture
def stream_events(post_request):
    """Like `post_request`, but stream the reply and return its parsed events."""

    async def stream_events(dialect, model="m@chat", **overrides):
        response = await post_request(dialect, model, stream=True, **overrides)
        assert response.status_code == 200, response.text
        return parse_sse_events(response.content)

    return stream_events
