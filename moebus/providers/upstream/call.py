"""Get one complete, validated reply from one model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from moebus.core.chat import ChatRequest
from moebus.core.errors import MoebusError
from moebus.core.redaction import redact_secrets
from moebus.core.response import Delta, DeltaSink, Reply, ReplyAssembler, Usage
from moebus.core.tokens import estimate_request_tokens, estimate_tokens
from moebus.dialects.protocols import UpstreamError
from moebus.providers.adapters.base import Adapter, ModelCapabilities
from moebus.providers.failover.errors import classify_error
from moebus.providers.failover.executor import Permit
from moebus.providers.failure import AttemptError
from moebus.providers.stream_batching import merge_deltas
from moebus.providers.transport import Transport
from moebus.providers.upstream.client import ResponseCollector, UpstreamClient
from moebus.providers.upstream.prompted_tools import extract_tool_call
from moebus.providers.upstream.request_adapter import (
    AdaptedRequest,
    adapt_request,
    find_unsupported_parameter,
    hash_request_shape,
)
from moebus.providers.upstream.structured_output import JsonOnlySink, build_repair_request, extract_json
from moebus.providers.upstream.think_tags import ThinkTagParser

MAX_FALLBACKS = 3
MIN_OUTPUT_TOKENS = 256  # a lower output limit would only truncate the answer
# These may be rejected for one client's value, so their rejection is not cached.
UNCACHED_REJECTIONS = frozenset({"temperature", "top_p", "service_tier"})
TRUNCATION_TOLERANCE_TOKENS = 4


class ChatOperation:
    def __init__(self, client: UpstreamClient, request: ChatRequest) -> None:
        if request.effort is None and request.model.startswith("role:"):
            request = replace(request, effort="none")  # a role is for utility calls, which thinking makes slow or empty
        self.request = request
        self._client = client

    async def attempt(self, permit: Permit) -> Reply:
        client, request, target = self._client, self.request, permit.target
        await client.yield_event_loop(request)
        caps = await client.capabilities.get(target)
        available_tokens = (caps.context_window or 0) - permit.call.prompt_tokens
        max_output = max(available_tokens, MIN_OUTPUT_TOKENS) if available_tokens > 0 else None
        permit.entry.prompt_chars = request.char_count
        call = UpstreamCall(client.transport, client.adapters[target.endpoint_name], permit, caps, max_output)
        try:
            return await call.get_reply(request, permit.call.sink)
        except AttemptError as failure:
            # Ollama reports no token counts, and a client needs them to truncate its conversation.
            if failure.kind == "overflow" and (limit := failure.details.get("limit") or caps.context_window):
                failure.details = {
                    "tokens": max(estimate_request_tokens(request), limit + 1),
                    "limit": limit,
                } | failure.details
            raise
        finally:
            if call.usage.total_tokens:
                permit.record_usage(call.usage)


@dataclass(slots=True)
class UpstreamCall:
    """The requests of one attempt: the first, retries without a rejected parameter, and a repair."""

    transport: Transport
    adapter: Adapter
    permit: Permit
    caps: ModelCapabilities
    max_output: int | None
    request_count: int = 0
    usage: Usage = Usage()

    async def get_reply(self, request: ChatRequest, sink: DeltaSink | None) -> Reply:
        if not (response_format := request.response_format):
            return await self._call_with_fallbacks(request, sink)
        json_sink = JsonOnlySink(sink) if sink else None
        reply = await self._call_with_fallbacks(request, json_sink)
        if reply.finish == "stop":
            text, violation = await extract_json(reply.text, response_format)
            if json_sink and json_sink.streamed and (violation or text != reply.text):
                violation = violation or "there are words around the JSON"
                if not json_sink.restart():
                    raise AttemptError("malformed", f"its reply does not fit the response format: {violation}")
                json_sink.streamed = False
            if violation:
                repair = build_repair_request(request, reply.text, violation, self.permit.target.family.min_temperature)
                reply = replace(
                    await self._call_with_fallbacks(repair, None), reasoning=reply.reasoning, asides=reply.asides
                )
                text, violation = await extract_json(reply.text, response_format)
            if violation:
                raise AttemptError(
                    "malformed", f"its reply does not fit the response format, even when repaired: {violation}"
                )
            reply.text = text
        if sink and json_sink and not json_sink.streamed and reply.text:
            await sink.send(Delta(reply.text))
        return reply

    async def _call_with_fallbacks(self, request: ChatRequest, sink: DeltaSink | None) -> Reply:
        """Retry without each optional parameter that the server rejects, and cache the set if a retry succeeds."""
        rejections, target = self.caps.rejected, self.permit.target
        rejected = rejections.get(hash_request_shape(request), frozenset()) if rejections else frozenset()
        for retries_left in range(MAX_FALLBACKS, -1, -1):
            try:
                adapted = adapt_request(
                    request, self.adapter, target, self.caps, rejected, self.max_output, sink is not None
                )
            except MoebusError as error:
                raise AttemptError("unable", f"skipped: {error}", details={"param": error.info.param}) from None
            try:
                reply = await self._send_request(adapted, sink if adapted.request.stream else None)
                break
            except UpstreamError as error:
                failure = classify_error(error, target, forward_message=self.adapter.forwards_error_message)
            parameter = find_unsupported_parameter(adapted, failure)
            max_output = (
                failure.details.get("limit", 0) - failure.details["tokens"] if "output" in failure.details else 0
            )
            if MIN_OUTPUT_TOKENS <= max_output < (adapted.request.max_tokens or 0):
                self.max_output = max_output
            elif not parameter or parameter in rejected:
                raise failure
            if not retries_left or (sink and not sink.restart()):
                raise failure
            rejected = rejected | {parameter} if parameter else rejected
        if rejected:
            rejections[hash_request_shape(request)] = rejected - UNCACHED_REJECTIONS
        entry = self.permit.entry
        entry.reasoning_applied = int(adapted.reasoning_effort not in (None, "none"))
        entry.tool_dialect = "prompted_fallback" if adapted.prompted else "native" if request.tools else "none"
        if adapted.prompted:
            extract_tool_call(reply, request)
            if sink:
                for delta in reply.as_deltas():
                    await sink.send(delta)
        return reply

    async def _send_request(self, adapted: AdaptedRequest, sink: DeltaSink | None) -> Reply:
        if self.request_count:
            await self.permit.renew()
        self.request_count += 1
        collector = _ChatCollector(self.permit, adapted, sink)
        assembler = collector.assembler
        try:
            await collector.collect(self.transport, adapted.outgoing)
        finally:
            if assembler.usage:  # billed even if the reply is then rejected
                self.usage += assembler.usage
        if assembler.finish is None:
            raise UpstreamError("the reply ended before the model had finished")
        reply = assembler.build_reply()
        if not (usage := assembler.usage):
            output_text = reply.text + reply.reasoning + "".join([call.arguments for call in reply.tool_calls])
            usage = Usage(estimate_request_tokens(adapted.request), estimate_tokens(output_text))
            self.usage += usage
        if self.caps.num_ctx:
            _check_truncation(adapted.request, usage.input_tokens, self.caps.num_ctx)
        reply.usage = self.usage
        return reply


class _ChatCollector(ResponseCollector):
    def __init__(self, permit: Permit, adapted: AdaptedRequest, sink: DeltaSink | None) -> None:
        super().__init__(permit, adapted.reader, sink)
        family, hosted = permit.target.family, permit.target.provider.preset.hosted
        # A vendor usually removes the thinking itself. Assuming otherwise costs only a stream, which is then buffered.
        if sink:
            self._tags = ThinkTagParser(family.prefills_think_tag and not hosted and adapted.reasoning_effort != "none")
        else:
            self._tags = ThinkTagParser(family.prefills_think_tag or not hosted)
        self._tags.passthrough = not family.writes_think_tags
        self._single_call = adapted.single_call
        self._awaiting_first_token = True
        self.assembler = ReplyAssembler()

    async def _add_deltas(self, deltas: Iterable[Delta]) -> bool:
        tags, sink, received = self._tags, self._sink, None
        for received in merge_deltas(deltas):
            if self._single_call and received.call and received.call.index:
                continue
            if self._secret and self._secret in received.text:
                received.text = redact_secrets(received.text, [self._secret])
            for delta in (received,) if tags.passthrough else tags.feed(received):
                self.assembler.add(delta)
                if sink and delta.has_content:
                    try:
                        undecided = await sink.send(delta)
                    except OSError as error:  # would otherwise count as a failure of the model's connection
                        raise RuntimeError("writing a delta to the sink failed") from error
                    still_blank = self._awaiting_first_token and (delta.aside or delta.text.isspace())
                    self._awaiting_first_token = bool(undecided or still_blank)
        if received:  # keep-alive comments do not count
            self._reset_idle_timeout()
        return self._awaiting_first_token


def _check_truncation(request: ChatRequest, input_tokens: int, num_ctx: int) -> None:
    """An Ollama without `truncate` support silently truncates a prompt to `num_ctx`, or to half of it."""
    halved = (
        abs(input_tokens - num_ctx // 2) <= TRUNCATION_TOLERANCE_TOKENS
        and estimate_request_tokens(request) > num_ctx * 0.75
    )
    if halved or input_tokens >= num_ctx:
        raise AttemptError("overflow", f"Ollama cut the prompt to {input_tokens} tokens", details={"limit": num_ctx})
