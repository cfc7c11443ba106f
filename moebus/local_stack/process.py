"""Start a server process and wait until it listens."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from moebus.core.errors import SetupError

HOST = "127.0.0.1"
READY_TIMEOUT_S = 180.0
SUPERVISOR_SCRIPT = str(Path(__file__).with_name("supervisor.py"))


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@dataclass
class LocalServer:
    name: str
    command: list[str]
    directory: Path
    port: int
    address: str  # the value for moebus's configuration
    environment: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None

    def start(self, *, detached: bool = False) -> None:
        """Unless it is detached, the server stops when this process does."""
        with (self.directory / "output.log").open("ab") as output:
            self.process = subprocess.Popen(
                self.command if detached else [sys.executable, "-I", "-S", SUPERVISOR_SCRIPT, *self.command],
                cwd=self.directory,
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL if detached else subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        assert self.process is not None
        deadline = time.monotonic() + READY_TIMEOUT_S
        while not _owns_listening_port(self.process.pid, self.port):
            if self.process.poll() is not None or time.monotonic() > deadline:
                output = self.directory / "output.log"
                raise SetupError(
                    f"{self.name} did not start. {output} ends:\n{output.read_text(errors='replace')[-1000:]}"
                )
            time.sleep(0.1)

    def stop(self, *, kill: bool = False) -> None:
        """Stop a server that is not detached."""
        if self.process and self.process.stdin:
            if kill and self.process.poll() is None:
                for child in psutil.Process(self.process.pid).children():
                    child.kill()
            self.process.stdin.close()
            self.process.wait()


def _owns_listening_port(pid: int, port: int) -> bool:
    """Another program may bind `port` while a server starts, so a successful connection does not prove readiness."""
    with suppress(psutil.NoSuchProcess):
        process_tree = [parent := psutil.Process(pid), *parent.children(recursive=True)]
        sockets = [sock for process in process_tree for sock in process.net_connections("tcp")]
        return any(sock.status == psutil.CONN_LISTEN and sock.laddr[1:] == (port,) for sock in sockets)
    return False


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
