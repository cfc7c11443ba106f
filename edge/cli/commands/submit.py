"""`moebus submit`"""

import sys
from contextlib import nullcontext
from pathlib import Path

import click

from edge.cli.options import CommonOptions, common_options

EXIT_PARTIAL_FAILURE = 3


@click.command("submit")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output", "-o", type=Path, metavar="FILE", help="Add the results to this file, not standard output.")
@click.option("--model", default="auto", show_default=True, help="For the lines that name none.")
@click.option("--concurrency", type=click.IntRange(1, 4096), default=256, show_default=True, help="Max jobs in flight.")
@click.option("--no-cache", is_flag=True, help="Ask the models even if an answer is in the cache.")
@common_options
async def submit_batch(
    options: CommonOptions, file: Path, output: Path | None, model: str, concurrency: int, no_cache: bool
) -> None:
    """Run a JSONL file of jobs, or of OpenAI batch lines, and write the results as they come.

    After an interruption, run it again: no job is run twice. The exit status is 3 when a line has failed.
    """
    from edge.cli.admin_client import find_server
    from edge.cli.batch_results import open_results
    from edge.cli.batch_runner import BatchRunner, read_lines
    from edge.cli.replay_options import create_progress_bar

    _validate_paths(file, output)
    if not (line_numbers := {line.fingerprint: line.number for line in read_lines(file, model)}):
        raise click.ClickException(f"{file} has no jobs.")
    with open_results(file, output, line_numbers, options.data_dir) as results:
        if results.completed:
            click.echo(
                f"{len(results.completed):,} of {len(line_numbers):,} lines have their answer in {output}", err=True
            )
        if len(results.completed) < len(line_numbers):
            async with find_server(options) as (url, headers):
                headers |= {"cache-control": "no-cache"} if no_cache else {}
                bar = create_progress_bar(
                    lambda: (results.answered_count + results.failed_count, len(line_numbers), results.summary)
                )
                with bar if output or not sys.stdout.isatty() else nullcontext():  # it would draw over the results
                    await BatchRunner(url, headers, results).run(read_lines(file, model), concurrency)
    click.echo("\n".join([*results.first_errors, results.summary]), err=True)
    raise SystemExit(EXIT_PARTIAL_FAILURE if results.failed_count else 0)


def _validate_paths(file: Path, output: Path | None) -> None:
    if not file.is_file():
        raise click.BadParameter("it is read twice, so it cannot be a pipe.", param_hint="FILE")
    if output and output.exists() and output.samefile(file):
        raise click.BadParameter("it is the file of jobs.", param_hint="--output")
