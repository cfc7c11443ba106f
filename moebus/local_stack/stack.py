"""Start and stop the four servers as detached processes, which outlive the command."""

from pathlib import Path

import psutil

from moebus.core.errors import SetupError
from moebus.local_stack.downloads import print_status
from moebus.local_stack.process import is_listening
from moebus.local_stack.servers import SERVER_FACTORIES

STOP_TIMEOUT_S = 30.0


class LocalStack:
    def __init__(self, data_dir: Path) -> None:
        self._directory = data_dir / "stack"
        self.env_file = data_dir / "stack.env"

    def start_servers(self) -> dict[str, str]:
        """Start the stopped servers, and return all addresses. On a failure, stop those that this call started."""
        servers = {name: factory(self._directory / name) for name, factory in SERVER_FACTORIES.items()}
        stopped = [name for name in servers if self.find_process(name) is None]
        if stopped:
            print_status(f"Starting {', '.join(servers[name].name for name in stopped)}")
        try:
            for name in stopped:
                server = servers[name]
                if is_listening(server.port):
                    raise SetupError(
                        f"{server.name}'s port {server.port} is taken. Free it, or delete {server.directory}/port."
                    )
                server.start(detached=True)
                assert server.process is not None
                (server.directory / "process").write_text(_format_process_identity(psutil.Process(server.process.pid)))
            for name in stopped:
                servers[name].wait_until_ready()
        except BaseException:
            self._stop_processes(stopped)
            raise
        self.env_file.touch(mode=0o600)
        self.env_file.write_text("".join(f"MOEBUS_{name.upper()}={s.address}\n" for name, s in servers.items()))
        return {name: server.address for name, server in servers.items()}

    def stop_servers(self) -> None:
        self._stop_processes(list(SERVER_FACTORIES))
        self.env_file.unlink(missing_ok=True)

    def find_process(self, name: str) -> psutil.Process | None:
        try:
            recorded = (self._directory / name / "process").read_text()
            process = psutil.Process(int(recorded.split()[0]))
            return (
                process
                if _format_process_identity(process) == recorded and process.status() != psutil.STATUS_ZOMBIE
                else None
            )
        except FileNotFoundError, psutil.Error:
            return None

    def _stop_processes(self, names: list[str]) -> None:
        processes = [process for name in names if (process := self.find_process(name))]
        for process in processes:
            process.terminate()
        for process in psutil.wait_procs(processes, STOP_TIMEOUT_S)[1]:
            process.kill()


def _format_process_identity(process: psutil.Process) -> str:
    """A pid can be reused, so the identity includes the start time since boot."""
    return f"{process.pid} {process.create_time() - psutil.boot_time():.2f}"
