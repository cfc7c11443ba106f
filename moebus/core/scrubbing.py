"""Remove the bytes of deleted rows from an SQLite file that other connections are using.

`secure_delete` is not enough: pages freed without it keep their content, and rebalancing a b-tree can leave stale
copies of rows in pages that are still in use. These functions block, so call them on a thread.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from moebus.core.sqlite import transaction

BATCH_BYTES = 512 * 1024
BATCH_ROWS = 500
MIN_BATCH_DELAY_S = 0.002
LOCK_TIMEOUT_S = 30.0
CHECKPOINT_BUSY_TIMEOUT_MS = 20  # a truncating checkpoint blocks writers while it waits for readers
COPY, RETIRED, ZEROS = "scrub_copy", "scrub_retired", "scrub_zeros"
TRIGGER_EVENTS = ("INSERT", "UPDATE", "DELETE")
INDEX_SUFFIX = "_scrubbed"


def vacuum_database(path: Path) -> None:
    """Rebuild the whole file, with its full-text indexes. Readers continue; writers wait until it ends."""
    if not path.exists():
        return
    with closing(_connect_database(path)) as database:
        query = "SELECT name FROM sqlite_schema WHERE sql LIKE 'CREATE VIRTUAL TABLE % USING fts5%'"
        for (name,) in database.execute(query).fetchall():
            database.execute(f"INSERT INTO {name} ({name}) VALUES ('rebuild')")
        database.execute("VACUUM")
        _truncate_wal(database, path)


def scrub_table(path: Path, table: str) -> None:
    """Move the rowid table `table` to new pages and zero the old ones, in transactions of a few milliseconds.

    Triggers mirror concurrent writes to the copy. After a crash the file is valid, and the next call cleans up.
    SQLite cannot rename an index, so each call toggles INDEX_SUFFIX on the names of the table's indexes.
    """
    if not path.exists():
        return
    # A cancelled caller's thread keeps running. A second scrub would empty the copy that the first then swaps in.
    with FileLock(f"{path}.scrub.lock"), closing(_connect_database(path)) as database:
        with _write_batch(database):
            _drop_triggers(database)
        for leftover in (COPY, RETIRED, ZEROS):
            _drop_table(database, leftover)
        _zero_free_pages(database)
        _copy_table(database, table)
        _replace_table(database, table)
        _drop_table(database, RETIRED)
        _truncate_wal(database, path)


def _connect_database(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None, timeout=LOCK_TIMEOUT_S)
    database.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
    return database


@contextmanager
def _write_batch(database: sqlite3.Connection) -> Iterator[None]:
    """Run one transaction, then sleep as long. SQLite's write lock has no queue, so other writers would starve."""
    started = time.monotonic()
    with transaction(database):
        yield
    time.sleep(max(MIN_BATCH_DELAY_S, time.monotonic() - started))


def _zero_free_pages(database: sqlite3.Connection) -> None:
    database.execute(f"CREATE TABLE {ZEROS} (zeros BLOB)")
    while database.execute("PRAGMA freelist_count").fetchone()[0]:
        with _write_batch(database):
            database.execute(f"INSERT INTO {ZEROS} VALUES (zeroblob(?))", (BATCH_BYTES,))
    _drop_table(database, ZEROS)


def _copy_table(database: sqlite3.Connection, table: str) -> None:
    columns = ", ".join(["rowid", *_get_column_names(database, table)])
    copy_rows = f"INSERT INTO {COPY} ({columns}) SELECT {columns} FROM {table}"
    delete_old, insert_new = f"DELETE FROM {COPY} WHERE rowid = OLD.rowid;", f"{copy_rows} WHERE rowid = NEW.rowid;"
    schema = "SELECT type, name, sql FROM sqlite_schema WHERE tbl_name = ? AND sql NOT NULL ORDER BY type DESC"
    with _write_batch(database):
        for kind, name, sql in database.execute(schema, (table,)).fetchall():
            definition = sql[sql.index("(") :]
            if kind == "table":
                database.execute(f"CREATE TABLE {COPY} {definition}")
            else:
                index = name.removesuffix(INDEX_SUFFIX) if name.endswith(INDEX_SUFFIX) else name + INDEX_SUFFIX
                database.execute(f"{sql[: sql.index(name)]}{index} ON {COPY} {definition}")
        for event, body in zip(TRIGGER_EVENTS, (insert_new, delete_old + insert_new, delete_old), strict=True):
            database.execute(f"CREATE TRIGGER {COPY}_{event} AFTER {event} ON {table} BEGIN {body} END")
    for first, last in _iterate_batches(database, table):
        with _write_batch(database):
            not_mirrored = f"NOT EXISTS (SELECT 1 FROM {COPY} WHERE {COPY}.rowid = {table}.rowid)"
            database.execute(f"{copy_rows} WHERE rowid BETWEEN ? AND ? AND {not_mirrored}", (first, last))


def _replace_table(database: sqlite3.Connection, table: str) -> None:
    with _write_batch(database):
        _drop_triggers(database)
        if _has_table(database, "sqlite_sequence"):  # AUTOINCREMENT must not reuse the rowid of a deleted row
            database.execute("DELETE FROM sqlite_sequence WHERE name = ?", (COPY,))
            database.execute("UPDATE sqlite_sequence SET name = ? WHERE name = ?", (COPY, table))
        database.execute(f"ALTER TABLE {table} RENAME TO {RETIRED}")
        database.execute(f"ALTER TABLE {COPY} RENAME TO {table}")


def _drop_triggers(database: sqlite3.Connection) -> None:
    for event in TRIGGER_EVENTS:
        database.execute(f"DROP TRIGGER IF EXISTS {COPY}_{event}")


def _drop_table(database: sqlite3.Connection, table: str) -> None:
    if _has_table(database, table):
        for first, last in _iterate_batches(database, table):
            with _write_batch(database):
                database.execute(f"DELETE FROM {table} WHERE rowid BETWEEN ? AND ?", (first, last))
        database.execute(f"DROP TABLE {table}")


def _iterate_batches(database: sqlite3.Connection, table: str) -> Iterator[tuple[int, int]]:
    """Yield inclusive rowid ranges of about BATCH_BYTES that cover the rows that `table` has at the start."""
    size = " + ".join(f"coalesce(length({name}), 0)" for name in _get_column_names(database, table))
    query = f"SELECT rowid, {size} FROM {table} WHERE rowid BETWEEN ? AND ? ORDER BY rowid LIMIT {BATCH_ROWS}"
    first, (end,) = 0, database.execute(f"SELECT max(rowid) FROM {table}").fetchone()
    while rows := database.execute(query, (first, end)).fetchall():
        byte_count = 0
        for rowid, row_bytes in rows:
            last, byte_count = rowid, byte_count + row_bytes
            if byte_count >= BATCH_BYTES:
                break
        yield first, last
        first = last + 1


def _get_column_names(database: sqlite3.Connection, table: str) -> list[str]:
    return [name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", (table,))]


def _has_table(database: sqlite3.Connection, table: str) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_schema WHERE name = ?", (table,)).fetchall())


def _truncate_wal(database: sqlite3.Connection, path: Path) -> None:
    database.execute(f"PRAGMA busy_timeout = {CHECKPOINT_BUSY_TIMEOUT_MS}")
    deadline = time.monotonic() + LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()  # does most of the work without the write lock
        if not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            return
        time.sleep(0.1)
    raise sqlite3.OperationalError(f"another process has had a transaction open on {path} for {LOCK_TIMEOUT_S:g} s")
