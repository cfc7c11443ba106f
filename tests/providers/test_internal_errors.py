"""A defect in moebus is reported as one, and does not count against the model."""

import pytest

from moebus.dialects.openai_chat.render_request import ChatUpstream
from moebus.dialects.openai_chat.render_response import ChatWriter
from tests.support.pipeline_config import build_chat_body
from tests.support.scripted import MockResponse

ALIASES = {"pair": ["first@lab", "second@lab"]}


@pytest.mark.parametrize(
    ("owner", "method", "error_type"),
    [
        (ChatWriter, "write_delta", TypeError),
        (ChatWriter, "write_delta", OSError),
        (ChatUpstream, "write_request", KeyError),
    ],
)
async def test_defect_leaves_the_circuit_closed(
    start_gateway, upstream, monkeypatch, capsys, caplog, owner, method, error_type
):
    def raise_defect(*_):
        raise error_type("injected defect")

    gateway, body = await start_gateway(aliases=ALIASES), build_chat_body("Why?", "pair", stream=True)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, raise_defect)
        response = await gateway.http.post("/v1/chat/completions", json=body)
    assert '"code":"internal"' in response.text
    assert "second" not in upstream.models_called
    assert "raise_defect" in "".join([*capsys.readouterr(), caplog.text])  # the traceback
    (call,) = (await gateway.http.get("/v1/calls")).json()
    assert call["error"].startswith("internal error")

    response = await gateway.http.post("/v1/chat/completions", json=body | {"stream": False})
    assert response.json()["moebus"]["model"] == "first@lab"
    assert response.json()["moebus"]["attempts"] == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "raw"),
    [
        ("openai", [b"<html>"]),
        ("ollama", [b"<html>\n"]),
        ("ollama", [b'{"message": {"tool_calls": [7]}, "done": true}\n']),
        ("ollama", [b'{"message": [1], "done": true}\n']),
    ],
)
async def test_unreadable_reply_still_fails_over(start_gateway, upstream, kind, raw, stream):
    upstream.script = lambda request: MockResponse(raw=raw) if request.model == "first" else "Fine."
    gateway = await start_gateway(kind=kind, aliases=ALIASES)
    response = await gateway.http.post("/v1/chat/completions", json=build_chat_body("Why?", "pair", stream=stream))
    assert "Fine." in response.text
    assert upstream.models_called == ["first", "second"]
