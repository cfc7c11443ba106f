"""Fixtures for the real servers. Each starts on first use and stops with the test run."""

import asyncio
import gc
import os
import signal
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import redis
from aiokafka.admin import AIOKafkaAdminClient

from moebus.local_stack import servers
from moebus.local_stack.downloads import FetchError
from moebus.local_stack.starter_model import run_starter_model

FETCH_TIMEOUT_S = 1800  # for a first run, which downloads a server or a model
FAST_STARTUP_JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
SERVER_FIXTURES = {"kafka_server", "valkey_server", "chroma_server", "neo4j_server", "real_model"}


def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_FIXTURES & set(item.fixturenames):
            item.add_marker("servers")
        if item.get_closest_marker("servers"):
            # Whether a client library closes its socket after a killed server or a cancelled call depends on timing.
            item.add_marker(pytest.mark.filterwarnings("default::ResourceWarning"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    try:
        return (yield)
    finally:
        if item.get_closest_marker("servers"):
            item.funcargs.clear()
            gc.collect()  # under this test's warning filter, so that its garbage fails no later test


def skip_unavailable(reason):
    """Skip the test with `reason`, or fail it in CI, where skips are not allowed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def allow_download():
    """Run the block under FETCH_TIMEOUT_S instead of the test's timeout, which pytest-timeout keeps in ITIMER_REAL."""
    remaining_s, _ = signal.getitimer(signal.ITIMER_REAL)
    if remaining_s:
        signal.setitimer(signal.ITIMER_REAL, FETCH_TIMEOUT_S)
    try:
        yield
    except FetchError as error:
        skip_unavailable(str(error))
    finally:
        signal.setitimer(signal.ITIMER_REAL, remaining_s)


@contextmanager
def run_server(create_server, directory):
    with allow_download():
        server = create_server(directory)
    server.start()
    try:
        with allow_download():  # the wait has its own deadline
            server.wait_until_ready()
        yield server
    finally:
        server.stop(kill=True)


def create_neo4j_server(directory):
    """Disable the JVM's optimising compiler, which costs more time than it saves in a short run."""
    with mock.patch.dict(os.environ, JAVA_TOOL_OPTIONS=FAST_STARTUP_JVM_OPTIONS):
        server = servers.configure_neo4j(directory)
    server.command[1:1] = FAST_STARTUP_JVM_OPTIONS.split()
    return server


def create_server_fixture(create_server, scope="session"):
    """A module whose tests stop a server overrides that server's fixture with one of `scope="function"`."""

    @pytest.fixture(scope=scope)
    def server_fixture(tmp_path_factory):
        with run_server(create_server, tmp_path_factory.mktemp(create_server.__name__)) as server:
            yield server

    return server_fixture


kafka_server = create_server_fixture(servers.configure_kafka)
valkey_server = create_server_fixture(servers.configure_valkey)
chroma_server = create_server_fixture(servers.configure_chroma)
neo4j_server = create_server_fixture(create_neo4j_server)


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    """(Ollama's URL, the name of a small real model)"""
    with ExitStack() as stack:
        with allow_download():
            url_and_model = stack.enter_context(run_starter_model(tmp_path_factory.mktemp("ollama"), "smollm2-135m"))
        yield url_and_model


@pytest.fixture
def valkey(valkey_server):
    """The URL of an empty Valkey."""
    with redis.from_url(valkey_server.address) as client:
        client.flushall()
    return valkey_server.address


@pytest.fixture
async def kafka(kafka_server):
    """The address of a Kafka with no topics."""
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka_server.address)
    await admin.start()
    try:
        while topics := [name for name in await admin.list_topics() if not name.startswith("__")]:
            await admin.delete_topics(topics)
            await asyncio.sleep(0.1)
    finally:
        await admin.close()
    return kafka_server.address


@pytest.fixture
def cluster(kafka, valkey):
    """The settings that run moebus on Kafka and Valkey."""
    return {"kafka": kafka, "redis": valkey}
