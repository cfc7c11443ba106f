"""Long fault-injection runs. Each returns the violated invariants, if any."""

import asyncio
import random
import statistics
from collections import defaultdict

from aiokafka.admin import AIOKafkaAdminClient

from bus.topics import DEFAULT_TOPICS_FILE
from moebus.local_stack import servers
from moebus.local_stack.process import HOST, find_free_port
from stages.registry import REGISTRY
from tests.support.fault_injection import FaultInjectionRun, find_invariant_violations
from tests.support.running import wait_until


async def measure_faults(bench, jobs=5000):
    """Every stage and an edge are killed twice, workers join and leave, and each server is restarted twice."""
    rng = random.Random(bench.seed)
    rounds = [[f"kill {role}"] for role in ("edge", *REGISTRY.process_groups)] + [["restart kafka"], ["restart valkey"]]
    rounds += [[f"kill {role}", f"kill {rng.choice(['plan', 'expert', 'judge'])}"] for role in ("edge", "classify")]
    rounds += [["restart kafka"], ["restart valkey"], ["kill plan", "kill expert", "kill judge"]]
    rounds += [["kill curate", "kill ingest"]]
    rng.shuffle(rounds)
    for role in ("classify", "plan", "expert", "judge", "edge"):
        join_index, leave_index = sorted(rng.sample(range(len(rounds) + 2), 2))
        rounds.insert(join_index, [f"join {role}"])
        rounds.insert(leave_index, [f"leave {role}"])
    kafka, valkey = bench.start_server(servers.configure_kafka), bench.start_server(servers.configure_valkey)
    run = FaultInjectionRun(
        bench.directory / "moebus", [kafka], valkey, ["edge", "edge", *REGISTRY.process_groups], bench.seed
    )
    async with run.lifespan():
        for actions in rounds:
            await run.run_round(-(-jobs // len(rounds)), *actions)
            print(f"{', '.join(actions):48} {run.faults[-1].recovery_s:5.1f} s", flush=True)
    return _summarize_run(run)


async def measure_brokers(bench, jobs=1500):
    """Kill each of three brokers (replication 3) in sequence, so that every leader and coordinator fails once."""
    brokers = _start_three_brokers(bench)
    topics = bench.directory / "topics.yaml"
    topics.write_text(DEFAULT_TOPICS_FILE.read_text().replace("replication: 1", "replication: 3"))
    roles = ["edge", "classify plan", "expert", "judge curate ingest"]
    run = FaultInjectionRun(
        bench.directory / "moebus",
        brokers,
        bench.start_server(servers.configure_valkey),
        roles,
        bench.seed,
        topics=str(topics),
    )
    async with run.lifespan():
        for index in range(3):
            await wait_until(lambda: _are_replicas_in_sync(brokers), 120)
            await run.run_round(jobs // 3, f"kill broker-{index}")
    return _summarize_run(run)


def _start_three_brokers(bench):
    directories, cluster_id = [bench.directory / f"broker-{index}" for index in range(3)], servers.generate_cluster_id()
    ports = [servers.read_or_create_file(directory / "controller-port", find_free_port) for directory in directories]
    settings = {
        "controller.quorum.voters": ",".join(f"{index}@{HOST}:{port}" for index, port in enumerate(ports)),
        "offsets.topic.replication.factor": 3,
    }
    brokers = []
    for index, directory in enumerate(directories):
        (directory / "cluster-id").write_text(cluster_id)
        brokers.append(servers.configure_kafka(directory, settings | {"node.id": index}))
        brokers[-1].start()
        bench.callback(brokers[-1].stop, kill=True)
    for broker in brokers:
        broker.wait_until_ready()
    return brokers


async def _are_replicas_in_sync(brokers):
    await asyncio.sleep(1)
    admin = AIOKafkaAdminClient(bootstrap_servers=[broker.address for broker in brokers])
    try:
        await admin.start()
        topics = await admin.describe_topics()
    finally:
        await admin.close()
    return all(len(partition["isr"]) == 3 for topic in topics for partition in topic["partitions"])


def _summarize_run(run):
    report, recovery_times = run.build_report(), defaultdict(list)
    for name, value in report.items():
        print(f"{name.replace('_', ' '):24} {value}")
    for fault in run.faults:
        recovery_times[f"restart {fault.target}" if fault.action == "restart" else fault.action].append(
            fault.recovery_s
        )
    print("From a fault until every job that was open then has its result:")
    for kind, seconds in sorted(recovery_times.items()):
        print(
            f"  {kind:16} {len(seconds):3} times, median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"
        )
    return find_invariant_violations(report) or None
