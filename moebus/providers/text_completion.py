"""Get a text completion from one model."""

from collections.abc import Iterable
from dataclasses import replace

import orjson

from moebus.core.chat import ChatRequest
from moebus.core.redaction import redact_secrets
from moebus.core.response import Delta, Reply, Usage
from moebus.core.tokens import estimate_request_tokens, estimate_tokens
from moebus.dialects.protocols import Json, ReplyReader, UpstreamError
from moebus.providers.failover.executor import Permit
from moebus.providers.upstream.client import ResponseCollector, UpstreamClient


class CompletionOperation:
    """`prompts` has a message for each prompt of `body`. The reply's aside is the upstream's last event."""

    def __init__(self, client: UpstreamClient, body: Json, prompts: ChatRequest) -> None:
        longest = max(prompts.messages, key=lambda message: len(message.text))
        self.request = replace(prompts, messages=[longest])  # each prompt has the context window to itself
        self._client = client
        self._body = body
        self._prompts = prompts

    async def attempt(self, permit: Permit) -> Reply:
        target, prompts = permit.target, self._prompts
        adapter, caps = self._client.adapters[target.endpoint_name], await self._client.capabilities.get(target)
        outgoing, reader = adapter.build_completion_request(self._body, prompts, target, caps)
        permit.entry.prompt_chars = prompts.char_count
        collector = _CompletionCollector(permit, reader)
        await collector.collect(self._client.transport, adapter.authorize(outgoing))
        if permit.call.sink and collector.finish_count < len(prompts.messages) * (self._body.get("n") or 1):
            raise UpstreamError("the reply ended before the model had finished")
        reply = replace(collector.reply, text="".join(collector.texts))
        if not reply.usage.total_tokens:
            reply.usage = Usage(estimate_request_tokens(prompts), estimate_tokens(reply.text))
        return reply


class _CompletionCollector(ResponseCollector):
    def __init__(self, permit: Permit, reader: ReplyReader) -> None:
        super().__init__(permit, reader, permit.call.sink)
        self.reply = Reply()
        self.texts: list[str] = []
        self.finish_count = 0

    async def _add_deltas(self, deltas: Iterable[Delta]) -> bool:
        reply = self.reply
        for delta in deltas:
            assert delta.aside
            if self._secret and self._secret in delta.text:
                delta.text = redact_secrets(delta.text, [self._secret])
                delta.aside.body = orjson.loads(redact_secrets(orjson.dumps(delta.aside.body).decode(), [self._secret]))
            self.texts.append(delta.text)
            self.finish_count += sum(bool(choice.get("finish_reason")) for choice in delta.aside.body["choices"])
            reply.finish, reply.usage = delta.finish or reply.finish, delta.usage or reply.usage
            reply.asides = [delta.aside]
            if delta.usage:
                self._permit.record_usage(delta.usage)
            if self._sink:
                await self._sink.send(delta)
            self._reset_idle_timeout()
        return not any(self.texts)
