"""The subprocess that runs built-in tools. It reads and writes one JSON line per call.

A long computation cannot be interrupted inside the server, so it runs here, where the kernel enforces the limits.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from moebus.core.errors import build_body_error
from moebus.tools.builtin.definitions import FUNCTIONS

MAX_MEMORY_BYTES = 1024**3


def run_tool(name: str, arguments: Any) -> dict[str, str]:
    if name not in FUNCTIONS or not isinstance(arguments, dict):
        return {"error": f"Call one of {', '.join(FUNCTIONS)}, with an object of arguments."}
    try:
        function = validate_call(config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))(FUNCTIONS[name])
        return {"text": function(**{key: value for key, value in arguments.items() if value is not None})}
    except ValidationError as error:
        return {"error": str(build_body_error(error))}
    except MemoryError:
        return {"error": f"The tool exceeded its memory limit of {MAX_MEMORY_BYTES} bytes."}
    except Exception as error:  # noqa: BLE001 - each library has its own types, and the model receives all
        return {"error": str(error) or type(error).__name__}


def serve_calls(handle_call: Callable[[str, Any], dict[str, str]], cpu_seconds: float) -> None:
    """Answer each line of standard input. The kernel ends the process if one call uses over `cpu_seconds`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the process exits at the end of its input
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(handle_call(*json.loads(line))), flush=True)


if __name__ == "__main__":
    import moebus.tools.builtin.algebra  # noqa: F401 - slow, so it is imported before any call's CPU timer starts

    serve_calls(run_tool, float(sys.argv[1]))
