"""A gateway that has had a key stays locked when its key store is lost."""

import json
import tarfile

import pytest
import redis
from aiokafka.admin import AIOKafkaAdminClient

from bus.kafka.admin import MARKER_TOPIC
from moebus.auth.key_lock import MARKER_FILE
from moebus.core.errors import SetupError
from tests.auth.keys import ADMIN_KEY, create_key_headers
from tests.support import pipeline_config, running
from tests.support.pipeline_config import build_chat_body
from tests.support.running import run_command, wait_until, write_config


@pytest.fixture
def open_gateway(tmp_path, upstream):
    return lambda directory=tmp_path, **overrides: running.run_gateway(
        directory, pipeline_config.build_config(upstream, **overrides), stages=()
    )


async def get_status(gateway, headers=None):
    return (await gateway.http.get("/v1/models", headers=headers)).status_code


async def send_keyed_request(gateway):
    key = await create_key_headers(gateway)
    assert (
        await gateway.http.post("/v1/chat/completions", json=build_chat_body("Hi", "general@lab"), headers=key)
    ).is_success
    await wait_until(lambda: gateway.read_events("direct.done"))


def flush_redis(url):
    with redis.from_url(url) as client:
        client.flushall()


CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "overwritten": lambda path: path.write_bytes(b"not a database" * 1000),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
async def test_a_lost_state_file_leaves_the_gateway_locked(open_gateway, tmp_path, corruption):
    async with open_gateway() as gateway:
        lost_key = await create_key_headers(gateway)
    CORRUPTIONS[corruption](tmp_path / "data/state.db")
    async with open_gateway() as gateway:
        reply = await gateway.http.get("/v1/requests")
        assert (reply.status_code, "moebus keys create" in reply.text) == (401, True)
        assert await get_status(gateway, lost_key) == 401
    assert any(tmp_path.glob("data/state.db.corrupt-*")) == (corruption in ("truncated", "overwritten"))


async def test_a_corrupt_state_file_is_not_replaced_without_a_marker(open_gateway, tmp_path):
    (tmp_path / "data").mkdir()
    CORRUPTIONS["overwritten"](tmp_path / "data/state.db")
    with pytest.raises(SetupError, match=r"state\.db is corrupt"):
        await open_gateway().__aenter__()


async def test_the_command_locks_with_no_server_and_restores_access(open_gateway, tmp_path, upstream):
    write_config(tmp_path, pipeline_config.build_config(upstream))
    assert run_command(tmp_path, "keys", "create", "ann").returncode == 0
    (tmp_path / "data/state.db").unlink()
    async with open_gateway() as gateway:
        assert await get_status(gateway) == 401
    result = run_command(tmp_path, "keys", "create", "ann", "--admin", "--no-store-bodies")
    assert "the key store is empty" in result.stderr
    async with open_gateway() as gateway:
        principal = (await gateway.http.get("/v1/me", headers={"x-api-key": result.stdout.strip()})).json()
        assert (principal["admin"], principal["key"]["store_bodies"], await get_status(gateway)) == (True, False, 401)


async def test_released_data_has_versions_and_locks_from_the_first_start(open_gateway, tmp_path):
    with tarfile.open(running.ROOT / "tests/compatibility/b21c5e6/embedded.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    admin = {"x-api-key": json.loads((tmp_path / "manifest.json").read_text())["keys"]["admin"]}
    (tmp_path / "data/log.db").unlink()  # so that only the key rows can lock it
    async with open_gateway() as gateway:
        keys = (await gateway.http.get("/v1/keys", headers=admin)).json()["data"]
        key = next(key for key in keys if not key["profile"])
        for expected_status in (200, 409):
            reply = await gateway.http.put(f"/v1/keys/{key['id']}", json=key | {"name": "renamed"}, headers=admin)
            assert reply.status_code == expected_status, reply.text
    (tmp_path / "data/state.db").unlink()
    async with open_gateway() as gateway:
        assert await get_status(gateway) == 401


async def test_keyed_requests_in_the_log_lock_without_a_marker(open_gateway, tmp_path):
    async with open_gateway() as gateway:
        await send_keyed_request(gateway)
    for name in ("state.db", MARKER_FILE):
        (tmp_path / "data" / name).unlink()
    async with open_gateway() as gateway:
        assert await get_status(gateway) == 401


async def test_the_environment_key_locks_only_while_it_is_set(open_gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", ADMIN_KEY)
    async with open_gateway() as gateway:
        assert await get_status(gateway) == 401
        body = build_chat_body("Hi", "general@lab", metadata={"key_id": "abc"})
        assert (await gateway.http.post("/v1/chat/completions", json=body, headers={"x-api-key": ADMIN_KEY})).is_success
    monkeypatch.delenv("MOEBUS_API_KEY")
    (tmp_path / "data/state.db").unlink()
    async with open_gateway() as gateway:
        assert await get_status(gateway) == 200


async def test_a_running_edge_restores_the_lock_in_a_flushed_redis(open_gateway, tmp_path, valkey):
    async with open_gateway(redis=valkey) as first, open_gateway(tmp_path / "second", redis=valkey) as second:
        await create_key_headers(first)
        flush_redis(valkey)
        await wait_until((tmp_path / "second/data" / MARKER_FILE).exists)
        assert [await get_status(first), await get_status(second)] == [401, 401]
    flush_redis(valkey)
    async with open_gateway(redis=valkey) as restarted:
        assert await get_status(restarted) == 401


@pytest.mark.parametrize("evidence", ["marker topic", "keyed request"])
async def test_kafka_locks_an_edge_with_a_new_data_directory(open_gateway, tmp_path, cluster, evidence):
    async with open_gateway(**cluster) as gateway:
        assert await get_status(gateway) == 200
        await (create_key_headers if evidence == "marker topic" else send_keyed_request)(gateway)
    if evidence == "keyed request":  # as an earlier release left the cluster
        admin = AIOKafkaAdminClient(bootstrap_servers=cluster["kafka"])
        await admin.start()
        await admin.delete_topics([MARKER_TOPIC])

        async def is_deleted():
            return MARKER_TOPIC not in await admin.list_topics()

        await wait_until(is_deleted)
        await admin.close()
    flush_redis(cluster["redis"])
    async with open_gateway(tmp_path / "new", **cluster) as gateway:
        assert await get_status(gateway) == 401
