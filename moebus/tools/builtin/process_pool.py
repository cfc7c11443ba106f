"""Run built-in tools in a pool of subprocesses, which start on first use."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from typing import Any

from moebus.core.errors import MoebusError

MAX_PROCESSES = 2
CPU_LIMIT_S = 5.0
CALL_TIMEOUT_S = 60.0
MAX_LINE_BYTES = 256 * 1024


class ToolProcessPool:
    """`module` is the processes' main module, which calls `moebus.tools.builtin.subprocess_main.serve_calls`."""

    def __init__(self, cpu_seconds: float = CPU_LIMIT_S, module: str = "moebus.tools.builtin.subprocess_main") -> None:
        self._module = module
        self._cpu_seconds = cpu_seconds
        self._semaphore = asyncio.Semaphore(MAX_PROCESSES)
        self._idle: list[Process] = []

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        line = json.dumps([name, arguments]).encode() + b"\n"
        if len(line) > MAX_LINE_BYTES:
            raise MoebusError("too_large", f"The arguments may have {MAX_LINE_BYTES} bytes.")
        async with self._semaphore:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start_process()
            try:
                reply = await _send_request(process, line)
            except BaseException:
                await _kill_process(process)
                raise
            self._idle.append(process)
        if "error" in reply:
            raise MoebusError("invalid_request", reply["error"][:1000])
        return reply["text"]

    async def close(self) -> None:
        while self._idle:
            await _kill_process(self._idle.pop())

    async def _start_process(self) -> Process:
        command = [sys.executable, "-P", "-m", self._module, str(self._cpu_seconds)]
        # The subprocess inherits no API keys. A fixed hash seed makes SymPy's order of results deterministic.
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        try:
            return await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment, limit=MAX_LINE_BYTES
            )
        except OSError as error:
            raise MoebusError("unavailable", f"The tools' process could not start: {error.strerror}.") from None


async def _send_request(process: Process, line: bytes) -> dict[str, str]:
    assert process.stdin and process.stdout
    with suppress(ValueError, TimeoutError):  # a reply over MAX_LINE_BYTES, or a timeout
        async with asyncio.timeout(CALL_TIMEOUT_S):
            process.stdin.write(line)
            if reply := await process.stdout.readline():
                return dict(json.loads(reply))
            if (status := await process.wait()) != -signal.SIGPROF:
                raise MoebusError("unavailable", f"The tools' process ended with status {status}.")
    raise MoebusError("too_large", "The tool exceeded its CPU limit, timeout or output limit.")


async def _kill_process(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate(b"")
