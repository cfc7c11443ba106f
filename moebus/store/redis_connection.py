"""One Redis connection for all commands of a process. Commands keep their order, and share socket writes.

A `redis.asyncio.Redis` command checks a connection out of a pool, which loses the order and takes 2 to 9 times the CPU.
"""

import asyncio
import math
from collections import deque
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, BusyLoadingError, ResponseError

from moebus.core.tasks import gather_or_cancel, sleep_until_tick
from moebus.store.protocols import StoreUnavailableError

TIMEOUT_S = 5.0
# The timeout counts checks instead of elapsed time, so that suspending this process causes no false timeout.
MAX_IDLE_CHECKS = 5
REPLICA_ERRORS = ("READONLY", "MASTERDOWN")  # Redis 6 puts the code in the middle of a script's error


class PipelinedConnection:
    """Connects once. When `is_closed`, every command without a reply has failed, and a new instance is needed."""

    def __init__(self, connection: AbstractConnection) -> None:
        self.is_closed = False
        self.is_replica = False
        self._is_closing = False
        self._connection = connection
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._idle_check_count = 0
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._fail_pending("moebus is stopping."))

    def send(self, arguments: tuple[Any, ...]) -> asyncio.Future[Any]:
        self._unsent.append(hiredis.pack_command(arguments))
        self._has_unsent.set()
        self._replies.append(reply := asyncio.Future[Any]())
        return reply

    def close(self) -> asyncio.Task[None]:
        """Disconnect once every pending command has its reply. The returned task ends then."""
        self._is_closing = True
        if not self._replies:
            self._task.cancel()
        return self._task

    async def _run(self) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await self._connection.connect()  # type: ignore[no-untyped-call]
            await gather_or_cancel(self._write_commands(), self._read_replies(), self._detect_timeout())
        except Exception as error:  # noqa: BLE001 - any failure must be delivered to the pending commands
            self._fail_pending(str(error) or "no answer.")
        finally:
            await self._connection.disconnect(nowait=True)

    async def _write_commands(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            commands, self._unsent = self._unsent, []
            await self._connection.send_packed_command(commands, check_health=False)

    async def _read_replies(self) -> None:
        while True:
            try:
                value = await self._connection.read_response(timeout=math.inf, disconnect_on_error=False)
            except (ResponseError, BusyLoadingError, AuthenticationError) as error:
                code = f"{error.status_code} " if error.status_code else ""  # redis-py strips the codes that it knows
                message = code + str(error).removeprefix(code)
                self.is_replica |= any(code in message for code in REPLICA_ERRORS)
                _fail_reply(self._replies.popleft(), message, disconnected=False)
            except Exception:
                self.is_closed = True  # at once, so that the next command opens a new connection
                raise
            else:
                if not (reply := self._replies.popleft()).done():
                    reply.set_result(value)
            self._idle_check_count = 0
            if self._is_closing:
                self.close()

    async def _detect_timeout(self) -> None:
        while self._idle_check_count <= MAX_IDLE_CHECKS:
            await sleep_until_tick(TIMEOUT_S / MAX_IDLE_CHECKS)
            self._idle_check_count += bool(self._replies)
        raise TimeoutError

    def _fail_pending(self, reason: str) -> None:
        self.is_closed = True
        while self._replies:
            _fail_reply(self._replies.popleft(), reason, disconnected=True)


def _fail_reply(reply: asyncio.Future[Any], reason: str, *, disconnected: bool) -> None:
    if not reply.done():
        reply.set_exception(StoreUnavailableError(f"Redis: {reason}", disconnected=disconnected))
