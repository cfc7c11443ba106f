"""Faults, scaling and a backlog, on real Kafka and Valkey: python -m benchmarks.cluster CASE"""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import uvloop

from benchmarks.cluster.faults import measure_brokers, measure_faults
from benchmarks.cluster.load import measure_backlog, measure_scaling
from tests.support.real_servers import run_server

CASES = {
    case.__name__.removeprefix("measure_"): case
    for case in (measure_faults, measure_brokers, measure_scaling, measure_backlog)
}


class ClusterBenchmark(ExitStack):
    def __init__(self, directory, seed):
        super().__init__()
        self.directory, self.seed = directory, seed

    def start_server(self, factory):
        return self.enter_context(run_server(factory, self.directory / factory.__name__))


@click.command(help=__doc__)
@click.argument("case", type=click.Choice(CASES))
@click.option("--jobs", type=int, help="Run another number of jobs.")
@click.option("--seed", default=1)
@click.option("--keep", type=Path, help="Keep the data and the logs in this new directory.")
def main(case, jobs, seed, keep):
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # the benchmark's own clients would log every fault
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        ClusterBenchmark((keep or Path(temp_directory)).resolve(), seed) as bench,
    ):
        raise SystemExit(uvloop.run(CASES[case](bench, *([jobs] if jobs else []))))


main()
