"""Summarise input that exceeds every model's context window, chunk by chunk."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace

from moebus.core.chat import ChatRequest, Message, Text
from moebus.core.errors import MoebusError
from moebus.core.tasks import gather_or_cancel
from moebus.core.text import OMISSION_MARKER, truncate_middle
from moebus.core.tokens import estimate_tokens
from stages.common import prompts
from stages.common.model_selection import ModelGroup
from stages.common.prompt_builder import PromptBuilder
from stages.runtime.context import StageContext

MAX_CHUNKS = 256  # per text; bounds the cost of one request
MAX_CONCURRENCY = 8
MIN_BUDGET_TOKENS = 150  # a smaller budget cannot hold a summary
MAX_SUMMARY_TOKENS = 2048
MAX_END_TOKENS = 500
MAX_REQUEST_CHARS = 4000  # of the request text sent with each chunk
OVERLAP_DIVISOR = 10  # chunks overlap by up to a tenth, so that a boundary splits no fact
MAX_OVERLAP_CHARS = 1000
_MAX_TOKEN_CHARS = 6


class InputTooLongError(MoebusError):
    """The input exceeds every model's context window, even with chunking."""

    def __init__(self, tokens: int, limit: int) -> None:
        message = f"The prompt is too long: about {tokens} tokens, where even in parts the models can take {limit}."
        super().__init__("context_overflow", message, param="messages", tokens=tokens, limit=limit)


class ChunkSummarizer:
    def __init__(self, context: StageContext, group: ModelGroup, request: str) -> None:
        self.chunk_count = 0
        self._context = context
        self._group = group
        self._request = request
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENCY)

    async def summarize_prompt(self, prompt: PromptBuilder, capacity: int) -> PromptBuilder:
        """Fit `prompt` into `capacity` tokens. Short texts stay intact, and the longest share the remaining tokens."""
        user_messages = [message for message in prompt.turn if message.role == "user"]
        attachments = [part for message in user_messages for part in message.attachments]
        other_messages = [message for message in prompt.turn if message.role != "user"]
        texts = [prompt.system, "\n\n".join(message.text for message in user_messages), *prompt.notes]

        def rebuild_prompt(system: str, user_text: str, *notes: str) -> PromptBuilder:
            turn = [Message("user", [Text(user_text), *attachments]), *other_messages]
            return replace(prompt, system=system, turn=turn, notes=list(notes))

        budget = _compute_fair_limit(
            list(map(estimate_tokens, texts)), capacity - rebuild_prompt(*[""] * len(texts)).required_tokens
        )
        if budget < MIN_BUDGET_TOKENS:
            raise InputTooLongError(prompt.required_tokens, capacity)
        request = self._build_request_text(prompt, user_messages, min(capacity // 2, MAX_REQUEST_CHARS))
        return rebuild_prompt(*await gather_or_cancel(*(self._shorten_text(text, budget, request) for text in texts)))

    def _build_request_text(self, prompt: PromptBuilder, user_messages: list[Message], chars: int) -> str:
        """The instructions for a text may be in the system prompt or in an earlier user message, so include both."""
        last_turn = [message for turn in prompt.history[-1:] for message in turn if message.role == "user"]
        earlier = ("\n".join(message.text for message in messages) for messages in (last_turn, user_messages[:-1]))
        texts = [prompt.system, *earlier, self._request]
        budget = _compute_fair_limit(list(map(len, texts)), chars)
        return "\n\n".join(truncate_middle(text, budget) for text in texts if text)

    async def _shorten_text(self, text: str, budget: int, request: str) -> str:
        if estimate_tokens(text) <= budget:
            return text
        end_tokens = min(budget // 8, MAX_END_TOKENS)
        reversed_tail = text[-end_tokens * _MAX_TOKEN_CHARS :][::-1]
        head, tail = (
            text[: _count_fitting_chars(text, end_tokens)],
            text[-_count_fitting_chars(reversed_tail, end_tokens) :],
        )
        budget -= estimate_tokens(prompts.SUMMARY + head + tail)
        summary = text
        while (tokens := estimate_tokens(summary)) > budget:
            summary = await self._summarize_chunks(summary, tokens, budget, request)
            if estimate_tokens(summary) > max(budget, tokens * 3 // 4):  # the summary is not shrinking
                raise InputTooLongError(tokens, budget)
        return prompts.SUMMARY.format(opening=head, notes=summary or "(Nothing bears on it.)", ending=tail)

    async def _summarize_chunks(self, text: str, tokens: int, budget: int, request: str) -> str:
        settings = ChatRequest([], temperature=0, effort="none")
        capacity = self._group.get_capacity(settings)
        chunk_tokens = capacity - estimate_tokens(prompts.SUMMARIZER + prompts.CHUNK + request)
        if chunk_tokens < MIN_BUDGET_TOKENS or tokens > chunk_tokens * MAX_CHUNKS:
            raise InputTooLongError(tokens, max(chunk_tokens * MAX_CHUNKS, capacity))
        chunks = await asyncio.to_thread(list, split_chunks(text, chunk_tokens))
        if len(chunks) > MAX_CHUNKS:  # overlap increases the count
            raise InputTooLongError(tokens, tokens * MAX_CHUNKS // len(chunks))
        settings.max_tokens = max(min(chunk_tokens // 4, budget // 2, MAX_SUMMARY_TOKENS), 1)
        self._context.send_progress(f"Reading {tokens} tokens in {len(chunks)} parts")

        async def summarize_chunk(number: int, chunk: str) -> str:
            user_text = prompts.CHUNK.format(request=request, number=number, count=len(chunks), part=chunk)
            messages = [Message.from_text("system", prompts.SUMMARIZER), Message.from_text("user", user_text)]
            async with self._semaphore:
                route = self._group.select_by_capacity(capacity, ChatRequest([]))
                reply = await self._context.recorder.chat("reader", route, replace(settings, messages=messages))
            self.chunk_count += 1
            summary, is_truncated = reply.text.strip(), reply.finish != "stop"
            if is_truncated and not summary:
                message = f"{reply.model} wrote no notes on part {number} of the input, and ended with {reply.finish}."
                raise MoebusError("upstream_failed", message)
            summary += OMISSION_MARKER * is_truncated
            return "" if summary.strip("*.\"' ").upper() == "NOTHING" else summary

        return "\n\n".join(
            filter(
                None,
                await gather_or_cancel(*(summarize_chunk(number, chunk) for number, chunk in enumerate(chunks, 1))),
            )
        )


def split_chunks(text: str, tokens: int) -> Iterator[str]:
    """Yield overlapping chunks of at most `tokens`, split at paragraph, line or sentence boundaries if possible."""
    start = 0
    while (end := start + _count_fitting_chars(text[start : start + tokens * _MAX_TOKEN_CHARS], tokens)) < len(text):
        earliest = end - (end - start) // 4
        breaks = (
            index + len(separator)
            for separator in ("\n\n", "\n", ". ", " ")
            if (index := text.rfind(separator, earliest, end)) >= 0
        )
        end = next((index for index in breaks if estimate_tokens(text[start:index]) <= tokens), end)
        yield text[start:end]
        start = end - min((end - start) // OVERLAP_DIVISOR, MAX_OVERLAP_CHARS)
    yield text[start:]


def _count_fitting_chars(text: str, tokens: int) -> int:
    """Return the length of a prefix of `text` that has at most `tokens` tokens."""
    chars = min(len(text), tokens * _MAX_TOKEN_CHARS)
    while chars > 1 and (token_count := estimate_tokens(text[:chars])) > tokens:
        chars = min(chars * tokens // token_count, chars - 1)
    return max(chars, 1)


def _compute_fair_limit(sizes: list[int], capacity: int) -> int:
    """Return the largest per-item limit at which the sum of `sizes` fits in `capacity`."""
    for index, size in enumerate(sorted(sizes)):
        if size > (budget := capacity // (len(sizes) - index)):
            return budget
        capacity -= size
    return max(*sizes, MIN_BUDGET_TOKENS)
