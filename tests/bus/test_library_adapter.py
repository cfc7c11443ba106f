"""The internals of aiokafka and FastStream that moebus relies on. Run these before raising either version cap."""

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from bus.kafka.admin import KafkaCluster
from bus.kafka.broker import KafkaBus
from bus.kafka.library_adapter import accept_non_utf8_header_names
from bus.topics import Topic
from moebus.config.cluster import ClusterSettings
from moebus.config.tuning import Tuning
from tests.support.running import wait_until


def test_non_utf8_header_name_is_read_with_replacement_characters():
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1000)
    builder.append(0, 0, None, b"job", [("name#", b"value")])
    accept_non_utf8_header_names()
    (record,) = fetcher.MemoryRecords(bytes(builder.build()).replace(b"name#", b"name\xff")).next_batch()
    assert (record.value, record.headers) == (b"job", [("name\ufffd", b"value")])


@pytest.mark.servers
async def test_poll_error_fails_the_readiness_check(kafka, monkeypatch):
    async def fail_poll(consumer):
        raise CorruptRecordException

    monkeypatch.setattr(AIOKafkaConsumer, "getone", fail_poll)
    bus = KafkaBus(KafkaCluster(ClusterSettings(kafka=kafka), {}), {"work": Topic()}, Tuning())
    bus.listen("work", print)
    async with bus.lifespan():
        assert await wait_until(bus.check_readiness) == ["A consumer cannot read its topic: CorruptRecordException"]
