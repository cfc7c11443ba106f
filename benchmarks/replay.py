"""Speed and memory of an offline replay, on a log and on one ten times as long.

Run: python -m benchmarks.replay [--requests 3000]
"""

import argparse
import asyncio
import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from bus.events.requests import RequestCompleted
from bus.protocols import Record
from bus.topics import FINISHED
from moebus.telemetry.logging import configure_logs
from tests.memory.support import MemoryClient
from tests.replay import traffic
from tests.support.running import MOEBUS_COMMAND, build_clean_environment, run_gateway
from tests.support.scripted import MockModelServer

SEED_REQUEST_COUNT = 250


async def record_traffic(directory, upstream):
    """Serve the tests' mixed traffic, and return its final events."""
    async with run_gateway(directory, traffic.build_config(upstream)) as instance:
        await traffic.send_traffic(MemoryClient(instance, upstream), SEED_REQUEST_COUNT)
        records = [record for topic in FINISHED async for record in instance.edge.log.read(topic)]
    return [RequestCompleted.model_validate_json(record.value) for record in records]


async def duplicate_events(directory, upstream, events, copies):
    """Add the events to the log again, as later arrivals."""
    async with run_gateway(directory, traffic.build_config(upstream), stages=()) as instance:
        for copy in copies:
            await instance.edge.bus.publish([Record.from_event(shift_arrival(event, copy / 1e4)) for event in events])


def shift_arrival(event, seconds):
    return event.model_copy(update={"request": replace(event.request, received_at=event.request.received_at + seconds)})


def measure_replay(directory):
    """Replay in a subprocess on one core. A small parent reads the peak RSS, since a child inherits its parent's."""
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *MOEBUS_COMMAND, "replay", "--offline", "--json"]
    watcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    environment = build_clean_environment(MOEBUS_DATA_DIR=str(directory / "data"))
    output = subprocess.check_output(
        [MOEBUS_COMMAND[0], "-c", watcher, *command], cwd=directory, env=environment, text=True
    )
    report, peak_kib = output.rstrip().rsplit("\n", 1)
    return json.loads(report), int(peak_kib) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3000)
    base_count = parser.parse_args().requests
    configure_logs("error")
    with (
        tempfile.TemporaryDirectory() as name,
        MockModelServer(traffic.build_script(), record_requests=False) as upstream,
    ):
        upstream.pages["/search"] = traffic.SEARCH_RESULTS
        directory, logged = Path(name), SEED_REQUEST_COUNT
        events = asyncio.run(record_traffic(directory, upstream))
        size = sum(len(event.encode()) for event in events) // SEED_REQUEST_COUNT
        for count in (base_count, base_count * 10):
            asyncio.run(
                duplicate_events(
                    directory, upstream, events, range(logged // SEED_REQUEST_COUNT, count // SEED_REQUEST_COUNT)
                )
            )
            (report, peak), logged = measure_replay(directory), count
            requests = report["requests"]
            assert (requests["compared"], requests["changed"]) == (count, 0), requests
            print(
                f"{count:,} requests of {size:,} bytes, {report['calls']['reused'] / count:.1f} calls each:"
                f" {count / report['seconds']:,.0f} a second, peak memory {peak:.1f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
