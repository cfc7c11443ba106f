"""The key-value store, on SQLite or Redis."""
