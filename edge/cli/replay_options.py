"""The request selection options of `replay` and `load`."""

import re
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.progress import Progress

    from edge.cli.options import CommonOptions
    from replay.selection import OffsetRange, RequestSource

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
OFFSET_RANGE_PATTERN = re.compile(r"(?:(judge\.done|direct\.done):)?(?:(\d{1,9}):)?(\d{1,18})(-(\d{1,18})?)?")


class FiniteFloatRange(click.FloatRange):
    """A float range that also rejects nan and inf."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        return number if abs(number) < float("inf") else self.fail(f"{value} is not a number.", param, ctx)


SELECTION_OPTIONS = [
    click.option("--since", metavar="TIME", help="Requests from then on: 2h, 7d, or a time such as 2026-03-01T09:00."),
    click.option("--until", metavar="TIME", help="Requests from before then."),
    click.option("--offset", metavar="RANGE", help="[TOPIC:][PARTITION:]FIRST[-[LAST]], on judge.done by default."),
    click.option("--id", "ids", multiple=True, metavar="ID", help="This request. Repeatable."),
    click.option("--only-template", multiple=True, metavar="NAME", help="Requests for this template or model."),
    click.option("--owner", multiple=True, metavar="NAME", help="Requests of this owner."),
    click.option(
        "--sample", type=FiniteFloatRange(0, 1, min_open=True), metavar="SHARE", help="A fixed share, such as 0.1."
    ),
    click.option("--limit", type=click.IntRange(1), metavar="N", help="At most this many requests."),
    click.option("--file", type=Path, metavar="FILE", help="Read an exported JSONL file instead of the log."),
]
SELECTION_OPTION_NAMES = ("since", "until", "offset", "ids", "only_template", "owner", "sample", "limit", "file")


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(SELECTION_OPTIONS):
        command = option(command)
    return command


def open_request_source(options: CommonOptions, arguments: dict[str, Any]) -> RequestSource:
    from edge.app.backends import open_log
    from edge.app.services import read_config
    from replay.selection import RequestSelection, RequestSource

    if arguments["file"] and arguments["offset"]:
        raise click.UsageError("A file has no offsets. Leave out --offset or --file.")
    since, until = _parse_time(arguments["since"], "--since"), _parse_time(arguments["until"], "--until")
    if since is not None and until is not None and since >= until:
        raise click.UsageError("--since must be earlier than --until.")
    selection = RequestSelection(
        file=arguments["file"],
        since=since,
        until=until,
        offsets=_parse_offsets(arguments["offset"]) if arguments["offset"] else None,
        ids=frozenset(arguments["ids"]),
        templates=frozenset(arguments["only_template"]),
        owners=frozenset(arguments["owner"]),
        sample=arguments["sample"] or 1.0,
        limit=arguments["limit"],
    )
    config = read_config(options.config_file)
    if selection.file and not (config.kafka or (options.data_dir / "log.db").exists()):
        return RequestSource(selection, None)
    log = click.get_current_context().with_resource(open_log(config, options.data_dir))
    return RequestSource(selection, None if selection.file else log, log.erasures)


def build_empty_selection_error(source: RequestSource) -> click.ClickException:
    from replay.report.tables import format_skipped

    message = "No request is selected. Check the selection, --config and --data-dir."
    return click.ClickException("\n".join([message, *format_skipped(source.skipped, source.notes)]))


def create_progress_bar(get_progress: Callable[[], tuple[float, float, str]]) -> Progress:
    """Create a bar on stderr, if that is a terminal. `get_progress` returns (completed, total, description)."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    class PollingProgress(Progress):
        def get_renderables(self) -> Any:
            completed, total, description = get_progress()
            for task in self.task_ids:
                self.update(task, completed=completed, total=total or None, description=description)
            return super().get_renderables()

    console = Console(stderr=True)
    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}")
    bar = PollingProgress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4
    )
    bar.add_task("")
    return bar


def _parse_time(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    if relative := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text):
        return max(0.0, time.time() - float(relative[1]) * SECONDS_PER_UNIT[relative[2]])
    try:
        return max(0.0, datetime.fromisoformat(text).timestamp())
    except ValueError, OverflowError:
        message = f"'{text}' is not a time. Write 30m, 2h, 7d, 2026-03-01 or 2026-03-01T09:00Z."
        raise click.BadParameter(message, param_hint=option) from None


def _parse_offsets(text: str) -> OffsetRange:
    from bus.topics import PIPELINE_LOG
    from replay.selection import OffsetRange

    if match := OFFSET_RANGE_PATTERN.fullmatch(text):
        topic, partition, first, range_suffix, last = match.groups()
        end = int(last) if last else None if range_suffix else int(first)
        if end is None or end >= int(first):
            return OffsetRange(topic or PIPELINE_LOG, int(partition) if partition else None, int(first), end)
    message = f"'{text}' is not a range. Write 100-200, 100-, or with topic and partition judge.done:3:100-200."
    raise click.BadParameter(message, param_hint="--offset")
