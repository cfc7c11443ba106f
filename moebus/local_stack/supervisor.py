"""Run a command, and stop it when standard input closes, which happens on any exit of the parent, even by SIGKILL."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

STOP_TIMEOUT_S = 20.0


def main() -> None:
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0)

    def signal_group(signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal_number)

    def stop_with_parent() -> None:
        os.read(0, 1)
        signal_group(signal.SIGTERM)
        threading.Event().wait(STOP_TIMEOUT_S)
        signal_group(signal.SIGKILL)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    status = child.wait()
    signal_group(signal.SIGKILL)  # any orphaned descendants
    sys.exit(status)


if __name__ == "__main__":
    main()
