"""Generate one answer: fit the prompt to the context window, and run the tools that the model calls."""

from dataclasses import dataclass, field, replace

from moebus.core.calls import sum_costs
from moebus.core.chat import ChatRequest, Image, Message, OpaquePart, Text, Tool, ToolChoice
from moebus.core.errors import MoebusError
from moebus.core.response import FinishReason, Reply, Usage
from moebus.core.text import truncate_middle
from moebus.core.tokens import estimate_message_tokens, estimate_request_tokens, estimate_tokens
from moebus.dialects.parameters import select_sampling
from stages.common.control_lines import filter_safe_stops
from stages.common.map_reduce import ChunkSummarizer, InputTooLongError
from stages.common.model_selection import ModelGroup
from stages.common.prompt_builder import PromptBuilder
from stages.common.stream_filter import StreamFilter
from stages.common.toolset import Toolset
from stages.runtime.context import StageContext

MAX_TOOL_TURNS = 6
MAX_CALLS_PER_TURN = 16
MAX_RESULT_TOKENS = 8000
MIN_REMAINING_TOKENS = 100  # below this, another tool result would not fit the context window
MIN_WINDOW_TOKENS = 256  # each overflow lowers the window estimate; below this the error is raised
SHORT_ANSWER_TOKENS = 32  # a lower `max_tokens` cannot hold a control line or a tool call


@dataclass(slots=True)
class ModelAnswer:
    text: str
    control_value: str | None  # the value of its control line
    model: str
    finish: FinishReason
    replies: list[Reply]
    chunk_count: int
    dropped_count: int

    @property
    def usage(self) -> Usage:
        return sum((reply.usage for reply in self.replies), Usage())

    @property
    def cost(self) -> float | None:
        return sum_costs(reply.cost for reply in self.replies)

    @property
    def is_empty(self) -> bool:
        return not self.text.strip()


def build_intermediate_settings(chat: ChatRequest) -> ChatRequest:
    """For a call whose output goes to another model."""
    return ChatRequest([], temperature=chat.temperature, top_p=chat.top_p, seed=chat.seed)


def build_final_settings(chat: ChatRequest) -> ChatRequest:
    """For the call that writes the answer. Includes the client's limits and response format."""
    extra = select_sampling(chat.extra)
    limits = replace(build_intermediate_settings(chat), max_tokens=chat.max_tokens, stop=chat.stop)
    return replace(limits, response_format=chat.response_format, extra=extra, dialect=chat.dialect if extra else "")


def allows_control_line(settings: ChatRequest, prompt: PromptBuilder) -> bool:
    """Whether a reply can contain a control line in addition to the answer."""
    prefilled = bool(prompt.turn) and prompt.turn[-1].role == "assistant"
    return not (settings.response_format or prefilled or _has_short_limit(settings))


def _has_short_limit(settings: ChatRequest) -> bool:
    return (settings.max_tokens or SHORT_ANSWER_TOKENS) < SHORT_ANSWER_TOKENS


@dataclass(slots=True)
class ToolLoop:
    """Calls the first of `groups` whose capacity holds the prompt's required tokens, or else the largest."""

    context: StageContext
    purpose: str
    groups: list[ModelGroup]
    prompt: PromptBuilder
    settings: ChatRequest
    stream_filter: StreamFilter
    toolset: Toolset | None = None
    request: str = ""  # sent with each chunk, if the input is chunked
    requires_vision: bool = False
    expects_control_line: bool = False  # the client's stop sequences must not match within that line
    allows_chunking: bool = True  # False while a fallback may fit the complete input
    sample: int = 0
    _replies: list[Reply] = field(default_factory=list)
    _chunk_count: int = 0
    _sent_tokens: int = 0

    async def generate_answer(self) -> ModelAnswer:
        """A context window may be smaller than declared. On `context_overflow`, lower the estimate and retry."""
        groups, required_tokens = list(self.groups), self.prompt.required_tokens
        while True:
            capacities = [min(group.get_capacity(self.settings), required_tokens) for group in groups]
            index = capacities.index(max(capacities))
            try:
                return await self._run_loop(groups[index])
            except MoebusError as error:
                if (
                    error.info.code != "context_overflow"
                    or isinstance(error, InputTooLongError)
                    or self.stream_filter.committed_text
                ):
                    raise
                window = _estimate_window(error, min(self._sent_tokens, groups[index].get_capacity(self.settings)))
                if window < MIN_WINDOW_TOKENS:
                    raise
                groups[index], self.toolset = (
                    groups[index].limit_window(window),
                    self.toolset and self.toolset.copy_for_retry(),
                )

    async def _run_loop(self, group: ModelGroup) -> ModelAnswer:
        prompt = self.prompt if group.supports_vision or self.requires_vision else self.prompt.remove_attachments(Image)
        capacity = group.get_capacity(self.settings)
        if prompt.required_tokens > capacity:
            if not self.allows_chunking:
                raise InputTooLongError(prompt.required_tokens, capacity)
            self._sent_tokens, summarizer = capacity, ChunkSummarizer(self.context, group, self.request)
            prompt = await summarizer.summarize_prompt(prompt, capacity)
            self._chunk_count += summarizer.chunk_count
        remaining = capacity - prompt.required_tokens
        tools = (
            self.toolset.select_tools(remaining // 2, group.supports_tools)
            if self.toolset and not _has_short_limit(self.settings)
            else []
        )
        remaining -= estimate_request_tokens(ChatRequest([], tools=tools))
        # Text before a tool call cannot be part of a JSON answer.
        keeps_text = not (tools and self.settings.response_format)
        tool_messages: list[Message] = []
        for remaining_turns in range(MAX_TOOL_TURNS, -1, -1):
            is_last = not remaining_turns or remaining < MIN_REMAINING_TOKENS
            fitted = prompt.fit_to_budget(prompt.required_tokens + remaining)
            reply = await self._call_model(
                group, [*fitted.build_messages(), *tool_messages], tools, is_last, streams=keeps_text
            )
            if is_last or not (tools and reply.tool_calls) or reply.finish == "length":
                break
            self.stream_filter.end_turn(reply.text, keeps_text)
            tool_messages += (added := await self._run_tools(reply, remaining))
            remaining -= sum(map(estimate_message_tokens, added))
        if fitted.dropped_count > self.prompt.dropped_count:
            self.context.send_progress(
                f"Left out the {fitted.dropped_count} oldest messages, which do not fit {reply.model}"
            )
        control_value, text = self.stream_filter.end_answer(reply.text)
        finish = "stop" if reply.finish == "tool_calls" else reply.finish
        return ModelAnswer(
            text, control_value, reply.model, finish, self._replies, self._chunk_count, fitted.dropped_count
        )

    async def _call_model(
        self, group: ModelGroup, messages: list[Message], tools: list[Tool], is_last: bool, streams: bool
    ) -> Reply:
        request = replace(self.settings, messages=messages, tools=tools)
        if tools and is_last:
            request.tool_choice = ToolChoice("none")
        if self.expects_control_line:
            request.stop = filter_safe_stops(request.stop)
        if request.max_tokens and self.stream_filter.committed_text:
            request.max_tokens = max(request.max_tokens - estimate_tokens(self.stream_filter.committed_text), 1)
        self._sent_tokens = estimate_request_tokens(request)
        route = group.select_by_capacity(self._sent_tokens, self.settings)
        sink = self.stream_filter if self.stream_filter.sink and streams else None
        self._replies.append(
            await self.context.recorder.chat(self.purpose, route, request, sink=sink, sample=self.sample)
        )
        return self._replies[-1]

    async def _run_tools(self, reply: Reply, remaining: int) -> list[Message]:
        """Run the calls sequentially, since one may depend on the previous one's side effect."""
        assert self.toolset
        calls = reply.tool_calls[:MAX_CALLS_PER_TURN]
        signatures = [
            OpaquePart(passthrough.dialect, passthrough.body)
            for passthrough in reply.asides
            if passthrough.kind == "seal"
        ]
        message = Message("assistant", [Text(reply.text)] if reply.text else [], calls, seals=signatures)
        message.reasoning = reply.reasoning
        max_tokens = max(
            min((remaining - estimate_message_tokens(message)) * 2 // (3 * len(calls)), MAX_RESULT_TOKENS), 20
        )
        messages = [message]
        for call in calls:
            result = await self.toolset.call_tool(call.name, call.arguments)
            text = f"Error: {result.result}" if result.failed else result.result
            if (tokens := estimate_tokens(text)) > max_tokens:
                max_chars = len(text) * max_tokens // tokens
                text = f"{truncate_middle(text, max_chars)}\n[Cut from {len(text)} characters to fit.]"
            messages.append(Message("tool", [Text(text)], tool_call_id=call.id))
        return messages


def _estimate_window(overflow: MoebusError, sent_tokens: int) -> int:
    """Return the context window in locally estimated tokens, which may differ from the server's count."""
    limit, server_tokens = (overflow.info.details.get(name) for name in ("limit", "tokens"))
    return int(
        min(limit * sent_tokens // max(server_tokens or 0, sent_tokens, 1), sent_tokens) if limit else sent_tokens // 2
    )
