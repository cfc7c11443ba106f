"""SQLite files for the embedded back ends."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from moebus.core.errors import SetupError


def open_database(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """Open or create `path` and apply pending `migrations`. The format version is the number applied."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    # A write reaches the operating system before it returns, so it survives a process kill without an fsync.
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        database.close()
        raise SetupError(f"{path} has format version {version}, which a newer moebus wrote. Upgrade moebus.")
    for next_version, script in enumerate(migrations[version:], version + 1):
        database.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {next_version}; COMMIT")
    return database


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield
