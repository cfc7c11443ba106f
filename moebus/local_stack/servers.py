"""Kafka, Valkey, Chroma and Neo4j on loopback, each with its own data directory."""

import base64
import os
import secrets
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from moebus.core.errors import SetupError
from moebus.local_stack.downloads import fetch_jars, find_or_install_java, find_or_install_program
from moebus.local_stack.process import HOST, LocalServer, find_free_port

KAFKA_VERSION = "4.4.0"
NEO4J_VERSION = "2026.08.1"
# Checkpoints are in Valkey. On a busy disk its default, `everysec`, acknowledges writes that a kill then loses, and
# `always` delays every request. `no` passes each write to the operating system before acknowledging it, as Kafka does.
VALKEY_PERSISTENCE_OPTIONS = "--appendonly yes --appendfsync no --maxmemory-policy noeviction"
LOG4J_CONFIG = """\
rootLogger.level=WARN
rootLogger.appenderRef.out.ref=out
appender.out.type=Console
appender.out.name=out
"""


def read_or_create_file(path: Path, create_value: Callable[[], object]) -> str:
    """Persist the result of `create_value` in `path`, so that ports and passwords are stable across restarts."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(str(create_value()))
    return path.read_text()


def write_properties(path: Path, settings: dict[str, object]) -> None:
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))


def generate_cluster_id() -> str:
    return base64.urlsafe_b64encode(b"\0" + os.urandom(15)).decode().rstrip("=")  # never starts with a dash


def build_kafka_java_command() -> list[str]:
    libraries = fetch_jars(
        f"kafka-{KAFKA_VERSION}",
        f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}",
        f"org.apache.kafka:kafka-tools:{KAFKA_VERSION}",
        "org.apache.logging.log4j:log4j-slf4j-impl:2.25.5",
    )
    return [find_or_install_java(), "-Xmx1g", "-cp", libraries]


def configure_kafka(
    directory: Path, overrides: dict[str, object] | None = None, format_options: Sequence[str] = ()
) -> LocalServer:
    port, controller = (
        read_or_create_file(directory / "port", find_free_port),
        read_or_create_file(directory / "controller-port", find_free_port),
    )
    listeners = f"PLAINTEXT://{HOST}:{port},CONTROLLER://{HOST}:{controller}"
    settings: dict[str, object] = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{HOST}:{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": listeners,
        "advertised.listeners": listeners,
        "log.dirs": "data",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 4,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 4,
        "group.initial.rebalance.delay.ms": 0,
        "auto.create.topics.enable": "false",
    }
    write_properties(directory / "server.properties", settings | (overrides or {}))
    (directory / "log4j2.properties").write_text(LOG4J_CONFIG)
    jvm = [*build_kafka_java_command(), "-Dlog4j2.configurationFile=log4j2.properties"]
    if not (directory / "data" / "meta.properties").exists():
        cluster = read_or_create_file(directory / "cluster-id", generate_cluster_id)
        options = ["-t", cluster, "-c", "server.properties", *format_options]
        _run_setup_command([*jvm, "kafka.tools.StorageTool", "format", *options], directory)
    return LocalServer("Kafka", [*jvm, "kafka.Kafka", "server.properties"], directory, int(port), f"{HOST}:{port}")


def configure_valkey(directory: Path) -> LocalServer:
    port = read_or_create_file(directory / "port", find_free_port)
    server = shutil.which("redis-server") or find_or_install_program("valkey-server", "valkey-server")
    command = [server, "--bind", HOST, "--port", port, "--save", "", *VALKEY_PERSISTENCE_OPTIONS.split()]
    return LocalServer("Valkey", command, directory, int(port), f"redis://{HOST}:{port}")


def configure_chroma(directory: Path) -> LocalServer:
    port = read_or_create_file(directory / "port", find_free_port)
    script = str(Path(sysconfig.get_path("scripts"), "chroma"))
    command = [script, "run", "--path", "data", "--host", HOST, "--port", port]
    return LocalServer(
        "Chroma", command, directory, int(port), f"http://{HOST}:{port}", {"ANONYMIZED_TELEMETRY": "False"}
    )


def configure_neo4j(directory: Path) -> LocalServer:
    port = read_or_create_file(directory / "port", find_free_port)
    password = read_or_create_file(directory / "password", lambda: secrets.token_hex(16))
    (directory / "conf").mkdir(exist_ok=True)
    settings: dict[str, object] = {
        "server.bolt.listen_address": f"{HOST}:{port}",
        "server.bolt.advertised_address": f"{HOST}:{port}",
        "server.http.enabled": "false",
        "server.memory.pagecache.size": "256m",
        "dbms.usage_report.enabled": "false",
    }
    write_properties(directory / "conf" / "neo4j.conf", settings)
    opens = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in ("java.nio", "java.io", "sun.nio.ch")]
    jvm = [
        find_or_install_java(),
        "-Xmx1g",
        *opens,
        "-cp",
        fetch_jars(f"neo4j-{NEO4J_VERSION}", f"org.neo4j:neo4j:{NEO4J_VERSION}"),
    ]
    home = {"NEO4J_HOME": str(directory.resolve()), "NEO4J_CONF": str(directory.resolve() / "conf")}
    if not (directory / "data").exists():
        _run_setup_command([*jvm, "org.neo4j.cli.AdminTool", "dbms", "set-initial-password", password], directory, home)
    directory_options = [f"--home-dir={home['NEO4J_HOME']}", f"--config-dir={home['NEO4J_CONF']}"]
    command = [*jvm, "org.neo4j.server.Neo4jCommunity", *directory_options]
    return LocalServer("Neo4j", command, directory, int(port), f"bolt://neo4j:{password}@{HOST}:{port}", home)


def _run_setup_command(command: list[str], directory: Path, environment: dict[str, str] | None = None) -> None:
    result = subprocess.run(
        command, cwd=directory, env=os.environ | (environment or {}), capture_output=True, text=True
    )
    if result.returncode:
        raise SetupError(f"Could not prepare {directory}.\n{(result.stdout + result.stderr)[-1000:]}")


# Keyed by the setting that takes each server's address.
SERVER_FACTORIES: dict[str, Callable[[Path], LocalServer]] = {
    "kafka": configure_kafka,
    "redis": configure_valkey,
    "chroma": configure_chroma,
    "neo4j": configure_neo4j,
}
