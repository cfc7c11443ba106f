"""moebus, LiteLLM's proxy and a direct call, side by side: python -m benchmarks.speed [CASE...]"""

import resource
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import click
import uvloop

from benchmarks.speed import subjects
from benchmarks.speed.cases import CASES


class SpeedBenchmark(ExitStack):
    """Starts each subject lazily, on first use by a case."""

    full_memory = None

    def _create_directory(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory())) / "subject"

    def start_moebus(self, **options):
        return self.enter_context(subjects.start_moebus(self._create_directory(), self.upstream.url, **options))

    @cached_property
    def upstream(self):
        return self.enter_context(subjects.start_upstream())

    @cached_property
    def embedded(self):
        return self.start_moebus()

    @cached_property
    def on_kafka(self):
        return self.start_moebus(on_kafka=True)

    @cached_property
    def litellm(self):
        return self.enter_context(subjects.start_litellm(self._create_directory(), self.upstream.url))

    @cached_property
    def relay(self):
        return self.enter_context(subjects.start_relay(self._create_directory(), self.upstream.url))


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option("--memory", type=Path, help="The DIRECTORY of `benchmarks.memory fill`, to time full stores.")
def main(cases, memory):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 10_000), hard_limit))
    with SpeedBenchmark() as bench:
        bench.full_memory = memory and memory / "large/data"
        for name in cases or CASES:
            uvloop.run(CASES[name](bench))


main()
