import os
from contextlib import AsyncExitStack
from unittest import mock

import pytest
import structlog

from tests.support import pipeline_config, running
from tests.support.scripted import MockModelServer

pytest_plugins = ["tests.support.real_servers", "tests.support.tool_servers"]


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Isolate each test from the developer's keys, .env and moebus.yaml."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, running.build_clean_environment(), clear=True):
        yield


@pytest.fixture(autouse=True)
def isolated_logging(monkeypatch):
    """A command that runs in this process configures structlog, whose cached loggers would outlive the test."""
    configure = structlog.configure

    def configure_without_cache(*arguments, **options):
        configure(*arguments, **options | {"cache_logger_on_first_use": False})

    monkeypatch.setattr(structlog, "configure", configure_without_cache)
    # The default renderer prints every frame's locals, which takes minutes for a request's object graph.
    renderer = structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback)
    configure(processors=[structlog.contextvars.merge_contextvars, structlog.processors.add_log_level, renderer])
    yield
    structlog.reset_defaults()


@pytest.fixture
def upstream():
    with MockModelServer(pipeline_config.build_script()) as server:
        yield server


@pytest.fixture
def tuning():
    """The `tuning` section of each gateway that `start_gateway` creates. Tests and fixtures update it."""
    return {}


@pytest.fixture
async def start_gateway(tmp_path, upstream, tuning):
    """Start moebus in this process: `await start_gateway(**config_overrides)`."""
    async with AsyncExitStack() as stack:

        async def start(directory=tmp_path, **changes):
            config = pipeline_config.build_config(upstream, **{"tuning": tuning} | changes)
            return await stack.enter_async_context(running.run_gateway(directory, config))

        yield start


@pytest.fixture
async def gateway(start_gateway):
    return await start_gateway()


@pytest.fixture
def spawn_process(tmp_path):
    """Start a moebus command as a process: `spawn_process("serve", "--port", "0").wait_until_ready()`."""
    processes = []

    def spawn(*arguments, **environment):
        processes.append(running.MoebusProcess(tmp_path, *arguments, **environment))
        return processes[-1]

    yield spawn
    for process in processes:
        process.process.stdin.close()
    for process in processes:
        process.stop()
