"""No Docker engine is needed: Compose validates the file, and its commands run as plain processes."""

import json
import subprocess

import pytest

from moebus.config.settings import load_config
from moebus.local_stack.downloads import find_or_install_program
from moebus.local_stack.servers import VALKEY_PERSISTENCE_OPTIONS
from stages.registry import REGISTRY
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION, build_chat_body
from tests.support.real_servers import allow_download
from tests.support.running import (
    ROOT,
    build_clean_environment,
    create_http_client,
    create_openai_client,
    wait_until,
    write_config,
)

KEY = "a-key-for-this-test"


def run_compose_config(directory, **settings):
    with allow_download():
        compose = find_or_install_program("docker-compose", "docker-compose")
    files = ["-f", ROOT / "docker-compose.kafka.yml", "--project-directory", directory]
    command = [compose, *files, "config", "--format", "json"]
    return subprocess.run(command, env=build_clean_environment(**settings), capture_output=True, text=True)


@pytest.fixture
def services(tmp_path):
    result = run_compose_config(tmp_path, MOEBUS_API_KEY=KEY, NEO4J_PASSWORD="a-password")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def test_services_have_healthcheck_volume_and_no_public_port(services):
    assert set(services) == {"edge", *REGISTRY.process_groups, "kafka", "valkey", "chroma", "neo4j"}
    assert all(service["healthcheck"]["test"] and service["volumes"] for service in services.values())
    published = {name: [port["host_ip"] for port in s["ports"]] for name, s in services.items() if "ports" in s}
    assert published == {"edge": ["127.0.0.1"], "kafka": ["127.0.0.1"]}
    config = load_config(ROOT / "examples/compose/moebus.yaml", services["edge"]["environment"])
    assert config.redis == "redis://valkey:6379"
    assert services["valkey"]["command"][1:] == VALKEY_PERSISTENCE_OPTIONS.split()


def test_compose_requires_api_key(tmp_path):
    assert "put MOEBUS_API_KEY in .env" in run_compose_config(tmp_path, NEO4J_PASSWORD="a-password").stderr


async def test_compose_commands_become_ready_and_respond(services, tmp_path, upstream, cluster, spawn_process):
    write_config(tmp_path, pipeline_config.build_config(upstream, **cluster))
    local_overrides = {"0.0.0.0": "127.0.0.1", "8107": "0"}
    commands = [
        [local_overrides.get(word, word) for word in services[name]["command"]]
        for name in ("edge", *REGISTRY.process_groups)
    ]
    processes = [spawn_process(*command, MOEBUS_API_KEY=KEY) for command in commands]
    for process in processes:
        async with create_http_client(process.wait_until_ready().url) as http:

            async def is_ready():
                return (await http.get("/ready")).is_success

            await wait_until(is_ready)
    reply = await create_openai_client(processes[0].url, KEY).chat.completions.create(
        **build_chat_body(TWO_PART_QUESTION)
    )
    assert reply.choices[0].message.content == REPLIES["judge"]
