"""Patterns that detect a premature stop: a reply that states an intent and ends. Admins edit them at run time."""

import asyncio
import math
import re
import secrets
import time
from collections import Counter
from contextlib import AbstractAsyncContextManager
from typing import Literal

import regex
import structlog
from pydantic import BaseModel, ConfigDict, Field

from moebus.agents.default_patterns import BUILT_IN_PATTERNS
from moebus.core.errors import MoebusError, build_field_error
from moebus.store.cached_table import CachedTable
from moebus.store.protocols import KeyValueStore

log = structlog.get_logger()

TAIL_CHARS = 300
MAX_PATTERNS = 500
MAX_PATTERN_CHARS = 4000
MATCH_TIMEOUT_S = 0.02  # for one pattern
SEARCH_TIMEOUT_S = 0.1  # for all of them
MAX_TIMEOUTS = 3  # then the pattern is skipped until it is edited
MAX_REPEATS = 10_000
_LAST_CODE_BLOCK = re.compile(r":\s*\n```\w*\n(?:(?!```).){0,600}(?:```)?$", re.DOTALL)
_LAST_PLAN = re.compile(
    r"(?:^|[.!]\s+)((?:(?:Now|First|Next),? |Here's what )?(?:I(?:'ll| will| need to|'m going to)|[Ll]et me)(?: now)?"
    r"(?: (?:do|fix|make|start|begin|proceed|implement|update|add|create|run|apply|check)\b[^\n.:]{0,80})?:)\s*"
    r"(?:\n *(?:[-*]|\d+\.) [^\n?]*)+$"
)
_SENTENCE = re.compile(r"(?:[^.!?。！？\n]+|[.!?](?![*_)]*\s))*[.!?。！？]?[*_)]*")
_RHETORICAL_PREFIXES = ("Why ", "Wait", "Hmm", "Warum ")  # prefixes of rhetorical questions


class Pattern(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    pattern: str = Field(min_length=1, max_length=MAX_PATTERN_CHARS)
    kind: Literal["literal", "regex"] = "literal"
    language: str = Field("any", max_length=40)
    category: str = Field("announcement", max_length=40)
    enabled: bool = True

    @property
    def source(self) -> str:
        return (
            self.pattern if self.kind == "regex" else r"\s+".join(map(re.escape, _normalize_text(self.pattern).split()))
        )


def _normalize_text(text: str) -> str:
    return text.replace("’", "'").replace("\r", "")


def extract_tail(text: str) -> str:
    """The text that patterns match: the last two sentences of the last paragraph, one per line.

    Empty if that paragraph asks the user a question or is code.
    """
    text = _normalize_text(text[-4 * TAIL_CHARS :]).strip()
    # For a command that is printed instead of run, match the preceding sentence without its colon.
    if block := _LAST_CODE_BLOCK.search(text):
        text = text[: block.start()] + "."
    elif plan := _LAST_PLAN.search(text):
        return plan[1]
    paragraph = text.rpartition("\n\n")[2][-TAIL_CHARS:]
    sentences = [sentence for part in _SENTENCE.findall(paragraph) if (sentence := part.strip())]
    questions = [n for n, sentence in enumerate(sentences, 1) if sentence.rstrip("*_)").endswith(("?", "？"))]
    asks_user = any(n == len(sentences) or not sentences[n - 1].startswith(_RHETORICAL_PREFIXES) for n in questions)
    return "" if asks_user or paragraph.endswith("```") else "\n".join(sentences[-2:])


def _compile_pattern(pattern: Pattern) -> regex.Pattern[str]:
    return regex.compile(pattern.source, regex.IGNORECASE)


def _is_match(compiled: regex.Pattern[str], tail: str) -> bool:
    """Raises TimeoutError."""
    return compiled.search(tail, timeout=MATCH_TIMEOUT_S) is not None


def try_pattern(pattern: Pattern, tail: str) -> bool:
    """Whether a new pattern matches `tail`. Rejects one that is invalid, is slow, or would match every reply."""
    # Compilation has no timeout, and it unrolls every counted repetition.
    counts = re.findall(r"\{\s*(\d{1,9})", pattern.source) + ["1"] * len(re.findall(r"\)\s*\+", pattern.source))
    if math.prod(int(count) + 1 for count in counts) > MAX_REPEATS:
        raise build_field_error("pattern", "it has too many repeats")
    try:
        re.compile(pattern.source)  # rejects syntax that only `regex` has, such as recursion
        compiled = _compile_pattern(pattern)
        if _is_match(compiled, ""):
            raise build_field_error("pattern", "it matches empty text, and so would match every reply")
        return _is_match(compiled, tail)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise build_field_error("pattern", f"not a valid regular expression: {error}") from None
    except TimeoutError:
        raise build_field_error("pattern", f"it takes over {MATCH_TIMEOUT_S * 1000:.0f} ms to match") from None


DEFAULT_PATTERNS = {
    name: Pattern(pattern=source, kind="regex", language=language)
    for name, (language, source) in BUILT_IN_PATTERNS.items()
}


class PatternStore:
    """A stored pattern overrides the built-in one with the same id."""

    def __init__(self, store: KeyValueStore) -> None:
        self._stored = CachedTable(store, "pattern", Pattern, check=lambda row: re.compile(row.source))
        self._compile_lock = asyncio.Lock()
        self._compiled_from: dict[str, Pattern] | None = None
        self._compiled: list[tuple[str, Pattern, regex.Pattern[str]]] = []
        self._timeout_counts: Counter[Pattern] = Counter()

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._stored.lifespan()

    @property
    def all(self) -> dict[str, Pattern]:
        return DEFAULT_PATTERNS | self._stored.rows

    @property
    def unreadable(self) -> dict[str, str]:
        return self._stored.unreadable

    def is_too_slow(self, pattern: Pattern) -> bool:
        return self._timeout_counts[pattern] >= MAX_TIMEOUTS

    async def find_match(self, tail: str) -> str | None:
        """The id of the first pattern that matches."""
        if not tail:
            return None
        active = await self._get_active()
        deadline = time.thread_time() + SEARCH_TIMEOUT_S
        for name, pattern, compiled in active:
            try:
                if _is_match(compiled, tail):
                    return name
            except TimeoutError:
                log.warning("pattern timed out", pattern=name)
                # The timeout counts the whole process's CPU time, so under load even a fast pattern can exceed it.
                self._timeout_counts[pattern] += pattern != DEFAULT_PATTERNS.get(name)
                self._compiled_from = None
            if time.thread_time() > deadline:
                break
        return None

    async def get(self, name: str) -> Pattern:
        await self._stored.refresh()
        if name not in self.all:
            raise MoebusError("not_found", f"There is no pattern '{name[:80]}'.")
        return self.all[name]

    async def add(self, pattern: Pattern) -> str:
        await self._stored.refresh()
        if duplicate := next((name for name, other in self.all.items() if other == pattern), None):
            return duplicate
        if len(self._stored.rows) >= MAX_PATTERNS:
            raise MoebusError("conflict", f"Pattern limit reached: {MAX_PATTERNS}. Delete a pattern first.")
        await self.put(name := secrets.token_hex(6), pattern)
        return name

    async def put(self, name: str, pattern: Pattern) -> None:
        try_pattern(pattern, "")
        await self._stored.put(name, pattern)

    async def remove(self, name: str) -> None:
        await self._stored.refresh()
        if name not in self.unreadable:
            await self.get(name)
        await self._stored.remove(name)

    async def _get_active(self) -> list[tuple[str, Pattern, regex.Pattern[str]]]:
        async with self._compile_lock:
            if self._compiled_from is not (stored := self._stored.rows):
                active = {name: row for name, row in self.all.items() if row.enabled and not self.is_too_slow(row)}
                cache = {row: compiled for _, row, compiled in self._compiled}
                for row in set(active.values()) - cache.keys():
                    cache[row] = await asyncio.to_thread(_compile_pattern, row)  # a long pattern takes milliseconds
                self._compiled, self._compiled_from = [(name, row, cache[row]) for name, row in active.items()], stored
        return self._compiled
