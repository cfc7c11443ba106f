"""Start-up with a corrupt state file."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import structlog

from moebus.core.errors import SetupError

log = structlog.get_logger()

MARKER_FILE = "keys-required"


def quarantine_if_corrupt(path: Path) -> None:
    """Rename a corrupt file, so that moebus starts with an empty one. MARKER_FILE must keep authentication enabled."""
    if not path.exists():
        return
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("SELECT count(*) FROM sqlite_schema").fetchone()
        return
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        reason = str(error)
    if not path.with_name(MARKER_FILE).exists():
        raise SetupError(
            f"{path} is corrupt: {reason}. Restore it from a backup, or delete it to start without its keys, "
            "usage, saved templates and jobs."
        )
    destination = f"{path}.corrupt-{int(time.time())}"
    for suffix in ("-wal", "-shm", ""):
        if (source := Path(f"{path}{suffix}")).exists():
            source.rename(destination + suffix)
    log.error("the state file is corrupt, so moebus starts with an empty one", reason=reason, moved_to=destination)
