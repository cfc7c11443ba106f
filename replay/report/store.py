"""Stores the reports of past replays, and the calls of unfinished ones, in the data directory."""

import re
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock, Timeout

from moebus.core.errors import MoebusError, SetupError
from moebus.core.sqlite import open_database

REPORT_VERSION = 1
RETENTION_S = 30 * 24 * 3600
MAX_REPORTS = 200
CALLS_MIGRATIONS = ["CREATE TABLE calls (key TEXT PRIMARY KEY, cost REAL, call BLOB NOT NULL)"]
ID_TIME_FORMAT = "%Y%m%d-%H%M%S-"
_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


class ReportStore:
    def __init__(self, data_dir: Path) -> None:
        self._directory = data_dir / "replays"

    @staticmethod
    def generate_id() -> str:
        return time.strftime(ID_TIME_FORMAT, time.gmtime()) + secrets.token_hex(3)

    def save(self, report: dict[str, Any], page: str) -> Path:
        """Return the path of the HTML page."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._directory / f"{report['id']}.html"
        path.write_text(page, encoding="utf-8")
        path.with_suffix(".partial").write_bytes(orjson.dumps(report))
        path.with_suffix(".partial").replace(path.with_suffix(".json"))
        self.delete_expired()
        return path

    def list_reports(self) -> Iterator[dict[str, Any]]:
        """Return the reports of REPORT_VERSION, newest first."""
        self.delete_expired()
        return filter(None, map(_load_report, self._list_paths()))

    def read(self, report_id: str, suffix: str) -> bytes:
        self.delete_expired()
        return self._require_path(report_id).with_suffix(suffix).read_bytes()

    def remove(self, report_id: str) -> None:
        path = self._require_path(report_id)
        for suffix in (".json", ".html"):
            path.with_suffix(suffix).unlink(missing_ok=True)

    def erase_owner(self, owner: str, before: float) -> None:
        """Remove the reports of replays begun up to `before` that may quote `owner`, and all saved calls."""
        last_id_prefix = time.strftime(ID_TIME_FORMAT, time.gmtime(before))
        for path in self._list_paths():
            if path.stem[: len(last_id_prefix)] > last_id_prefix:
                continue
            if not (report := _load_report(path)) or any(example["owner"] == owner for example in report["examples"]):
                self.remove(path.stem)
        for path in self._directory.glob("*.db*"):
            path.unlink(missing_ok=True)

    def delete_expired(self) -> None:
        for path in self._list_paths()[MAX_REPORTS:]:
            self.remove(path.stem)
        for path in self._directory.glob("*"):
            with suppress(FileNotFoundError):  # a running replay may delete its files concurrently
                if path.stat().st_mtime < time.time() - RETENTION_S:
                    path.unlink()

    @contextmanager
    def open_saved_calls(self, run_id: str) -> Iterator[sqlite3.Connection]:
        """Open the database of calls already made by `run_id`. It persists until `delete_saved_calls`."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.delete_expired()
        try:
            lock = FileLock(self._directory / f"{run_id}.lock").acquire(timeout=0)
        except Timeout:
            raise SetupError("The same replay is running in another process. Wait for it, or stop it.") from None
        with lock, closing(open_database(self._directory / f"{run_id}.db", CALLS_MIGRATIONS)) as database:
            yield database

    def delete_saved_calls(self, run_id: str) -> None:
        for path in self._directory.glob(f"{run_id}.db*"):
            path.unlink(missing_ok=True)

    def _list_paths(self) -> list[Path]:
        return sorted((path for path in self._directory.glob("*.json") if _ID.fullmatch(path.stem)), reverse=True)

    def _require_path(self, report_id: str) -> Path:
        if not _ID.fullmatch(report_id) or not (path := self._directory / f"{report_id}.json").exists():
            raise MoebusError("not_found", f"There is no replay report '{report_id[:100]}'.")
        return path


def _load_report(path: Path) -> dict[str, Any] | None:
    """Return None for a report whose version is not REPORT_VERSION."""
    report: dict[str, Any] = orjson.loads(path.read_bytes())
    return report if report["version"] == REPORT_VERSION else None
