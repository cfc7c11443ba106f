"""The record of one call to a model, a search engine, a tool or the memory, and what it was charged."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from moebus.core.digest import digest
from moebus.core.errors import ErrorInfo
from moebus.core.response import Reply, Usage

# `tool` is built in and has no side effects; `mcp` may have some; `memory` reads the cache, graph or embedder.
CallKind = Literal["model", "search", "tool", "mcp", "memory"]


@dataclass(slots=True, frozen=True)
class Charge:
    """What one model bills for its attempt at a call."""

    model: str  # model@endpoint
    usage: Usage
    cost: float | None  # USD; None when the price is unknown


@dataclass(slots=True, frozen=True)
class Cause:
    """The request or document to which a context's calls are attributed."""

    id: str
    received_at: float  # distinguishes requests that have the same id
    background: bool = True  # False for a stage that answers the request


@dataclass(slots=True)
class Call:
    id: str  # a digest of the request, so it is the same in every run
    kind: CallKind
    purpose: str  # such as "planner" or "expert:math"
    name: str  # the requested model or tool, before any failover
    started_at: float
    duration_ms: float = 0.0
    first_token_ms: float | None = None
    usage: Usage = Usage()  # an estimate if the call was interrupted
    cost: float | None = 0.0  # USD; None when a price is unknown
    reply: Reply | None = None  # of a model
    value: Any = None  # of any other call
    error: ErrorInfo | None = None
    charges: list[Charge] = field(default_factory=list)  # one per billed attempt; `usage` and `cost` are their sums

    def set_charges(self, charges: list[Charge]) -> None:
        self.charges = charges
        self.usage = sum((charge.usage for charge in charges), Usage())
        self.cost = sum_costs(charge.cost for charge in charges)

    def get_charges(self) -> list[Charge]:
        """An event of an earlier release, or a dry run's estimate, has only the sums."""
        if self.charges or (self.usage.total_tokens, self.cost) == (0, 0):
            return self.charges
        return [Charge(self.reply.model if self.reply else self.name, self.usage, self.cost)]

    def compute_key(self) -> str:
        """Identifies one execution. A reused call keeps its key, and a repeated call gets a new one."""
        return digest(self.id, self.purpose, self.started_at)[:16]


@dataclass(slots=True)
class Spend:
    """Sums over model calls. Every report of cost is derived from this."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    known_cost: float = 0.0  # USD, of the charges whose price is known
    unpriced_models: list[str] = field(default_factory=list)

    @classmethod
    def from_calls(cls, calls: Iterable[Call]) -> Spend:
        spend = cls()
        for call in select_model_calls(calls):
            spend.calls += 1
            for charge in call.get_charges():
                spend.input_tokens += charge.usage.input_tokens
                spend.output_tokens += charge.usage.output_tokens
                spend.known_cost += charge.cost or 0.0
                if charge.cost is None and charge.model not in spend.unpriced_models:
                    spend.unpriced_models.append(charge.model)
        return spend

    def __add__(self, other: Spend) -> Spend:
        return Spend(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.known_cost + other.known_cost,
            list(dict.fromkeys(self.unpriced_models + other.unpriced_models)),
        )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float | None:
        return None if self.unpriced_models else self.known_cost


def select_model_calls(calls: Iterable[Call]) -> list[Call]:
    """Deduplicate by execution: a trace lists a reused call as often as it was requested."""
    return list({(call.id, call.purpose, call.started_at): call for call in calls if call.kind == "model"}.values())


def sum_costs(costs: Iterable[float | None]) -> float | None:
    """Return None if any cost is unknown."""
    costs = list(costs)
    return None if None in costs else sum(filter(None, costs))
