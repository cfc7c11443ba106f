import asyncio
from types import SimpleNamespace

from moebus.core import tasks
from tests.support.running import wait_until


async def test_background_task_logs_failure_immediately_but_not_cancellation(monkeypatch):
    async def raise_error():
        raise ValueError("broken")

    logged_errors = []
    monkeypatch.setattr(tasks, "log", SimpleNamespace(error=lambda _, exc_info: logged_errors.append(str(exc_info))))
    async with tasks.run_in_background(raise_error()), tasks.run_in_background(asyncio.Event().wait()):
        await wait_until(lambda: logged_errors)
    assert logged_errors == ["broken"]
