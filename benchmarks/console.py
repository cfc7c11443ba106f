"""Measure the latency of the console's routes on a large log.

Run: python -m benchmarks.console [REQUESTS]
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from moebus.telemetry.logging import configure_logs
from tests.edge.console.outcomes import build_result_record
from tests.support import pipeline_config
from tests.support.running import run_gateway
from tests.support.scripted import MockModelServer

MONTH_S = 29 * 86400
BATCH_SIZE = 1000
REPEAT_COUNT = 7
ROUTES = (
    "/v1/requests",
    "/v1/requests?owner=owner7",
    "/v1/requests?q=word7+word11",
    "/v1/requests?q=nowhere",
    "/v1/requests?status=error",
    "/v1/requests/r500",
    "/v1/overview?window_s=3600",
    "/v1/overview?window_s=86400",
    "/v1/overview?window_s=2592000",
    "/v1/requests.csv",
)


async def time_request_ms(http, route):
    started = time.perf_counter()
    (await http.get(route)).raise_for_status()
    return (time.perf_counter() - started) * 1000


async def main(directory, upstream, count):
    rng, now, words = random.Random(1), time.time(), [f"word{index}" for index in range(5000)]

    def build_record(index):
        question, answer = (" ".join(rng.choices(words, k=length)) for length in (25, 100))
        timestamp = now - MONTH_S * (1 - index / count)
        return build_result_record(
            f"r{index}", question, owner=f"owner{index % 20}", at=timestamp, cost=0.001, answer=answer
        )

    async with run_gateway(directory, pipeline_config.build_config(upstream), stages=()) as instance:
        for first in range(0, count, BATCH_SIZE):
            await instance.edge.bus.publish(
                [build_record(index) for index in range(first, min(count, first + BATCH_SIZE))]
            )
        started = time.perf_counter()
        while not (await instance.http.get("/v1/requests")).json()["complete"]:
            pass
        print(f"{count} requests, indexed once in {time.perf_counter() - started:.1f} s")
        for route in ROUTES:
            durations_ms = [await time_request_ms(instance.http, route) for _ in range(REPEAT_COUNT)]
            print(f"{statistics.median(durations_ms):8.1f} ms  {route}")
        print(f"The index takes {(directory / 'data/requests.db').stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    configure_logs("error")
    with tempfile.TemporaryDirectory() as temporary, MockModelServer() as server:
        asyncio.run(main(Path(temporary), server, int(sys.argv[1]) if sys.argv[1:] else 100_000))
