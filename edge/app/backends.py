"""Choose between the embedded back ends and the servers. A server's library is imported only when it is used."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from bus.embedded import EmbeddedLog
from bus.erasures import FilteredLog
from bus.keyed_requests import has_keyed_requests
from bus.protocols import Bus, BusUnavailableError, LogReader
from bus.pubsub.protocols import LocalPubSub, PubSub
from bus.topics import DEAD_LETTERS, load_topics
from moebus.auth.key_lock import FileMarker, KeyLock, Marker
from moebus.config.settings import Config, Environment
from moebus.core.errors import SetupError
from moebus.store.body_stores import EmbeddedStore
from moebus.store.protocols import KeyValueStore
from stages.runtime.embedded_no_store import RedactingEmbeddedBus
from stages.runtime.services import Services


@asynccontextmanager
async def open_store(config: Config, data_dir: Path) -> AsyncIterator[KeyValueStore]:
    if config.redis:
        from moebus.store.redis import RedisStore

        async with RedisStore(config.redis).lifespan() as redis_store, redis_store.heartbeat.lifespan():
            yield redis_store
    else:
        async with (
            EmbeddedStore(data_dir / "state.db").lifespan() as embedded_store,
            embedded_store.heartbeat.lifespan(),
        ):
            yield embedded_store


@contextmanager
def open_log(config: Config, data_dir: Path) -> Iterator[FilteredLog]:
    if config.kafka:
        from bus.kafka.admin import KafkaCluster
        from bus.kafka.log_reader import KafkaLog

        yield FilteredLog(KafkaLog(KafkaCluster(config, Environment.read())))
    else:
        with closing(EmbeddedLog(data_dir / "log.db")) as log:
            yield FilteredLog(log)


def open_bus(config: Config, data_dir: Path, store: KeyValueStore) -> tuple[Bus, PubSub]:
    topics = load_topics(config.topics)
    if not config.kafka:
        return RedactingEmbeddedBus(data_dir / "log.db", topics, config.tuning, store), LocalPubSub()
    from bus.kafka.admin import KafkaCluster
    from bus.kafka.broker import KafkaBus
    from bus.pubsub.redis import RedisPubSub
    from moebus.store.redis import RedisStore

    assert isinstance(store, RedisStore)
    # Apply topic settings only from `config.topics`: a process started without it must not shorten a retention.
    bus = KafkaBus(
        KafkaCluster(config, Environment.read()), topics, config.tuning, apply_settings=config.topics is not None
    )
    return bus, RedisPubSub(store)


def create_key_lock(services: Services, log: LogReader) -> KeyLock:
    config = services.config
    markers: list[Marker] = [FileMarker(services.data_dir)]
    if config.kafka:
        from bus.kafka.admin import KafkaCluster, TopicMarker

        replication = load_topics(config.topics)[DEAD_LETTERS].replication
        markers.append(TopicMarker(KafkaCluster(config, services.environment), replication))

    async def check_log() -> bool:
        try:
            return await has_keyed_requests(log)
        except BusUnavailableError as error:
            raise SetupError(f"Cannot determine from the log whether keys are required. {error}") from None

    return KeyLock(services.keys, services.store, markers, check_log)
