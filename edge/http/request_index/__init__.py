"""The SQLite index of finished requests."""
