"""The interface of the two graph stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from moebus.memory.graph.passage import Namespace, Passage, build_claim_keys


def scope_key(namespace: Namespace, key: str) -> str:
    """Prefix an index key with its namespace id, so that no query can match in another namespace."""
    return f"{namespace.id}{key}"


@dataclass(slots=True)
class PassageRow:
    """A passage with its expiry time and scoped index keys."""

    passage: Passage
    expires: float

    @property
    def terms(self) -> str:
        namespace = self.passage.namespace
        return " ".join(scope_key(namespace, term) for term in self.passage.terms.split())

    @property
    def entities(self) -> list[str]:
        namespace = self.passage.namespace
        return [scope_key(namespace, name) for name in self.passage.entities]

    @property
    def claims(self) -> list[str]:
        namespace = self.passage.namespace
        return list(
            {scope_key(namespace, claim) for fact in self.passage.facts or () for claim in build_claim_keys(fact)}
        )


class GraphStore(Protocol):
    """Every method raises MemoryUnavailableError while the store is unavailable."""

    async def put(self, rows: Sequence[PassageRow]) -> None:
        """Add passages, or replace those with the same ids."""

    async def get(self, ids: Sequence[str]) -> list[Passage]: ...

    async def find_nonempty_origins(self, origins: Sequence[str]) -> list[str]:
        """The `origins` that have at least one passage."""

    async def search_terms(self, terms: Sequence[str], limit: int) -> list[Passage]:
        """The passages that match scoped terms best, by BM25."""

    async def find_by_entity(self, entities: Sequence[str], limit: int) -> dict[str, list[str]]:
        """For each scoped entity, the ids of up to `limit` passages that name it."""

    async def find_by_claim(self, claims: Sequence[str], limit: int) -> list[str]:
        """The ids of the passages that make these scoped claims: the newest `limit` for each."""

    async def get_page(self, origin: str | None, after: str, limit: int) -> list[Passage]:
        """An origin's passages, or with None all passages, in order of id."""

    async def find_stale(self, origin: str, before: float, limit: int) -> list[Passage]:
        """Passages of `origin` that were written earlier than `before`."""

    async def find_expired(self, now: float, limit: int) -> list[Passage]: ...

    async def delete(self, ids: Sequence[str]) -> None: ...

    async def close(self) -> None: ...
