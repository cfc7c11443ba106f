"""The error for an unavailable graph or vector store."""

from moebus.store.protocols import StoreUnavailableError


class MemoryUnavailableError(StoreUnavailableError):
    """Chroma or Neo4j is unreachable. Callers treat a read as a miss, and retry a write."""
