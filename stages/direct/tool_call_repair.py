"""Detect a turn that stops before its tool call, and repair it by parsing its markup or by one retry."""

import asyncio
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import structlog
from prometheus_client import Counter

from bus.events.requests import Event
from moebus.agents.markup_detector import MarkupDetector
from moebus.agents.markup_parser import ParsedMarkup, parse_markup
from moebus.agents.patterns import extract_tail
from moebus.core.calls import sum_costs
from moebus.core.chat import ChatRequest, Message, ToolCall
from moebus.core.digest import digest
from moebus.core.errors import MoebusError
from moebus.core.response import Delta, DeltaSink, Reply
from moebus.providers.targets import Route
from stages.direct.stop_review import submit_stop_sample
from stages.runtime.context import StageContext
from stages.runtime.profiles import allows_tool_call, build_tool_agent_route

StopReason = Literal["empty", "markup", "near_call", "no_call", "announcement"]
log = structlog.get_logger()

LONG_TEXT_CHARS = 8000  # longer markup is parsed in a thread, so that it does not block the event loop
PREMATURE_STOPS = Counter("moebus_premature_stops", "Turns that stopped before their tool call", ["fault", "outcome"])
RETRY_PROMPTS: dict[StopReason, str] = {
    "empty": "Your reply was empty. Go on with the task: call a tool, or give your answer.",
    "markup": "You wrote a tool call as text, so nothing ran. Make it again as a real call of one of your tools.",
    "near_call": "Your reply shows a tool call as text, so nothing ran. If you meant it to run, make a real call. "
    "If it was meant for the user to read, say only: Done.",
    "no_call": "This turn needs a tool call, and your reply had none. Make the call now.",
    "announcement": "You said what you would do next, but called no tool. Make that call now. "
    "If you were in fact finished, or are waiting for the user, say only: Done.",
}


def build_call_id(event: Event, index: int) -> str:
    return f"call_{digest(event.key, index)[:24]}"


class _MarkupBuffer:
    """Streams a reply, but buffers its leading whitespace and all text from the first tool-call markup on."""

    def __init__(self, sink: DeltaSink, detects_markup: bool) -> None:
        self._sink = sink
        self._detects_markup = detects_markup
        self._reset()

    def _reset(self) -> None:
        self._detector = MarkupDetector() if self._detects_markup else None
        self._whitespace = ""
        self.sent_chars = 0
        self.calls_sent = False
        self.has_received = False  # stays False for a reply from the call cache

    async def send(self, delta: Delta) -> None:
        self.has_received = True
        if delta.call and not self.calls_sent:
            self.calls_sent = True
            await self.send_text(self._whitespace + (self._detector.buffered if self._detector else ""))
        if self.calls_sent or not delta.text:
            await self._sink.send(delta)
            return
        if delta.reasoning:
            await self._sink.send(Delta(reasoning=delta.reasoning))
        text = self._detector.feed(delta.text) if self._detector else delta.text
        if not self.sent_chars:
            text = self._whitespace + text
            self._whitespace, text = (text, "") if text.isspace() else ("", text)
        await self.send_text(text)

    async def send_text(self, text: str) -> None:
        if text:
            self.sent_chars += len(text)
            await self._sink.send(Delta(text))

    async def send_remainder(self, reply: Reply) -> None:
        """Send the part of the final `reply` that has not been streamed."""
        if self.has_received and not self.calls_sent:
            for delta in Reply(reply.text[self.sent_chars :], tool_calls=reply.tool_calls).as_deltas():
                await self._sink.send(delta)

    def restart(self) -> bool:
        if restarted := self._sink.restart():
            self._reset()
        return restarted


@dataclass
class ToolCallRepairer:
    event: Event
    context: StageContext
    route: Route
    chat: ChatRequest
    sink: DeltaSink | None

    async def generate_reply(self) -> Reply:
        buffer = _MarkupBuffer(self.sink, self._expects_calls) if self.sink else None
        reply = await self.context.recorder.chat("direct", self.route, self.chat, sink=buffer)
        # Passthrough output, such as a call of a provider's built-in tool, may be the turn's real content.
        if (
            reply.finish == "stop"
            and not reply.stop_sequence
            and not any(passthrough.is_output for passthrough in reply.asides)
        ):
            reply = await self._repair_reply(reply)
        if buffer:
            await buffer.send_remainder(reply)
        return reply

    @cached_property
    def _expects_calls(self) -> bool:
        return self.chat.response_format is None and allows_tool_call(self.chat)

    async def _repair_reply(self, reply: Reply) -> Reply:
        parsed = await self._parse_markup(reply)
        if parsed.calls:
            self._record_stop("markup", "parsed", reply)
            return _set_tool_calls(reply, parsed.prose, self._build_calls(parsed))
        stop_reason = await self._get_stop_reason(parsed)
        if stop_reason is None:
            if self._expects_calls and self.event.request.remember:
                submit_stop_sample(self.context.services, self.event, reply)
            return reply
        retry_reply = await self._retry_call(reply, stop_reason)
        repaired = await self._merge_replies(reply, parsed.prose, retry_reply) if retry_reply else None
        self._record_stop(stop_reason, "retried" if repaired else "unrepaired", reply)
        usage, cost = reply.usage, reply.cost
        if retry_reply:
            # Clients read the input count as the size of their context, so it must not double.
            usage = replace(usage, output_tokens=usage.output_tokens + retry_reply.usage.output_tokens)
            cost = sum_costs([cost, retry_reply.cost])
        return replace(repaired or reply, usage=usage, cost=cost, partial=repaired is None)

    async def _parse_markup(self, reply: Reply) -> ParsedMarkup:
        if not self._expects_calls:
            return ParsedMarkup(reply.text)
        tools = {tool.name: tool for tool in self.chat.tools if self._is_allowed(tool.name)}
        if len(reply.text) > LONG_TEXT_CHARS:
            return await asyncio.to_thread(parse_markup, reply.text, tools)
        return parse_markup(reply.text, tools)

    def _is_allowed(self, name: str) -> bool:
        return self.chat.tool_choice is None or self.chat.tool_choice.name in (None, name)

    def _build_calls(self, parsed: ParsedMarkup) -> list[ToolCall]:
        calls = [ToolCall(build_call_id(self.event, index), *call) for index, call in enumerate(parsed.calls)]
        return calls[:1] if self.chat.parallel_tool_calls is False else calls

    async def _get_stop_reason(self, parsed: ParsedMarkup) -> StopReason | None:
        if not self._expects_calls:
            return None if parsed.prose.strip() else "empty"
        if self.chat.tool_choice and self.chat.tool_choice.mode == "required" and not parsed.is_invalid:
            return "no_call"
        if parsed.stop_reason:
            return parsed.stop_reason
        tail = extract_tail(parsed.prose)
        find_pattern = partial(self.context.services.agents.patterns.find_match, tail)
        return "announcement" if await self.context.recorder.fetch("memory", "patterns", tail, find_pattern) else None

    async def _retry_call(self, reply: Reply, stop_reason: StopReason) -> Reply | None:
        """Send the request to another `tool_agent` model, or else to the same model with a retry prompt."""
        agents = build_tool_agent_route(self.event.request, self.context.services.registry)
        targets, chat = tuple(target for target in agents.targets if target.name != reply.model), self.chat
        if not targets:
            targets = tuple(target for target in self.route.targets if target.name == reply.model)
            assistant_messages = [Message.from_text("assistant", reply.text)] if reply.text.strip() else []
            chat = replace(
                chat,
                messages=[*chat.messages, *assistant_messages, Message.from_text("user", RETRY_PROMPTS[stop_reason])],
            )
        recorder, margin_s = self.context.recorder, self.context.services.config.tuning.tool_retry_margin_s
        try:
            async with recorder.timeout(margin_s):
                return await recorder.chat("retry", replace(self.route, targets=targets), chat, sample=1)
        except (MoebusError, TimeoutError) as error:
            code = error.info.code if isinstance(error, MoebusError) else "timeout"
            log.warning("retry failed", request_id=self.event.id, code=code)
            return None

    async def _merge_replies(self, first_reply: Reply, sent_text: str, retry_reply: Reply) -> Reply | None:
        """A retry may add calls, but text only if none was sent. Its reasoning, from another prompt, is dropped."""
        if retry_reply.finish not in ("stop", "tool_calls"):
            return None
        parsed = ParsedMarkup(retry_reply.text) if retry_reply.tool_calls else await self._parse_markup(retry_reply)
        calls = retry_reply.tool_calls or self._build_calls(parsed)
        if calls and all(self._is_allowed(call.name) for call in calls):
            return _set_tool_calls(first_reply, sent_text if sent_text.strip() else parsed.prose, calls)
        if calls or sent_text.strip() or await self._get_stop_reason(parsed):
            return None
        return replace(first_reply, text=retry_reply.text)

    def _record_stop(self, stop_reason: StopReason, outcome: str, reply: Reply) -> None:
        PREMATURE_STOPS.labels(stop_reason, outcome).inc()
        log.info("premature stop", request_id=self.event.id, model=reply.model, fault=stop_reason, outcome=outcome)


def _set_tool_calls(reply: Reply, text: str, calls: list[ToolCall]) -> Reply:
    return replace(reply, text=text if text.strip() else "", tool_calls=calls, finish="tool_calls")
