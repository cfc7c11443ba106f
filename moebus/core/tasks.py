"""Helpers for background, periodic and concurrent tasks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any

import structlog

log = structlog.get_logger()


@asynccontextmanager
async def run_in_background(coroutine: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `coroutine` as a task, and cancel it when the block exits."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(_log_failure)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


class TaskSet:
    """Unlike in a TaskGroup, a task's failure is only logged, and the wait for the tasks has a timeout."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(_log_failure)
        return task

    async def drain_tasks(self, timeout_s: float) -> None:
        """Wait for the tasks, and cancel those that are still running after `timeout_s`."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)
        await cancel_tasks(self._tasks)


async def cancel_tasks(tasks: Iterable[asyncio.Future[Any] | None]) -> None:
    """Cancel the unfinished tasks, and wait until they have ended."""
    if cancelled := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(cancelled)


def _log_failure(task: asyncio.Task[object]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("background task stopped", exc_info=error)


def get_next_tick(loop: asyncio.AbstractEventLoop, interval_s: float) -> float:
    """Return a multiple of `interval_s`, at least half an interval away, so that periodic tasks share wake-ups."""
    return (round(loop.time() / interval_s) + 1) * interval_s


async def sleep_until_tick(interval_s: float) -> None:
    loop = asyncio.get_running_loop()
    await asyncio.sleep(interval_s and get_next_tick(loop, interval_s) - loop.time())


async def run_periodically(interval_s: float, action: Callable[[], Awaitable[object]]) -> None:
    """Repeat `action` until cancelled, with `interval_s` 0 if it waits itself. Consecutive failures are logged once."""
    is_failing = False
    while True:
        await sleep_until_tick(interval_s)
        try:
            await action()
            is_failing = False
        except Exception as error:  # noqa: BLE001 - a periodic task outlives a failed run
            if not is_failing:
                log.warning("periodic task failed", task=action.__qualname__, error=repr(error))
            is_failing = True


async def gather_or_cancel[T](*awaitables: Awaitable[T]) -> list[T]:
    """Like asyncio.gather, but the first failure cancels the rest. It is raised without an ExceptionGroup."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_tasks(tasks)
