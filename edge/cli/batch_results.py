"""The results file of `moebus submit`, which is also its checkpoint for resuming."""

import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import orjson
from filelock import FileLock, Timeout

from moebus.core.digest import digest
from moebus.core.errors import SetupError
from moebus.dialects.protocols import Json
from moebus.local_stack.servers import read_or_create_file

MAX_ERRORS_SHOWN = 5
RESULT_PREFIX = b'{"line":'  # of every result line; identifies one that was truncated by a kill


class BatchResults:
    def __init__(self, file: BinaryIO, run_id: str, completed: set[str]) -> None:
        self.run_id = run_id  # prefix of generated job ids, so that only a resumed run reuses jobs
        self.completed = completed
        self.answered_count = len(completed)
        self.failed_count = 0
        self.first_errors: list[str] = []
        self._file = file

    @property
    def summary(self) -> str:
        return f"{self.answered_count:,} answered, {self.failed_count:,} failed"

    def add(self, result: Json, line: int, fingerprint: str, error: str | None) -> None:
        self._file.write(orjson.dumps({"line": line, **result, "mark": fingerprint}, option=orjson.OPT_APPEND_NEWLINE))
        self._file.flush()
        self.answered_count += error is None
        self.failed_count += error is not None
        if error is not None and self.failed_count <= MAX_ERRORS_SHOWN:
            self.first_errors.append(f"Line {line}: {error}")


@contextmanager
def open_results(
    jobs_path: Path, output: Path | None, line_numbers: Mapping[str, int], data_dir: Path
) -> Iterator[BatchResults]:
    """`line_numbers` maps each line's fingerprint to its number."""
    if output and not (output.is_file() or (output.parent.is_dir() and not output.exists())):
        raise SetupError(f"--output: {output} must be a regular file in an existing directory.")
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    run_id_path = data_dir / "batches" / digest(str((output or jobs_path).resolve()))
    with ExitStack() as stack:
        file, completed = sys.stdout.buffer, set[str]()
        if output:
            try:
                stack.enter_context(FileLock(run_id_path.with_suffix(".lock")).acquire(timeout=0))
            except Timeout:
                raise SetupError(f"Another `moebus submit` is writing {output}.") from None
            if output.exists():
                completed = _compact_results(output.resolve(), line_numbers)
            file = stack.enter_context(output.open("ab"))
        yield BatchResults(file, read_or_create_file(run_id_path, lambda: secrets.token_hex(4)), completed)
        run_id_path.unlink(missing_ok=True)


def _compact_results(path: Path, line_numbers: Mapping[str, int]) -> set[str]:
    """Drop failed results, which are resubmitted, and a truncated last line. Return the completed fingerprints.

    Lines may have moved, so each result gets its current line number, or None if the line was changed or removed.
    """
    completed, temp_path = set(), path.with_name(f".{path.name}.draft")
    try:
        temp_path.touch(mode=path.stat().st_mode)
        with path.open("rb") as source, temp_path.open("wb") as target:
            for number, text in enumerate(source, 1):
                try:
                    result = orjson.loads(text)
                    line, error = line_numbers.get(result["mark"]), result["error"]
                except orjson.JSONDecodeError, KeyError, TypeError:
                    if not text.strip() or (
                        not text.endswith(b"\n") and RESULT_PREFIX.startswith(text[: len(RESULT_PREFIX)])
                    ):
                        continue
                    raise SetupError(f"{path}, line {number}: not a result. Name another file with --output.") from None
                if not error:
                    completed.add(result["mark"])
                    target.write(orjson.dumps(result | {"line": line}, option=orjson.OPT_APPEND_NEWLINE))
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
    return completed.intersection(line_numbers)
