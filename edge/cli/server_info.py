"""The files in the data directory by which commands find a running server."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import orjson
import psutil
from filelock import FileLock

from edge.cli.options import CommonOptions

SERVER_FILE = "server.json"
CLOCK_TOLERANCE_S = 2.0


@dataclass(frozen=True)
class ServerInfo:
    url: str
    token: str  # has admin rights
    config_file: str | None
    pid: int
    started: float


def lock_data_dir(data_dir: Path) -> AbstractContextManager[object]:
    """Acquire the lock of the one process that runs the embedded bus, or raise `filelock.Timeout`."""
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(data_dir / "server.lock").acquire(timeout=0)


@contextmanager
def publish_server_info(options: CommonOptions, url: str, token: str) -> Iterator[None]:
    options.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    path, process = options.data_dir / SERVER_FILE, psutil.Process()
    config_file = str(options.config_file.resolve()) if options.config_file else None
    content = orjson.dumps(ServerInfo(url, token, config_file, process.pid, process.create_time()))
    temp_path = path.with_suffix(f".{process.pid}")
    temp_path.touch(mode=0o600)
    temp_path.write_bytes(content)
    temp_path.replace(path)
    try:
        yield
    finally:
        if path.exists() and path.read_bytes() == content:  # on Kafka, a later edge may have overwritten it
            path.unlink()


def find_running_server(data_dir: Path) -> ServerInfo | None:
    """Check the process start time too: a killed server leaves its file, and its port and pid may be reused."""
    try:
        server = ServerInfo(**orjson.loads((data_dir / SERVER_FILE).read_bytes()))
        process = psutil.Process(server.pid)
        is_alive = abs(process.create_time() - server.started) < CLOCK_TOLERANCE_S and process.status() != "zombie"
    except FileNotFoundError, psutil.Error:
        return None
    return server if is_alive else None
