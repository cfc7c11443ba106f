"""Fault injection: run jobs and streams through real processes, kill or restart those, and record the outcomes.

The short run is a test, and the long runs are benchmarks.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count, pairwise

import aiohttp
import orjson
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.errors import KafkaError

from moebus.core.tasks import run_in_background
from tests.support import pipeline_config
from tests.support.fault_injection_clients import RecordingServer, build_question, follow_job, read_stream
from tests.support.running import MoebusProcess, wait_until, write_config

STAGE_BY_MODEL = {"planner": "plan", "science": "expert", "creative_writing": "expert", "judge": "judge"}
CHECKPOINT_DELAY_S = 1.0  # a call is in flight until its reply is in the store
RECOVERY_TIMEOUT_S = 150
COMPARED_FIELDS = ("status", "answer", "error", "usage")


@dataclass
class InjectedFault:
    action: str  # kill, leave, join or restart
    target: str
    injected_at: float
    recovery_s: float = 0.0


def start_role(directory, role):
    """`role` is `edge`, or the space-separated stages that one process runs."""
    return MoebusProcess(directory, *(("edge", "--port", "0") if role == "edge" else ("stage", *role.split())))


class FaultInjectionRun:
    def __init__(self, directory, brokers, valkey, roles, seed, **config):
        self.faults = []
        self.streams = Counter()
        self.models = RecordingServer(seed)
        self._directory, self._brokers, self._valkey, self._roles = directory, brokers, valkey, roles
        self._config = {"kafka": ",".join(broker.address for broker in brokers), "redis": valkey.address} | config
        self._random = random.Random(seed)
        self._processes = []
        self._killed_edges = set()
        self._id_counter = count()
        self._accepted = set()
        self._results = defaultdict(list)

    @asynccontextmanager
    async def lifespan(self):
        async with AsyncExitStack() as stack:
            stack.push(await asyncio.to_thread(self.models.__enter__))
            write_config(self._directory, pipeline_config.build_config(self.models, **self._config))
            stack.callback(lambda: [process.stop(kill=True) for process in self._processes])
            await asyncio.gather(*map(self._start_process, self._roles))
            servers = {"bootstrap_servers": self._config["kafka"], "request_timeout_ms": 5000}
            self._producer = await stack.enter_async_context(AIOKafkaProducer(acks="all", **servers))
            self._http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
            consumer = AIOKafkaConsumer("judge.done", auto_offset_reset="earliest", **servers)
            await stack.enter_async_context(
                run_in_background(self._collect_results(await stack.enter_async_context(consumer)))
            )
            yield self

    async def run_round(self, job_count, *faults):
        """Inject `faults` while `job_count` jobs and several streams run. Return when all have finished."""
        stop_event, calls_before = asyncio.Event(), len(self.models.calls)
        streams = asyncio.gather(*(self._run_stream_client(stop_event, follows_job=n < 2) for n in range(6)))
        submissions = asyncio.gather(
            *(self._submit_job(f"job-{next(self._id_counter)}", n * 0.02) for n in range(job_count))
        )
        call_threshold = self._random.randint(job_count, 2 * job_count)  # each job makes four calls
        await wait_until(lambda: len(self.models.calls) - calls_before >= call_threshold, RECOVERY_TIMEOUT_S)
        pending_jobs = self._accepted - self._results.keys()
        injected_faults = [InjectedFault(*fault.split(" ", 1), time.time()) for fault in faults]
        self.faults += injected_faults
        injections = asyncio.gather(*map(self._inject_fault, injected_faults))
        await self._wait_for_results(pending_jobs)
        for fault in injected_faults:
            fault.recovery_s = time.time() - fault.injected_at
        await asyncio.wait_for(asyncio.gather(injections, submissions), 2 * RECOVERY_TIMEOUT_S)
        stop_event.set()
        await streams
        await self._wait_for_results(self._accepted)

    def build_report(self):
        copies = [self._results[job] for job in self._accepted if job in self._results]
        repeat_count, unexplained_count = 0, 0
        for (model, _), calls in self.models.group_calls().items():
            for call, repeated_call in pairwise(calls):
                repeat_count += 1
                if not self._was_in_flight_during_kill(STAGE_BY_MODEL[model], call):
                    unexplained_count += 1
                    print(
                        "Repeated:",
                        call,
                        repeated_call,
                        [fault for fault in self.faults if fault.injected_at <= repeated_call.started_at][-1:],
                    )
        return {
            "accepted": len(self._accepted),
            "without_result": len(self._accepted) - len(copies),
            "failed": sum(results[0]["status"] != "ok" for results in copies),
            "with_two_results": sum(any(result != results[0] for result in results) for results in copies),
            "result_copies": sum(map(len, copies)) - len(copies),
            "calls": len(self.models.calls),
            "repeated_in_flight": repeat_count - unexplained_count,
            "repeated_otherwise": unexplained_count,
            "streams": dict(self.streams),
        }

    def _was_in_flight_during_kill(self, stage, call):
        kills = [f for f in self.faults if f.action == "kill" and stage in f.target.split()]
        return any(
            call.started_at - CHECKPOINT_DELAY_S <= fault.injected_at <= call.ended_at + CHECKPOINT_DELAY_S
            for fault in kills
        )

    async def _wait_for_results(self, jobs):
        with suppress(TimeoutError):  # the report counts what is missing
            await wait_until(lambda: jobs <= self._results.keys(), RECOVERY_TIMEOUT_S)

    async def _start_process(self, role):
        process = start_role(self._directory, role)
        process.role, process.url = role, None
        self._processes.append(process)
        await asyncio.to_thread(process.wait_until_ready)

    async def _inject_fault(self, fault):
        if fault.action == "join":
            await self._start_process(fault.target)
        elif fault.action == "restart":
            await self._restart_server(self._valkey if fault.target == "valkey" else self._brokers[0], asyncio.sleep(2))
        elif fault.target.startswith("broker"):  # it stays down until the other brokers have finished the jobs
            recovery = wait_until(lambda: fault.recovery_s, 2 * RECOVERY_TIMEOUT_S)
            await self._restart_server(self._brokers[int(fault.target[-1])], recovery)
        else:
            process = self._random.choice(
                [candidate for candidate in self._processes if candidate.role == fault.target]
            )
            self._processes.remove(process)
            url, process.url = process.url, None
            if fault.action == "kill":
                self._killed_edges.add(url)
            await asyncio.to_thread(process.stop, kill=fault.action == "kill")
            if fault.action == "kill":
                await self._start_process(fault.target)

    async def _restart_server(self, server, downtime):
        await asyncio.to_thread(server.stop, kill=True)
        await downtime
        server.start()
        await asyncio.to_thread(server.wait_until_ready)

    async def _choose_edge_url(self):
        urls = await wait_until(lambda: [process.url for process in self._processes if process.url], RECOVERY_TIMEOUT_S)
        return self._random.choice(urls)

    async def _submit_job(self, job, delay, *, streamed=False):
        """Retry with the same job id until the job is accepted."""
        await asyncio.sleep(delay)
        body = orjson.dumps(pipeline_config.build_chat_body(build_question(job), id=job, stream=streamed))
        over_http = streamed or self._random.random() < 0.5
        while job not in self._accepted:
            with suppress(KafkaError, aiohttp.ClientError):
                if not over_http:
                    await self._producer.send_and_wait("request.received", body)
                    break
                async with self._http.post(f"{await self._choose_edge_url()}/v1/jobs", data=body) as response:
                    if response.status != 503:
                        assert response.ok, await response.text()
                        break
            await asyncio.sleep(0.5)
        self._accepted.add(job)

    async def _collect_results(self, consumer):
        async for record in consumer:
            result = orjson.loads(record.value)
            self._results[result["id"]].append({name: result[name] for name in COMPARED_FIELDS})

    async def _run_stream_client(self, stop_event, follows_job):
        while not stop_event.is_set():
            name, url = f"stream-{next(self._id_counter)}", await self._choose_edge_url()
            try:
                async with asyncio.timeout(RECOVERY_TIMEOUT_S):
                    if follows_job:
                        await self._submit_job(name, 0, streamed=True)
                        outcome = await follow_job(self._http, self._choose_edge_url, name, self.models)
                    else:
                        outcome = await read_stream(self._http, url, name, self.models)
            except TimeoutError:
                outcome = "hung"
            except aiohttp.ClientError:
                outcome = "closed with its killed edge" if url in self._killed_edges else "dropped"
            self.streams[outcome] += 1
            await asyncio.sleep(0.3)


def find_invariant_violations(report):
    counts = {name: report[name] for name in ("without_result", "failed", "with_two_results", "repeated_otherwise")}
    counts |= {name: report["streams"].get(name) for name in ("hung", "dropped", "spliced", "cut off")}
    return {name: number for name, number in counts.items() if number}
