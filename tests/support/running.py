"""Run moebus for a test or a benchmark, in this process or in subprocesses."""

import asyncio
import inspect
import json
import os
import re
import reprlib
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import httpx2
import openai

from edge.cli.options import CommonOptions
from edge.http.app import create_app
from edge.http.server import bind_socket, get_listener_url, serve_app
from edge.http.state import AppState
from moebus.local_stack.downloads import get_cache_dir
from moebus.local_stack.process import LocalServer
from stages.registry import REGISTRY

ROOT = Path(__file__).parents[2]
MOEBUS_COMMAND = [sys.executable, "-P", "-m", "edge.cli"]
READY_TIMEOUT_S = 120
# Variables that subprocesses need to run and to download. The developer's API keys are excluded.
INHERITED_VARIABLES = re.compile(
    r"PATH|HOME|LANG|LC_.*|TMPDIR|CI|JAVA_HOME|XDG_CACHE_HOME|HF_HUB_.*|HF_ENDPOINT|PIP_.*|PYTEST_.*|OPENBLAS_.*"
    r"|COVERAGE_.*|.*SSL.*|.*CA_BUNDLE|(?i:https?_proxy|no_proxy)"
)


def build_clean_environment(**settings):
    inherited = {name: value for name, value in os.environ.items() if INHERITED_VARIABLES.fullmatch(name)}
    return (
        inherited
        | {"MOEBUS_DISCOVER": "", "MOEBUS_CACHE_DIR": str(get_cache_dir()), "PYTHONPATH": str(ROOT)}
        | settings
    )


def write_config(directory, config):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "moebus.yaml").write_text(json.dumps(config))
    return directory / "moebus.yaml"


def create_sdk_http_client():
    """Keeps no idle connection, so an SDK client that a test does not close leaks no socket."""
    limits = httpx2.Limits(max_keepalive_connections=0)
    return httpx2.AsyncClient(timeout=60, trust_env=False, verify=False, limits=limits)


def create_openai_client(url, key="none"):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=create_sdk_http_client())


def create_http_client(url, **options):
    return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False, **options)


@dataclass
class RunningGateway:
    url: str
    http: httpx.AsyncClient
    edge: AppState
    options: CommonOptions

    async def read_events(self, topic):
        async with aclosing(self.edge.log.read(topic)) as records:
            return [json.loads(record.value) async for record in records]


@asynccontextmanager
async def run_gateway(directory, config, stages=REGISTRY.process_groups):
    """Run the equivalent of `moebus serve` on the current event loop."""
    options = CommonOptions(write_config(directory, config), directory / "data")
    app = create_app(options.config_file, options.data_dir, stages)
    async with app.router.lifespan_context(app):
        listener = bind_socket("127.0.0.1", 0)
        async with serve_app(app, listener), create_http_client(get_listener_url(listener)) as http:
            yield RunningGateway(get_listener_url(listener), http, app.state.edge, options)


def run_command(directory, *arguments, input=None, **environment):
    """Run a moebus command to completion, with `directory` as its working directory."""
    settings = build_clean_environment(MOEBUS_DATA_DIR=str(directory / "data"), **environment)
    command = [*MOEBUS_COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, env=settings, input=input, capture_output=True, text=True)


class MoebusProcess(LocalServer):
    """A long-running moebus command, which reads moebus.yaml in `directory`. `stop(kill=True)` sends SIGKILL."""

    def __init__(self, directory, *arguments, **environment):
        process_directory = next(p for n in range(10_000) if not (p := directory / f"{arguments[0]}-{n}").exists())
        process_directory.mkdir(parents=True)
        settings = build_clean_environment(MOEBUS_DATA_DIR=str(directory / "data"), **environment)
        if (directory / "moebus.yaml").exists():
            settings["MOEBUS_CONFIG"] = str(directory / "moebus.yaml")
        command = ["env", "-i", *(f"{name}={value}" for name, value in settings.items()), *MOEBUS_COMMAND, *arguments]
        super().__init__(" ".join(arguments), command, process_directory, 0, "")
        self.start()

    @property
    def output(self):
        return (self.directory / "output.log").read_text()

    def wait_until_ready(self, timeout_s=READY_TIMEOUT_S):
        deadline = time.monotonic() + timeout_s
        while not (ready := re.search(r"moebus is ready(?: at (http://[^\s,]+))?", self.output)):
            assert self.process.poll() is None, self.output
            if time.monotonic() > deadline:
                raise TimeoutError(f"`moebus {self.name}` is not ready after {timeout_s} s. Output:\n{self.output}")
            time.sleep(0.02)
        self.url = ready[1]
        return self


async def wait_until(condition, timeout_s=45):
    """Poll `condition`, which may be async, until it returns a truthy value, and return that value."""
    __tracebackhide__ = True
    outcome = "never returned"
    try:
        async with asyncio.timeout(timeout_s) as timeout:
            while True:
                value = condition()
                if value := await value if inspect.isawaitable(value) else value:
                    return value
                outcome = f"last returned {reprlib.repr(value)}"
                await asyncio.sleep(0.03)
    except TimeoutError as error:
        if not timeout.expired():  # raised by the condition itself
            raise
        raise TimeoutError(f"Timeout after {timeout_s} s: {_describe_callable(condition)} {outcome}") from error


def _describe_callable(function):
    if (code := getattr(function, "__code__", None)) is None:
        return repr(function)
    return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
