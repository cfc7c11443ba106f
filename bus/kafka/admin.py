"""Kafka connection settings and topic administration."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import structlog
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.conn import collect_hosts, create_conn

from bus.kafka.library_adapter import accept_non_utf8_header_names
from bus.protocols import GROUP_PREFIX, BusUnavailableError, RecordRejectedError
from bus.topics import Topic
from moebus.config.cluster import ClusterSettings, KafkaTls
from moebus.core.errors import SetupError

log = structlog.get_logger()

TIMEOUT_S = 10.0
SHORT_TIMEOUT_S = 2.0  # for a commit or a shutdown, which a dead broker must not block
TOPIC_CONFIG_SOURCE = 1  # the config source of a topic override, as opposed to a broker default
MARKER_TOPIC = "keys.required"


class KafkaCluster:
    def __init__(self, settings: ClusterSettings, environment: Mapping[str, str]) -> None:
        assert settings.kafka is not None
        accept_non_utf8_header_names()
        for name in ("fetcher", "group_coordinator"):
            logging.getLogger(f"aiokafka.consumer.{name}").addFilter(_should_log)
        self.servers = [server.strip() for server in settings.kafka.split(",")]
        self.tls = _build_tls_context(settings.kafka_tls) if settings.kafka_tls else None
        self.sasl = settings.kafka_sasl
        self.password = environment.get(self.sasl.password_env, "") if self.sasl else ""
        if self.sasl and not self.password:
            raise SetupError(f"kafka_sasl: set {self.sasl.password_env} to the password of {self.sasl.username}.")
        protocol = ("SASL_" if self.sasl else "") + ("SSL" if self.tls else "PLAINTEXT")
        self._security: dict[str, Any] = {"security_protocol": protocol, "ssl_context": self.tls}
        if self.sasl:
            self._security["sasl_mechanism"] = self.sasl.mechanism
            self._security |= {"sasl_plain_username": self.sasl.username, "sasl_plain_password": self.password}
        self.options = {"bootstrap_servers": self.servers, **self._security}  # for every aiokafka client

    @asynccontextmanager
    async def enforce_timeout(self) -> AsyncIterator[None]:
        """Apply TIMEOUT_S to the block, since aiokafka retries for as long as the brokers are down."""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                yield
        except (errors.KafkaError, OSError) as error:
            raise BusUnavailableError(f"Kafka at {','.join(self.servers)}: {str(error) or 'no answer'}.") from error

    @asynccontextmanager
    async def open_admin(self) -> AsyncIterator[Any]:
        admin = AIOKafkaAdminClient(**self.options)
        try:
            async with self.enforce_timeout():
                await admin.start()
                yield admin
        finally:
            await admin.close()

    async def fetch_commits(self, group: str, topic: str) -> dict[int, Any]:
        """The `OffsetAndMetadata` that `group` has committed, by partition of `topic`."""
        async with self.open_admin() as admin:
            commits = await admin.list_consumer_group_offsets(GROUP_PREFIX + group)
        return {partition.partition: commit for partition, commit in commits.items() if partition.topic == topic}

    async def check_access(self) -> None:
        """Raise with each broker's connection error, which aiokafka's clients do not report."""
        reasons = []
        for host, port, _ in collect_hosts(self.servers):
            try:
                (await create_conn(host, port, request_timeout_ms=TIMEOUT_S * 1000, **self._security)).close()
                return
            except (errors.KafkaError, OSError) as error:
                reasons.append(f"Kafka at {host}:{port}: {str(error).rstrip('.') or 'no answer'}.")
        raise BusUnavailableError(" ".join(reasons))

    async def create_topics(self, topics: Mapping[str, Topic]) -> None:
        """Create those of `topics` that do not exist."""
        async with self.open_admin() as admin:
            existing = await admin.list_topics()
            missing = [
                NewTopic(name, topic.partitions, topic.replication, topic_configs=_build_topic_config(topic))
                for name, topic in topics.items()
                if name not in existing
            ]
            for name, code, reason in (await admin.create_topics(missing)).topic_errors if missing else ():
                if code and errors.for_code(code) is not errors.TopicAlreadyExistsError:  # created concurrently
                    raise RecordRejectedError(f"Kafka would not create the topic {name}: {reason}")

    async def reconcile_topics(self, topics: Mapping[str, Topic], *, apply: bool) -> list[str]:
        """Return the drift from `topics`. With `apply`, first alter the settings that can be changed in place."""
        async with self.open_admin() as admin:
            layouts = {metadata["topic"]: metadata["partitions"] for metadata in await admin.describe_topics()}
            present = {name: topic for name, topic in topics.items() if layouts.get(name)}
            differences = [line for name in present for line in _find_layout_drift(name, topics[name], layouts[name])]
            resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in present]
            for response in await admin.describe_configs(resources):
                for code, _, _, name, entries in response.resources:
                    if code:
                        continue  # no permission to describe this topic's settings
                    actual, expected = {entry[0]: entry[1] for entry in entries}, _build_topic_config(topics[name])
                    if len(layouts[name][0]["replicas"]) != topics[name].replication:
                        del expected["min.insync.replicas"]  # a value above the replica count would block every write
                    changed = {key: value for key, value in expected.items() if actual.get(key) != value}
                    overrides = {entry[0]: entry[1] for entry in entries if entry[3] == TOPIC_CONFIG_SOURCE}
                    if changed and not (apply and await _alter_config(admin, name, overrides, changed)):
                        differences += [f"{name} has {k}={actual.get(k)}, not {v}" for k, v in changed.items()]
        return differences


async def stop_client(client: Any) -> None:
    """While the brokers are down, `client.stop()` may hang, or raise the cancellation of its own tasks."""
    stop_task = asyncio.create_task(client.stop())
    await asyncio.wait([stop_task], timeout=SHORT_TIMEOUT_S)
    stop_task.cancel()


def _should_log(record: logging.LogRecord) -> bool:
    """A new topic or group causes these transient errors, which aiokafka retries."""
    transient = errors.NotLeaderForPartitionError | errors.GroupCoordinatorNotAvailableError
    return not any(isinstance(argument, transient) for argument in record.args or ())


def _build_tls_context(setting: KafkaTls | bool) -> ssl.SSLContext:
    tls = KafkaTls() if isinstance(setting, bool) else setting
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file)
    except OSError as error:
        raise SetupError(f"kafka_tls: cannot load its files: {error}. Each must exist, in PEM format.") from None
    return context


def _build_topic_config(topic: Topic) -> dict[str, str]:
    return {
        "retention.ms": str(int(topic.retention_hours * 3_600_000)),
        "max.message.bytes": str(topic.max_message_bytes),
        "min.insync.replicas": str(topic.min_in_sync or max(1, topic.replication - 1)),
    }


def _find_layout_drift(name: str, topic: Topic, partitions: list[dict[str, Any]]) -> Iterator[str]:
    if len(partitions) != topic.partitions:
        yield f"{name} has {len(partitions)} partitions, not {topic.partitions}"
    if (replicas := len(partitions[0]["replicas"])) != topic.replication:
        yield f"{name} has replication {replicas}, not {topic.replication}"


async def _alter_config(admin: Any, name: str, overrides: dict[str, str], changed: dict[str, str]) -> bool:
    """AlterConfigs replaces all of a topic's overrides, so the existing `overrides` are sent too."""
    (response,) = await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, overrides | changed)])
    applied = not response.resources[0][0]
    if applied:
        log.info("changed a topic", topic=name, settings=changed)
    return applied


class TopicMarker:
    """Marks that an API key has been created, with an empty topic, which retention never removes."""

    def __init__(self, cluster: KafkaCluster, replication: int) -> None:
        self._cluster = cluster
        self._topic = Topic(replication=replication)
        self._has_requested_topic = False

    async def exists(self) -> bool:
        try:
            async with self._cluster.open_admin() as admin:
                return MARKER_TOPIC in await admin.list_topics()
        except BusUnavailableError as error:
            raise SetupError(f"Cannot tell whether the topic {MARKER_TOPIC} exists. {error}") from None

    async def create(self) -> None:
        if self._has_requested_topic:
            return
        try:
            await self._cluster.create_topics({MARKER_TOPIC: self._topic})
        except RecordRejectedError as error:
            log.warning(f"Create the topic {MARKER_TOPIC}, which keeps the gateway locked", error=str(error))
        self._has_requested_topic = True
