"""The Augmented Tool Path: the cache and the graph for coding agents."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import orjson

from bus.events.memory import ExtractionInput
from bus.events.requests import Envelope, Event, Request, RequestCompleted
from moebus.core.chat import ChatRequest, Message, Text, ToolCall
from moebus.core.digest import digest
from moebus.core.response import Reply
from moebus.core.tasks import gather_or_cancel
from moebus.memory.cache.entry import UNJUDGED, CacheEntry, CacheQuery, extract_content
from moebus.memory.graph.passage import SHARED_OWNER
from moebus.memory.question_heuristics import is_creative, is_informational, is_time_sensitive
from moebus.providers.registry import ModelRegistry
from moebus.store.protocols import StoreUnavailableError
from stages.common.cache_lookup import build_entry, build_extraction_input, build_hit, is_cacheable, record_cache_lookup
from stages.common.conversation import get_answer_scope, get_namespace, is_sampled, resolve_models, strip_agent_notes
from stages.common.graph_lookup import ANSWER_LABEL, RetrievedContext, run_graph_lookup, run_lookup, search_graph
from stages.common.revision import build_events, withdraw_answers
from stages.runtime.context import StageContext

CONTEXT_TTL_S = 24 * 3600

# The working directory in the prompts of Claude Code, OpenCode, Codex and Cline.
_WORKSPACE = re.compile(
    r"working directory:[ \t]*(\S[^\r\n]*)|<cwd>([^<\r\n]+)</cwd>|# Current Working Directory \(([^\r\n]+)\) Files",
    re.IGNORECASE,
)
_EDITOR_REFERENCE = re.compile(
    r"\b(?:this|these|that|it|here|select\w+|highlighted|open\w*|dies\w*|hier)\b|@", re.IGNORECASE
)


@dataclass(slots=True)
class UserTurn:
    question: str  # the latest user message
    before: list[Message]
    after: list[Message]
    has_attachments: bool

    @classmethod
    def from_chat(cls, chat: ChatRequest) -> UserTurn | None:
        for index in reversed(range(len(chat.messages))):
            message = chat.messages[index]
            if message.role == "user" and (question := strip_agent_notes(message)):
                return cls(question, chat.messages[:index], chat.messages[index + 1 :], bool(message.attachments))
        return None


def get_workspace(chat: ChatRequest) -> str | None:
    """Matches to the end of the line, since a path may contain spaces. All count, since an agent can `cd`."""
    texts = [message.text for message in chat.messages if message.role in ("system", "user")]
    paths = ("".join(groups).strip() for text in texts for groups in _WORKSPACE.findall(text))
    return "\n".join(dict.fromkeys(paths)) or None


def _is_enabled(request: Request, flag: str) -> bool:
    return any(getattr(settings, flag, False) for settings in (request.profile, request.template))


def _build_query(request: Request, turn: UserTurn, registry: ModelRegistry) -> CacheQuery | None:
    """Return None for a turn whose answer must not be served from the cache."""
    chat, question = request.chat, turn.question
    is_cacheable_question = is_informational(question) and not (
        turn.has_attachments or is_creative(question) or is_time_sensitive(question)
    )
    if (
        not is_cacheable_question
        or any(message.role == "tool" for message in turn.before)
        or not (workspace := get_workspace(chat))
    ):
        return None
    # An agent's system prompt changes with every session, so it cannot be part of the scope.
    history = [
        (strip_agent_notes(message), message.attachments) if message.role == "user" else extract_content(message)
        for message in turn.before
        if message.role != "system"
    ]
    if _EDITOR_REFERENCE.search(question):  # the open file or the selection, which the agent's notes name
        history += [
            extract_content(message) for message in chat.messages[: len(turn.before) + 1] if message.role == "user"
        ]
    sampling = (chat.temperature, chat.seed) if chat.temperature else None
    parameters = (
        chat.model,
        resolve_models(request, registry),
        chat.response_format,
        chat.stop,
        chat.max_tokens,
        sampling,
    )
    return CacheQuery.from_question(
        get_namespace(request), (workspace, request.template, request.profile, parameters, history), question
    )


async def answer_with_memory(
    event: Event, context: StageContext, chat: ChatRequest, generate_reply: Callable[[ChatRequest], Awaitable[Reply]]
) -> Reply:
    """Return a cached reply, or else call `generate_reply` with the graph context in the system prompt of `chat`."""
    request = event.request
    flags = ("agent_cache", "agent_graphrag", "agent_ingest")
    is_enabled = any(_is_enabled(request, flag) for flag in flags) and request.chat.uses_tools
    if not (is_enabled and (turn := UserTurn.from_chat(request.chat))):
        return await generate_reply(chat)
    client_chat = request.chat
    fingerprint = (
        client_chat.model,
        get_answer_scope(request),
        get_workspace(client_chat),
        len(client_chat.messages),
        turn.question,
    )
    memory, timeout_s = context.services.memory, context.services.config.tuning.cache_lookup_timeout_s
    can_serve = await withdraw_answers(event, context.recorder, memory, fingerprint, timeout_s)
    context_cache = _ConversationContextCache(event, context)
    lookups: list[Awaitable[Any]] = [_lookup_answer(event, context, chat, turn, can_serve), context_cache.get_context()]
    cached, retrieved = await gather_or_cancel(*lookups)
    if cached:
        reply = Reply(cached, cost=0.0, cached=True)
    else:
        reply = await generate_reply(_add_context(chat, retrieved.text) if retrieved.text else chat)
    with suppress(StoreUnavailableError, TimeoutError):
        async with asyncio.timeout(timeout_s):
            await context_cache.store_context(reply)
    return reply


async def _lookup_answer(
    event: Event, context: StageContext, chat: ChatRequest, turn: UserTurn, can_serve: bool
) -> str | None:
    request, memory = event.request, context.services.memory
    requires_tool = chat.tool_choice is not None and chat.tool_choice.mode == "required"
    can_serve = can_serve and request.use_cache and not (requires_tool or turn.after or is_sampled(request.chat))
    reads = _is_enabled(request, "agent_cache") and can_serve
    writes = _is_enabled(request, "agent_ingest")
    query = _build_query(request, turn, context.services.registry) if reads or writes else None

    async def find_hit() -> dict[str, str] | None:
        if query and reads:
            entry = await memory.cache.get(query)
            hit = build_hit(entry) if entry else None
            await record_cache_lookup(event, memory.provenance, query, hit, "exact" if hit else "miss")
            return hit
        # Feedback on an answer that will be stored also needs a provenance record.
        await memory.provenance.record_cache_use(get_namespace(request), event.id, query.key if query else None)
        return None

    if not (query or writes):
        return None
    timeout_s = context.services.config.tuning.cache_lookup_timeout_s
    hit = await run_lookup(context.recorder, "cache", query and query.key, find_hit, timeout_s)
    return hit["answer"] if hit else None


@dataclass
class _ConversationContextCache:
    """Keeps a conversation's graph context constant, so that the model's prompt cache keeps hitting.

    A conversation is identified by its first question and its first reply.
    """

    event: Event
    context: StageContext
    _serialized: bytes | None = None
    _key: str = ""
    _answer_scope: str = ""

    async def get_context(self) -> RetrievedContext:
        request = self.event.request
        if not _is_enabled(request, "agent_graphrag"):
            return RetrievedContext()
        messages = request.chat.messages
        end = next((index for index, message in enumerate(messages) if message.role == "assistant"), len(messages))
        first_turn = replace(request.chat, messages=messages[:end])
        question = turn.question if (turn := UserTurn.from_chat(first_turn)) else ""
        self._key = f"memory:context:{digest(get_namespace(request).id, get_workspace(first_turn), question)}"
        self._answer_scope = digest(get_answer_scope(request))
        first_reply = messages[end] if end < len(messages) else None
        retrieved = await run_graph_lookup(self.event, self.context, lambda: self._find_context(question, first_reply))
        if first_reply is None:  # an empty context from a timed-out lookup is stored too
            self._serialized = orjson.dumps(asdict(retrieved) | {"answer_scope": self._answer_scope})
        return retrieved

    async def store_context(self, reply: Reply) -> None:
        if self._serialized:
            for key in self._build_keys(reply.text, reply.tool_calls):
                await self.context.services.store.set(key, self._serialized, CONTEXT_TTL_S)

    async def _find_context(self, question: str, first_reply: Message | None) -> RetrievedContext:
        if first_reply is None:
            return await search_graph(self.event, self.context, question)
        keys = self._build_keys(first_reply.text, first_reply.tool_calls)
        stored = next(filter(None, await self.context.services.store.get_many(keys)), None)
        fields = orjson.loads(stored or b"{}")
        is_same_scope = fields.pop("answer_scope", None) == self._answer_scope
        retrieved = RetrievedContext(**fields)
        if ANSWER_LABEL in retrieved.text and not is_same_scope:  # the key does not cover the system prompt
            return RetrievedContext()
        is_invalidated = await self.context.services.memory.tombstones.is_invalidated(
            retrieved.origins, retrieved.found_at
        )
        if stored and not is_invalidated:
            await self.context.services.store.set(keys[0], stored, CONTEXT_TTL_S)
        return RetrievedContext() if is_invalidated else retrieved

    def _build_keys(self, text: str, calls: list[ToolCall]) -> list[str]:
        """The second key is the fallback for a client that has rewritten the first reply."""
        return [f"{self._key}:{digest([call.id for call in calls] or text)}", self._key]


def _add_context(chat: ChatRequest, context_text: str) -> ChatRequest:
    """Append to the first system message, since strict servers reject a second one."""
    first, *rest = chat.messages
    if first.role != "system":
        return replace(chat, messages=[Message.from_text("system", context_text), first, *rest])
    return replace(chat, messages=[replace(first, parts=[*first.parts, Text(context_text)]), *rest])


def build_turn_events(event: RequestCompleted, registry: ModelRegistry) -> list[Envelope]:
    """The events for the `ingest` and `learn` topics. There are none until the turn's tool loop has ended."""
    return [] if event.tool_calls else build_events(event, *_select_candidates(event, registry))


def _select_candidates(
    event: RequestCompleted, registry: ModelRegistry
) -> tuple[CacheEntry | None, ExtractionInput | None]:
    """Return the cache entry and the extraction input, each None if a rule excludes it."""
    request = event.request
    if (
        not (_is_enabled(request, "agent_ingest") and request.chat.uses_tools and is_cacheable(event))
        or event.owner == SHARED_OWNER
    ):
        return None, None
    turn = UserTurn.from_chat(request.chat)
    if not turn or is_creative(turn.question) or is_time_sensitive(turn.question):
        return None, None
    if any(call.name.startswith("mcp__") for message in request.chat.messages for call in message.tool_calls):
        return None, None
    query, uses_graph = _build_query(request, turn, registry), _is_enabled(request, "agent_graphrag")
    entry = build_entry(event, query, uses_graph, short_lived=True, confidence=UNJUDGED) if query else None
    extraction = replace(build_extraction_input(event, turn.question), judge_first=True)
    return entry, extraction if entry or extraction.system_prompt else None
