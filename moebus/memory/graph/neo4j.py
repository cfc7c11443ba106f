"""The graph store on Neo4j.

A passage MENTIONS entities, CLAIMS claims and is FROM origins, and each of its facts is an edge between two entities.
Every label starts with `Moebus`, so the database can hold other data too.
"""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from neo4j import AsyncDriver, AsyncGraphDatabase, TrustCustomCAs
from neo4j.exceptions import AuthError, DriverError, Neo4jError

from moebus.memory.errors import MemoryUnavailableError
from moebus.memory.graph.passage import Passage
from moebus.memory.graph.protocols import PassageRow, scope_key
from moebus.memory.terms import normalize_entity

FORMAT_VERSION = 1
CONNECT_TIMEOUT_S = 5.0
QUERY_TIMEOUT_S = 60.0

SCHEMA = [
    *(
        f"CREATE CONSTRAINT moebus_{label.lower()} IF NOT EXISTS FOR (n:Moebus{label}) REQUIRE n.id IS UNIQUE"
        for label in ("Passage", "Entity", "Claim", "Origin", "Format")
    ),
    "CREATE INDEX moebus_expiry IF NOT EXISTS FOR (p:MoebusPassage) ON p.expires",
    "CREATE INDEX moebus_facts IF NOT EXISTS FOR ()-[f:MOEBUS_FACT]-() ON f.passage",
    "CREATE FULLTEXT INDEX moebus_terms IF NOT EXISTS FOR (p:MoebusPassage) ON EACH [p.terms]"
    " OPTIONS {indexConfig: {`fulltext.analyzer`: 'whitespace'}}",
    "CALL db.awaitIndexes()",
]
# Deletes the relationships of the passages `p`, and the nodes that this orphans.
UNLINK = """
CALL (p) { MATCH ()-[fact:MOEBUS_FACT {passage: p.id}]->() DELETE fact }
CALL (p) { MATCH (p)-[link]->(node) DELETE link WITH node WHERE NOT (node)--() DELETE node }
"""
PUT = f"""
UNWIND $rows AS row
MERGE (p:MoebusPassage {{id: row.properties.id}}) SET p = row.properties
WITH p, row {UNLINK}
FOREACH (entity IN row.entities |
  MERGE (e:MoebusEntity {{id: entity[0]}}) ON CREATE SET e.name = entity[1] CREATE (p)-[:MENTIONS]->(e))
FOREACH (id IN row.claims | MERGE (c:MoebusClaim {{id: id}}) CREATE (p)-[:CLAIMS]->(c))
FOREACH (id IN row.origins | MERGE (o:MoebusOrigin {{id: id}}) CREATE (p)-[:FROM]->(o))
FOREACH (fact IN row.facts |
  MERGE (s:MoebusEntity {{id: fact[0]}}) MERGE (o:MoebusEntity {{id: fact[2]}})
  CREATE (s)-[:MOEBUS_FACT {{relation: fact[1], passage: p.id}}]->(o))
"""
MATCH_BY_ORIGIN = "MATCH (:MoebusOrigin {id: $origin})<-[:FROM]-(p)"


class Neo4jGraphStore:
    """Each read is one round trip that returns one record, since round trips and records dominate its cost."""

    def __init__(self, url: str, ca_file: Path | None, environment: Mapping[str, str]) -> None:
        parts = urlsplit(url)
        user = unquote(parts.username or "") or environment.get("NEO4J_USERNAME") or "neo4j"
        password = unquote(parts.password or "") or environment.get("NEO4J_PASSWORD")
        self._address = parts.netloc.rpartition("@")[2]
        self._database = parts.path.strip("/") or environment.get("NEO4J_DATABASE") or "neo4j"
        # The driver accepts `trusted_certificates` only with a scheme that has no TLS suffix.
        scheme = parts.scheme.partition("+")[0] if ca_file else parts.scheme
        tls: Any = {"encrypted": True, "trusted_certificates": TrustCustomCAs(str(ca_file))} if ca_file else {}
        self._driver: AsyncDriver = AsyncGraphDatabase.driver(
            f"{scheme}://{self._address}",
            auth=(user, password) if password else None,
            connection_timeout=CONNECT_TIMEOUT_S,
            notifications_min_severity="OFF",
            telemetry_disabled=True,
            **tls,
        )
        self._has_schema = False
        self._write_lock = asyncio.Lock()  # concurrent writes would deadlock on shared entities

    async def put(self, rows: Sequence[PassageRow]) -> None:
        await self._write(PUT, rows=[_build_parameters(row) for row in rows])

    async def get(self, ids: Sequence[str]) -> list[Passage]:
        return await self._query_passages("MATCH (p:MoebusPassage) WHERE p.id IN $ids", ids=ids)

    async def find_nonempty_origins(self, origins: Sequence[str]) -> list[str]:
        return await self._read("MATCH (o:MoebusOrigin) WHERE o.id IN $ids RETURN collect(o.id)", ids=origins)

    async def search_terms(self, terms: Sequence[str], limit: int) -> list[Passage]:
        query = "CALL db.index.fulltext.queryNodes('moebus_terms', $terms, {limit: $limit}) YIELD node AS p"
        return await self._query_passages(query, terms=" ".join(terms), limit=limit)

    async def find_by_entity(self, entities: Sequence[str], limit: int) -> dict[str, list[str]]:
        # Joined into text, which the driver unpacks many times faster than a list.
        query = """
        MATCH (e:MoebusEntity) WHERE e.id IN $ids
        WITH e, COLLECT { MATCH (e)<-[:MENTIONS]-(p) RETURN p.id LIMIT $limit } AS passages
        RETURN collect(reduce(line = e.id, id IN passages | line + '\\t' + id))
        """
        lines = [line.split("\t") for line in await self._read(query, ids=entities, limit=limit)]
        return {entity: ids for entity, *ids in lines if ids}

    async def find_by_claim(self, claims: Sequence[str], limit: int) -> list[str]:
        query = """
        MATCH (c:MoebusClaim) WHERE c.id IN $ids
        UNWIND COLLECT { MATCH (c)<-[:CLAIMS]-(p) RETURN p.id ORDER BY p.at DESC LIMIT $limit } AS id
        RETURN collect(DISTINCT id)
        """
        return await self._read(query, ids=claims, limit=limit)

    async def get_page(self, origin: str | None, after: str, limit: int) -> list[Passage]:
        match = "MATCH (p:MoebusPassage)" if origin is None else MATCH_BY_ORIGIN
        query = f"{match} WHERE p.id > $after WITH p ORDER BY p.id LIMIT $limit"
        return await self._query_passages(query, origin=origin, after=after, limit=limit)

    async def find_stale(self, origin: str, before: float, limit: int) -> list[Passage]:
        query = f"{MATCH_BY_ORIGIN} WHERE p.at < $before WITH p LIMIT $limit"
        return await self._query_passages(query, origin=origin, before=before, limit=limit)

    async def find_expired(self, now: float, limit: int) -> list[Passage]:
        query = "MATCH (p:MoebusPassage) WHERE p.expires <= $now WITH p LIMIT $limit"
        return await self._query_passages(query, now=now, limit=limit)

    async def delete(self, ids: Sequence[str]) -> None:
        await self._write(f"MATCH (p:MoebusPassage) WHERE p.id IN $ids {UNLINK} DELETE p", ids=ids)

    async def close(self) -> None:
        await self._driver.close()

    async def _query_passages(self, match: str, **parameters: Any) -> list[Passage]:
        return [Passage.decode(body) for body in await self._read(f"{match} RETURN collect(p.body)", **parameters)]

    async def _read(self, query: str, **parameters: Any) -> list[str]:
        """A read never creates the schema. Without a schema, the result is empty."""
        if not self._has_schema:
            self._check_version(await self._run_query("MATCH (f:MoebusFormat) RETURN max(f.version)"))
        return list(await self._run_query(query, **parameters) or ()) if self._has_schema else []

    async def _write(self, query: str, **parameters: Any) -> None:
        async with self._write_lock:
            if not self._has_schema:
                for statement in SCHEMA:
                    await self._run_query(statement)
                version_query = (
                    "MERGE (f:MoebusFormat {id: 'format'}) ON CREATE SET f.version = $version RETURN f.version"
                )
                self._check_version(await self._run_query(version_query, version=FORMAT_VERSION))
            await self._run_query(query, **parameters)

    def _check_version(self, version: int | None) -> None:
        if version and version > FORMAT_VERSION:
            raise MemoryUnavailableError(f"The graph in Neo4j has format version {version}. Upgrade moebus.")
        self._has_schema = version is not None

    async def _run_query(self, query: str, **parameters: Any) -> Any:
        try:
            async with asyncio.timeout(QUERY_TIMEOUT_S), self._driver.session(database=self._database) as session:
                record = await (await session.run(query, parameters)).single()
                return record[0] if record else None
        except AuthError as error:
            raise MemoryUnavailableError(f"Neo4j at {self._address} refused the login. Set NEO4J_PASSWORD.") from error
        except (DriverError, Neo4jError, OSError) as error:
            raise MemoryUnavailableError(f"Neo4j at {self._address}: {str(error) or 'no reply'}") from error


def _build_parameters(row: PassageRow) -> dict[str, Any]:
    passage, namespace = row.passage, row.passage.namespace
    properties = {name: getattr(passage, name) for name in ("id", "owner", "user", "source", "title", "at")}
    triples = [
        (normalize_entity(fact.subject), fact.relation, normalize_entity(fact.object)) for fact in passage.facts or ()
    ]
    return {
        "properties": properties | {"expires": row.expires, "terms": row.terms, "body": passage.encode()},
        "entities": list(zip(row.entities, passage.entities, strict=True)),
        "claims": row.claims,
        "origins": passage.origins,
        "facts": [
            (scope_key(namespace, head), relation, scope_key(namespace, tail))
            for head, relation, tail in triples
            if head and tail
        ],
    }
