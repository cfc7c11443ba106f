"""The cache entry and passages that each recent request used, so that negative feedback can invalidate them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import orjson

from moebus.core.tasks import gather_or_cancel
from moebus.memory.graph.passage import DAY_S, Namespace
from moebus.memory.turns import TurnIds
from moebus.store.protocols import KeyValueStore

TTL_S = 7 * DAY_S


@dataclass(slots=True)
class Provenance:
    user: str | None = None
    key: str | None = None  # of the cache entry that served the request, or that stores its answer
    answered_by: str | None = None  # id of the earlier request whose answer was served
    told: list[str] = field(default_factory=list)  # ids of the passages in the prompt

    def get_origin(self, owner: str, request_id: str) -> str:
        return Namespace(owner).get_request_origin(self.answered_by or request_id)


class ProvenanceStore:
    """The cache and graph lookups run concurrently, so each writes its own hash field."""

    def __init__(self, store: KeyValueStore, cache_ttl_s: float) -> None:
        self._store = store
        self._ttl = max(cache_ttl_s, TTL_S)

    async def record_cache_use(
        self, namespace: Namespace, request_id: str, key: str | None, answered_by: str | None = None
    ) -> None:
        part = orjson.dumps({"user": namespace.user, "key": key, "answered_by": answered_by})
        await self._store.set_field(_build_key(namespace, request_id), "cache", part, self._ttl)

    async def record_graph_use(self, namespace: Namespace, request_id: str, passage_ids: list[str]) -> None:
        part = orjson.dumps({"user": namespace.user, "told": passage_ids})
        await self._store.set_field(_build_key(namespace, request_id), "graph", part, self._ttl)

    async def link_origins(self, namespace: Namespace, turns: TurnIds, origins: Sequence[str]) -> None:
        """Record that a turn's answer used the stored answers `origins`, which are then invalidated with it."""
        links = _list_links(namespace, turns, origins)
        await gather_or_cancel(*(self._store.set_field(key, name, b"", self._ttl) for key, name in links))

    async def unlink_origins(self, namespace: Namespace, turns: TurnIds, origins: Sequence[str]) -> None:
        await gather_or_cancel(
            *(self._store.delete_field(key, name) for key, name in _list_links(namespace, turns, origins))
        )

    async def get_linked_origins(self, turn_origins: Sequence[str]) -> list[str]:
        hashes = await gather_or_cancel(*(self._store.get_fields(_build_links_key(origin)) for origin in turn_origins))
        return sorted({name.partition(" ")[0] for fields in hashes for name in fields})

    async def get(self, owner: str, request_id: str) -> Provenance | None:
        parts = await self._store.get_fields(_build_key(Namespace(owner), request_id))
        fields = {name: value for part in parts.values() for name, value in orjson.loads(part).items()}
        return Provenance(**fields) if fields else None


def _list_links(namespace: Namespace, turns: TurnIds, origins: Sequence[str]) -> list[tuple[str, str]]:
    """Each link's hash key and field. The field has the turn's id, since the turns of a conversation share a key."""
    keys = [_build_links_key(namespace.get_turn_origin(turn_id)) for turn_id in turns.own]
    return [(key, f"{origin} {turns.current}") for key in keys for origin in origins]


def _build_links_key(turn_origin: str) -> str:
    return f"memory:links:{turn_origin}"


async def delete_provenance(store: KeyValueStore, owner: str, request_id: str) -> None:
    await store.delete(_build_key(Namespace(owner), request_id))


def _build_key(namespace: Namespace, request_id: str) -> str:
    return f"memory:receipt:{namespace.get_request_origin(request_id)}"
