"""Throughput as expert processes are added, and interactive requests behind a backlog of jobs."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager
from itertools import count

import aiohttp
import orjson
import psutil
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from moebus.core.tasks import run_in_background
from moebus.local_stack import servers
from tests.support import pipeline_config
from tests.support.fault_injection import start_role
from tests.support.fault_injection_clients import read_server_events
from tests.support.running import wait_until, write_config
from tests.support.scripted import MockModelServer, MockResponse

SCALING_CALL_S, PROCESS_CONCURRENCY, WARM_UP_S, MEASURE_S = 1.0, 16, 5, 15
BACKLOG_CALL_S, ENDPOINT_CONCURRENCY = 0.25, 48


class Deployment:
    """Kafka, Valkey, a model server whose every call takes `call_s`, and moebus's processes."""

    def __init__(self, bench, call_s):
        self.completion_times = {}  # by job id
        self.processes = {}
        self._bench, self._call_s = bench, call_s
        self._numbers = count()

    @asynccontextmanager
    async def lifespan(self, endpoint, **config):
        bench = self._bench
        models = MockModelServer(
            lambda request: MockResponse(pipeline_config.build_script()(request), delay=self._call_s),
            record_requests=False,
        )
        bench.push(await asyncio.to_thread(models.__enter__))
        self._kafka, self.redis = (
            bench.start_server(servers.configure_kafka).address,
            bench.start_server(servers.configure_valkey).address,
        )
        config |= {"kafka": self._kafka, "redis": self.redis}
        write_config(
            bench.directory,
            pipeline_config.build_config(models, endpoints={"lab": models.endpoint(**endpoint)}, **config),
        )
        await asyncio.gather(*map(self.add_process, ("edge", "classify", "plan", "expert", "judge", "curate ingest")))
        async with (
            AIOKafkaConsumer("judge.done", bootstrap_servers=self._kafka, auto_offset_reset="earliest") as consumer,
            run_in_background(self._collect_results(consumer)),
        ):
            yield self

    async def add_process(self, role):
        process = start_role(self._bench.directory, role)
        self._bench.callback(process.stop, kill=True)
        self.processes[role] = await asyncio.to_thread(process.wait_until_ready)

    def build_body(self, model, **fields):
        return pipeline_config.build_chat_body(
            f"{pipeline_config.TWO_PART_QUESTION} This is number {next(self._numbers)}.", model, **fields
        )

    async def publish_jobs(self, models):
        async with AIOKafkaProducer(bootstrap_servers=self._kafka, acks="all") as producer:
            for model in models:
                await producer.send("request.received", orjson.dumps(self.build_body(model)))

    def get_memory_mb(self):
        children = (psutil.Process(process.process.pid).children()[0] for process in self.processes.values())
        return sum(child.memory_info().rss for child in children) / 1e6

    async def measure_first_token_ms(self, http):
        started, first = time.perf_counter(), None
        url = f"{self.processes['edge'].url}/v1/chat/completions"
        async with http.post(url, json=self.build_body("solo", stream=True), raise_for_status=True) as response:
            async for event in read_server_events(response):
                if not first and '"content":"The' in event["data"]:
                    first = time.perf_counter()
        return (first - started) * 1000

    async def _collect_results(self, consumer):
        async for record in consumer:
            result = orjson.loads(record.value)
            if result["owner"] == "kafka" and result["status"] == "ok":
                self.completion_times.setdefault(result["id"], record.timestamp / 1000)


async def measure_scaling(bench, jobs=3000):
    async with Deployment(bench, SCALING_CALL_S).lifespan({}, stage_concurrency=PROCESS_CONCURRENCY) as deployment:
        await deployment.publish_jobs(["solo"] * jobs)
        rates = []
        for experts, added in ((1, 0), (2, 1), (4, 2)):
            await asyncio.gather(*(deployment.add_process("expert") for _ in range(added)))
            await asyncio.sleep(WARM_UP_S)
            start = time.time()
            await asyncio.sleep(MEASURE_S + 0.5)
            rates.append(
                sum(start <= timestamp < start + MEASURE_S for timestamp in deployment.completion_times.values())
                / MEASURE_S
            )
            print(f"{experts} expert processes: {rates[-1]:.1f} jobs a second, {rates[-1] / rates[0]:.2f} times one")


async def measure_backlog(bench, jobs=10_000):
    """A quarter of the jobs call two experts at once, so that the jobs alone can fill the endpoint."""
    async with (
        Deployment(bench, BACKLOG_CALL_S).lifespan({"max_concurrency": ENDPOINT_CONCURRENCY}) as deployment,
        aiohttp.ClientSession() as http,
    ):
        idle = statistics.median([await deployment.measure_first_token_ms(http) for _ in range(20)])
        started, delays, memory = time.time(), [], [deployment.get_memory_mb()]
        publishing = asyncio.create_task(deployment.publish_jobs(["solo", "solo", "solo", "team"] * (jobs // 4)))
        while len(deployment.completion_times) < jobs * 0.99:
            delays.append(await deployment.measure_first_token_ms(http) - idle)
            if len(deployment.completion_times) >= len(memory) * jobs / 5:
                memory.append(deployment.get_memory_mb())
        await publishing
        await wait_until(lambda: len(deployment.completion_times) == jobs // 4 * 4)
        print(f"{jobs} jobs in {time.time() - started:.0f} s. A model call takes {BACKLOG_CALL_S * 1000:.0f} ms.")
        percentiles = f"median {statistics.median(delays):.0f}, p95 {statistics.quantiles(delays, n=20)[-1]:.0f}"
        print(
            f"First token when idle: {idle:.0f} ms. "
            f"{len(delays)} requests were late by {percentiles}, most {max(delays):.0f} ms."
        )
        print(f"The first five, while the jobs arrived: {', '.join(f'{ms:.0f}' for ms in delays[:5])} ms")
        sizes = ", ".join(f"{size:.0f}" for size in (*memory, deployment.get_memory_mb()))
        print(f"Memory of all processes, before and after each fifth of the jobs: {sizes} MB")
        with redis.from_url(deployment.redis) as client:
            print(f"Redis keeps {client.info()['used_memory'] / jobs / 1000:.1f} KB for each finished job")
