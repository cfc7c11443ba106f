"""Assemble a model's prompt, and fit it to a token budget."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from bus.events.decisions import Plan
from bus.events.requests import Event
from moebus.core.chat import ChatRequest, Image, Message, OpaquePart, Part, Text
from moebus.core.text import truncate_middle
from moebus.core.tokens import MESSAGE_TOKENS, estimate_request_tokens, estimate_tokens
from moebus.dialects.parameters import get_verbosity_instruction
from stages.common import prompts

TRUNCATED_CHARS = 2000
OVERHEAD_TOKENS = 2 * MESSAGE_TOKENS + 20  # the system message's framing and the dropped-messages notice


@dataclass(frozen=True)
class PromptBuilder:
    """Over budget, history is dropped first, oldest turn first, and then references. The other fields are required."""

    system: str  # the client's system prompt
    history: list[list[Message]]  # grouped by turn
    turn: list[Message]  # the latest user messages and any assistant prefill
    dropped_count: int = 0  # messages dropped before `history`
    role_prompt: str = ""  # precedes `system`
    instructions: list[str] = field(default_factory=list)  # follow `system`
    references: list[str] = field(default_factory=list)  # graph context and web results
    notes: list[str] = field(default_factory=list)  # other results and the task, after the user message

    @classmethod
    def from_event(cls, event: Event, default_max_turns: int | None) -> PromptBuilder:
        """Build from the conversation, limited to `history_max_turns`, and the retrieved context."""
        messages = event.request.chat.messages
        system = "\n\n".join(message.text for message in messages if message.role == "system")
        *history, turn = _split_turns([message for message in messages if message.role != "system"])
        max_turns = event.template.history_max_turns or default_max_turns or len(history)
        first_turn = max(len(history) - max_turns, 0)
        plans = event.get_decisions(Plan)
        sources = [prompts.format_source(source) for plan in plans for source in plan.sources]
        instructions = [prompts.format_date(event.request.received_at), prompts.SOURCES if sources else ""]
        if verbosity_instruction := get_verbosity_instruction(event.request.chat):
            instructions.append(verbosity_instruction)
        references = [*(plan.knowledge for plan in plans if plan.knowledge), *sources]
        dropped_count = sum(map(len, history[:first_turn]))
        return cls(system, history[first_turn:], turn, dropped_count, instructions=instructions, references=references)

    @cached_property
    def required_tokens(self) -> int:
        texts = (self.role_prompt, self.system, *self.instructions, *self.notes)
        return OVERHEAD_TOKENS + sum(estimate_tokens(text) + 1 for text in texts) + _count_tokens([self.turn])

    @cached_property
    def tokens(self) -> int:
        return self.required_tokens + _count_tokens(self.history) + sum(map(estimate_tokens, self.references))

    @property
    def has_images(self) -> bool:
        """Checks this turn and the previous one, which a follow-up is likely to refer to."""
        recent = chain(self.turn, *self.history[-1:])
        return any(isinstance(part, Image) for message in recent for part in message.parts)

    def with_instructions(self, *instructions: str) -> PromptBuilder:
        return replace(self, instructions=[*self.instructions, *instructions])

    def fit_to_budget(self, budget: int) -> PromptBuilder:
        if not (self.history or self.references) or self.tokens <= budget:
            return self
        budget -= self.required_tokens
        references = []
        for reference in self.references:
            if (tokens := estimate_tokens(reference) + 1) <= budget:
                references.append(reference)
                budget -= tokens
        start = len(self.history)
        for step in (256, 16, 1):  # counting thousands of turns singly would block the event loop
            while start >= step and (tokens := _count_tokens(self.history[start - step : start])) <= budget:
                start, budget = start - step, budget - tokens
        dropped_count = self.dropped_count + sum(map(len, self.history[:start]))
        return replace(self, references=references, history=self.history[start:], dropped_count=dropped_count)

    def remove_attachments(self, *kinds: type[Image | OpaquePart]) -> PromptBuilder:
        """Replace each attachment of `kinds` with a placeholder."""
        if not any(isinstance(part, kinds) for message in chain(self.turn, *self.history) for part in message.parts):
            return self
        return self._map_parts(lambda part: Text(prompts.OMITTED_ATTACHMENT) if isinstance(part, kinds) else part)

    def truncate_parts(self) -> PromptBuilder:
        """Truncate long texts, for a planner or judge that does not need the experts' full input."""

        def truncate_part(part: Part) -> Part:
            if isinstance(part, Text) and len(part.text) > TRUNCATED_CHARS:
                return Text(truncate_middle(part.text, TRUNCATED_CHARS))
            return part

        return replace(self._map_parts(truncate_part), system=truncate_middle(self.system, TRUNCATED_CHARS))

    def build_messages(self) -> list[Message]:
        dropped_notice = prompts.DROPPED_MESSAGES.format(count=self.dropped_count) if self.dropped_count else ""
        system = "\n\n".join(filter(None, [self.role_prompt, self.system, dropped_notice, *self.instructions]))
        turn = list(self.turn)
        if self.references or self.notes:
            if not any(message.role == "user" for message in turn):
                turn.append(Message("user"))
            user_index = max(index for index, message in enumerate(turn) if message.role == "user")
            before, after = (
                [Text(f"{reference}\n") for reference in self.references],
                [Text(f"\n{note}") for note in self.notes],
            )
            turn[user_index] = replace(turn[user_index], parts=[*before, *turn[user_index].parts, *after])
        system_messages = [Message.from_text("system", system)] if system else []
        return [*system_messages, *chain.from_iterable(self.history), *turn]

    def _map_parts(self, transform: Callable[[Part], Part]) -> PromptBuilder:
        def map_message(message: Message) -> Message:
            parts = list(map(transform, message.parts))
            return message if parts == message.parts else replace(message, parts=parts, native=None)

        *history, turn = (list(map(map_message, turn)) for turn in (*self.history, self.turn))
        return replace(self, history=history, turn=turn)


def _count_tokens(turns: list[list[Message]]) -> int:
    return estimate_request_tokens(ChatRequest(list(chain.from_iterable(turns))))


def _split_turns(messages: list[Message]) -> list[list[Message]]:
    """A turn is consecutive user messages, such as a document and a question on it, and the reply."""
    turns: list[list[Message]] = [[]]
    for message in messages:
        if message.role == "user" and turns[-1] and turns[-1][-1].role != "user":
            turns.append([])
        turns[-1].append(message)
    return turns
