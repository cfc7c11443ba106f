"""A client for moebus's gateway API. It needs only httpx, so you can copy this file into any project."""

import json
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import httpx

DEFAULT_URL = "http://localhost:8107"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

Json = dict[str, Any]


class StreamError(RuntimeError):
    """A stream ended before its answer was complete."""


class LLM:
    """`base_url` and `api_key` default to MOEBUS_URL and MOEBUS_API_KEY. Errors raise httpx.HTTPStatusError."""

    def __init__(self, base_url: str | None = None, timeout: float = 600, api_key: str | None = None) -> None:
        url = httpx.URL((base_url or os.environ.get("MOEBUS_URL") or DEFAULT_URL).rstrip("/").removesuffix("/v1"))
        key = (api_key or os.environ.get("MOEBUS_API_KEY", "")).strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # Loopback traffic must not go through a proxy set in the environment.
        self._http = httpx.Client(
            base_url=url, headers=headers, timeout=timeout, trust_env=url.host not in LOOPBACK_HOSTS
        )

    def chat(self, prompt: str | None = None, **fields: Any) -> Json:
        """`fields` are those of /v1/chat, such as messages, system, provider, tools and auto_route."""
        return self._send("POST", "/v1/chat", {**fields, "prompt": prompt, "stream": False})

    def stream(self, prompt: str | None = None, **fields: Any) -> Iterator[str]:
        """Yield the answer's text deltas."""
        return (event["delta"] for event in self.events(prompt, **fields) if "delta" in event)

    def events(self, prompt: str | None = None, **fields: Any) -> Iterator[Json]:
        """Yield every stream event. The last has `done`, the tool calls and the token counts."""
        body = _drop_none_values({**fields, "prompt": prompt, "stream": True})
        event: Json = {}
        with self._http.stream("POST", "/v1/chat", json=body) as response:
            _raise_for_status(response)
            for event in _parse_events(response):
                if "error" in event:
                    raise StreamError(event["error"])
                yield event
        if not event.get("done"):
            raise StreamError("The stream ended before the answer did.")

    def embed(
        self, text: str, task_type: str = "retrieval_document", provider: str | None = None, **fields: Any
    ) -> Json:
        return self._send("POST", "/v1/embed", {**fields, "text": text, "task_type": task_type, "provider": provider})

    def capabilities(self) -> Json:
        return self._send("GET", "/v1/capabilities")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, method: str, path: str, body: Json | None = None) -> Json:
        response = self._http.request(method, path, json=body and _drop_none_values(body))
        _raise_for_status(response)
        reply: Json = response.json()
        return reply


def ask(prompt: str, provider: str | None = None, **fields: Any) -> str:
    """Return the text of the answer to `prompt`."""
    llm = _get_shared_client(os.environ.get("MOEBUS_URL"), os.environ.get("MOEBUS_API_KEY"))
    return str(llm.chat(prompt, provider=provider, **fields)["text"])


@cache
def _get_shared_client(url: str | None, key: str | None) -> LLM:
    return LLM(url, api_key=key)


def _parse_events(response: httpx.Response) -> Iterator[Json]:
    buffer = b""
    try:
        for data in response.iter_bytes():  # iter_lines would also split at a U+2028 in the text
            *lines, buffer = (buffer + data).split(b"\n")
            yield from (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))
    except httpx.TransportError as error:
        raise StreamError(f"The connection broke: {error!r}") from error


def _drop_none_values(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _raise_for_status(response: httpx.Response) -> None:
    if not response.is_success:
        response.read()
        message = f"moebus answered {response.status_code}: {response.text}"
        raise httpx.HTTPStatusError(message, request=response.request, response=response)
