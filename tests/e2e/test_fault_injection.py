"""The short fault injection run. The long runs are in benchmarks/cluster."""

import asyncio

import pytest

from moebus.local_stack import servers
from tests.support import pipeline_config
from tests.support.fault_injection import FaultInjectionRun, find_invariant_violations
from tests.support.real_servers import create_server_fixture
from tests.support.running import create_http_client, write_config

EARLY_STAGES, LATE_STAGES = "classify plan", "judge curate ingest"

# These tests kill their servers and leave dead members in consumer groups, so they do not use the shared servers.
kafka_server = create_server_fixture(servers.configure_kafka, scope="function")
valkey_server = create_server_fixture(servers.configure_valkey, scope="function")


@pytest.mark.timeout(600)
async def test_injected_faults_violate_no_invariant(tmp_path, cluster, kafka_server, valkey_server):
    run = FaultInjectionRun(
        tmp_path, [kafka_server], valkey_server, ["edge", "edge", EARLY_STAGES, "expert", LATE_STAGES], seed=1
    )
    async with run.lifespan():
        await run.run_round(
            25, f"kill {EARLY_STAGES}", "kill expert", f"kill {LATE_STAGES}", "kill edge", "join expert"
        )
        await run.run_round(25, "restart valkey")
        await run.run_round(25, "restart kafka")
        await run.run_round(25, "leave expert", "leave edge")
    report = run.build_report()
    assert find_invariant_violations(report) == {}, report
    assert report["accepted"] > 100 and report["repeated_in_flight"] > 0 and report["streams"]["whole"] > 0
    assert [log for log in tmp_path.glob("*/output.log") if "never retrieved" in log.read_text()] == []


async def test_outage_keeps_direct_path_reports_cause_and_allows_clean_shutdown(
    tmp_path, spawn_process, upstream, cluster, kafka_server, valkey_server
):
    write_config(tmp_path, pipeline_config.build_config(upstream, **cluster))
    process = spawn_process("serve", "--port", "0").wait_until_ready()
    async with create_http_client(process.url) as http:
        await kill_server(kafka_server)
        requests = (
            http.post(path, json=pipeline_config.build_chat_body("Hi", "solo"))
            for path in ("/v1/chat/completions", "/v1/jobs")
        )
        rejections = await asyncio.gather(*requests)
        assert [(reply.status_code, reply.headers["retry-after"]) for reply in rejections] == [(503, "5")] * 2
        await kill_server(valkey_server)
        assert (
            await http.post("/v1/chat/completions", json=pipeline_config.build_chat_body("Hi", "general@lab"))
        ).is_success
        for path, status in (("/ready", 503), ("/v1/stages", 200)):
            reply = await http.get(path)
            assert reply.status_code == status
            assert {"Kafka cannot be reached", "Redis cannot be reached"} <= set(reply.json()["problems"])
    await asyncio.to_thread(process.stop)
    assert process.process.returncode == 0, process.output


async def kill_server(server):
    await asyncio.to_thread(server.stop, kill=True)
