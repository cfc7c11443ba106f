"""The graph store in one SQLite file."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orjson

from moebus.core.sqlite import open_database, transaction
from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.graph.passage import Passage
from moebus.memory.graph.protocols import PassageRow

MIGRATIONS = [
    """
    CREATE TABLE passages (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, at REAL NOT NULL, expires REAL NOT NULL, body TEXT NOT NULL
    );
    CREATE INDEX passages_by_expiry ON passages (expires);
    CREATE TABLE links (kind INTEGER, key TEXT, passage TEXT, PRIMARY KEY (kind, key, passage)) WITHOUT ROWID;
    CREATE INDEX links_by_passage ON links (passage);
    CREATE VIRTUAL TABLE words USING fts5 (terms, tokenize = 'ascii')
    """
]
ENTITY, CLAIM, ORIGIN = range(3)
LINKED = "FROM links JOIN passages ON id = passage WHERE kind = ? AND key = ?"


class _GraphConnection:
    """Opened on first use, on a dedicated thread. Unless `inline` is set, its statements run there too."""

    def __init__(self, path: Path, open_lock: asyncio.Lock, *, inline: bool = False) -> None:
        self._path = path
        self._open_lock = open_lock
        self._inline = inline
        self._thread = ThreadPoolExecutor(1, "graph")
        self._database: sqlite3.Connection | None = None

    async def run_operation[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if self._database is None:
                async with self._open_lock:  # two connections must not both create the tables
                    await asyncio.wrap_future(self._thread.submit(self._open))
            assert self._database is not None
            if self._inline:
                return operation(self._database)
            return await asyncio.wrap_future(self._thread.submit(operation, self._database))
        except sqlite3.OperationalError as error:
            raise MemoryUnavailableError(f"{self._path}: {error}") from error

    async def fetch_rows(self, query: str, *values: object) -> list[Any]:
        """A read does not create the file."""
        if not (self._database or self._path.exists()):
            return []
        return await self.run_operation(lambda database: database.execute(query, values).fetchall())

    def _open(self) -> None:
        self._database = self._database or open_database(self._path, MIGRATIONS)

    async def close(self) -> None:
        if self._database:
            await asyncio.wrap_future(self._thread.submit(self._database.close))
        self._thread.shutdown(wait=False)


class SqliteGraphStore:
    """Searches and writes use separate connections, so that ingesting a document blocks no request.

    A read by key is faster than a thread switch, so it runs on the event loop.
    """

    def __init__(self, path: Path) -> None:
        open_lock = asyncio.Lock()
        self._searcher, self._writer = _GraphConnection(path, open_lock), _GraphConnection(path, open_lock)
        self._key_reader = _GraphConnection(path, open_lock, inline=True)

    async def put(self, rows: Sequence[PassageRow]) -> None:
        def write(database: sqlite3.Connection) -> None:
            with transaction(database):
                for row in rows:
                    passage = row.passage
                    _delete_passage(database, passage.id)
                    values = (passage.id, passage.at, row.expires, passage.encode())
                    rowid = database.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
                    database.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", (rowid, row.terms))
                    keys = {ENTITY: row.entities, CLAIM: row.claims, ORIGIN: passage.origins}
                    links = [(kind, key, passage.id) for kind in keys for key in keys[kind]]
                    database.executemany("INSERT OR IGNORE INTO links VALUES (?, ?, ?)", links)

        await self._writer.run_operation(write)

    async def get(self, ids: Sequence[str]) -> list[Passage]:
        query = "SELECT body FROM passages WHERE id IN (SELECT value FROM json_each(?))"
        return [Passage.decode(body) for (body,) in await self._key_reader.fetch_rows(query, _encode_json(ids))]

    async def find_nonempty_origins(self, origins: Sequence[str]) -> list[str]:
        linked = "SELECT 1 FROM links WHERE kind = ? AND links.key = requested.value"
        query = f"SELECT value FROM json_each(?) requested WHERE EXISTS ({linked})"
        return [origin for (origin,) in await self._key_reader.fetch_rows(query, _encode_json(origins), ORIGIN)]

    async def search_terms(self, terms: Sequence[str], limit: int) -> list[Passage]:
        ranked_query = "SELECT rowid, bm25(words) AS score FROM words WHERE words MATCH ? ORDER BY score LIMIT ?"
        clauses = f"FROM ({ranked_query}) best JOIN passages ON number = best.rowid ORDER BY score"
        return await self._query_passages(clauses, " OR ".join(f'"{term}"' for term in terms), limit)

    async def find_by_entity(self, entities: Sequence[str], limit: int) -> dict[str, list[str]]:
        return await self._find_linked(ENTITY, entities, limit)

    async def find_by_claim(self, claims: Sequence[str], limit: int) -> list[str]:
        result = await self._find_linked(
            CLAIM, claims, limit, "ORDER BY (SELECT at FROM passages WHERE id = passage) DESC"
        )
        return list({passage for ids in result.values() for passage in ids})

    async def get_page(self, origin: str | None, after: str, limit: int) -> list[Passage]:
        if origin is None:
            return await self._query_passages("FROM passages WHERE id > ? ORDER BY id LIMIT ?", after, limit)
        return await self._query_passages(
            f"{LINKED} AND passage > ? ORDER BY passage LIMIT ?", ORIGIN, origin, after, limit
        )

    async def find_stale(self, origin: str, before: float, limit: int) -> list[Passage]:
        return await self._query_passages(f"{LINKED} AND at < ? LIMIT ?", ORIGIN, origin, before, limit)

    async def find_expired(self, now: float, limit: int) -> list[Passage]:
        return await self._query_passages("FROM passages WHERE expires <= ? LIMIT ?", now, limit)

    async def delete(self, ids: Sequence[str]) -> None:
        def write(database: sqlite3.Connection) -> None:
            with transaction(database):
                for passage in ids:
                    _delete_passage(database, passage)

        await self._writer.run_operation(write)

    async def close(self) -> None:
        for connection in (self._key_reader, self._searcher, self._writer):
            await connection.close()

    async def _query_passages(self, clauses: str, *values: object) -> list[Passage]:
        return [Passage.decode(body) for (body,) in await self._searcher.fetch_rows(f"SELECT body {clauses}", *values)]

    async def _find_linked(self, kind: int, keys: Sequence[str], limit: int, order: str = "") -> dict[str, list[str]]:
        # Aggregated into one row, since fetching each row reacquires the GIL.
        ids_query = f"SELECT passage FROM links WHERE kind = ? AND links.key = requested.value {order} LIMIT ?"
        array_query = f"SELECT json_group_array(passage) FROM ({ids_query})"
        object_query = f"SELECT json_group_object(requested.value, json(({array_query}))) FROM json_each(?) requested"
        rows = await self._searcher.fetch_rows(object_query, kind, limit, _encode_json(keys))
        return {key: ids for (result,) in rows for key, ids in orjson.loads(result).items() if ids}


def _encode_json(values: Sequence[str]) -> str:
    return orjson.dumps(values).decode()


def _delete_passage(database: sqlite3.Connection, passage: str) -> None:
    for (rowid,) in database.execute("DELETE FROM passages WHERE id = ? RETURNING number", (passage,)).fetchall():
        database.execute("DELETE FROM words WHERE rowid = ?", (rowid,))
        database.execute("DELETE FROM links WHERE passage = ?", (passage,))
