"""`moebus replay`"""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge.app.gc_tuning import tune_garbage_collector
from edge.cli.options import CommonOptions, common_options
from edge.cli.replay_options import (
    SELECTION_OPTION_NAMES,
    FiniteFloatRange,
    build_empty_selection_error,
    create_progress_bar,
    open_request_source,
    selection_options,
)

if TYPE_CHECKING:
    from moebus.config.template import Template
    from replay.selection import RequestSource
    from stages.runtime.services import Services

EXIT_THRESHOLD_FAILED = 3
EXIT_STOPPED = 4
OUTPUT_PATH = click.Path(dir_okay=False, writable=True, path_type=Path)
# A run with the same selection and the same values of these options reuses an unfinished run's saved calls.
RUN_IDENTITY_OPTIONS = ("from_stage", "stage_only", "template", "model", "as_recorded", "live")
EXPORT_CONFLICTS = ("template", "model", "live", "offline", "dry_run", "judge", "fail_if", "report", "results")


@click.command("replay")
@selection_options
@click.option(
    "--from-stage", default="classify", metavar="STAGE", help="classify (the default), plan, expert or judge."
)
@click.option("--stage-only", is_flag=True, help="Stop after that stage, and compare what it decided.")
@click.option("--template", metavar="NAME|FILE", help="The template to try.")
@click.option("--model", metavar="NAME", help="The model to try on direct-path requests.")
@click.option("--as-recorded", is_flag=True, help="Ignore edits made to templates and profiles since.")
@click.option("--live", is_flag=True, help="Make every model call again.")
@click.option("--offline", is_flag=True, help="Make no call, and count the misses.")
@click.option("--dry-run", is_flag=True, help="Make no call, and estimate calls and cost.")
@click.option("--max-cost", type=FiniteFloatRange(0), metavar="USD", help="Stop before spending more.")
@click.option("--allow-tool", multiple=True, metavar="NAME", help="An MCP tool that may be called. Repeatable.")
@click.option(
    "--concurrency", type=click.IntRange(1, 4096), default=8, metavar="N", help="Requests at once.  [default: 8]"
)
@click.option("--judge", is_flag=True, help="Have the judge role compare changed answers, in both orders.")
@click.option("--fail-if", multiple=True, metavar="RULE", help="Exit with 3 if, say, 'changed_rate > 5%'. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--report", type=OUTPUT_PATH, help="Write the report as one HTML file.")
@click.option("--results", type=OUTPUT_PATH, help="Write both sides of every request as JSONL.")
@click.option("--export", type=OUTPUT_PATH, help="Write the selection as JSONL, and rerun nothing.")
@common_options
async def replay_requests(options: CommonOptions, **arguments: Any) -> None:
    """Try a change on past traffic, and pay only for what changed.

    Logged requests run again under the configuration as it is now. A call that is unchanged is answered from the log.
    Nothing reaches a client, the cache, the graph, a budget or a topic. To resume a run, repeat its command.
    """
    import orjson

    from replay.report.html import render_report
    from replay.report.store import ReportStore

    _validate_arguments(options, arguments)
    source = open_request_source(options, arguments)
    if arguments["export"]:
        return await _export_requests(source, arguments["export"])
    reports = ReportStore(options.data_dir)
    started_at = time.time()
    report = {
        "id": reports.generate_id(),
        "title": _build_title(arguments),
        **await _run_replay(options, source, arguments),
    }
    await source.remove_erased_examples(report["examples"], started_at)
    page = render_report(report)
    saved = None if arguments["dry_run"] else reports.save(report, page)
    if arguments["as_json"]:
        click.echo(orjson.dumps(report, option=orjson.OPT_INDENT_2))
    else:
        _print_report(report, arguments["report"] or saved)
    if arguments["report"]:
        arguments["report"].write_text(page, encoding="utf-8")
    raise SystemExit({"failed": EXIT_THRESHOLD_FAILED, "stopped": EXIT_STOPPED}.get(report["verdict"], 0))


def _validate_arguments(options: CommonOptions, arguments: dict[str, Any]) -> None:
    from stages.registry import REGISTRY

    if (stage := arguments["from_stage"]) not in REGISTRY.pipeline:
        hint = " For curate and ingest, see `moebus rebuild`." if stage in ("curate", "ingest") else ""
        raise click.BadParameter(f"use one of {', '.join(REGISTRY.pipeline)}.{hint}", param_hint="--from-stage")
    for other in ("live", "dry_run", "judge", "allow_tool"):
        if arguments["offline"] and arguments[other]:
            raise click.UsageError(f"--offline makes no call, so it cannot go with {_format_flag(other)}.")
    if export := arguments["export"]:
        for other in EXPORT_CONFLICTS:
            if arguments[other]:
                raise click.UsageError(f"--export reruns nothing, so it cannot go with {_format_flag(other)}.")
        if export.exists() and not export.is_file():  # a device or a pipe would be replaced by a file
            raise click.BadParameter(f"{export} is not a plain file.", param_hint="--export")
    inputs = (arguments["file"], arguments["template"], options.config_file)
    used_paths = {Path(path).resolve() for path in inputs if path}
    for name in ("report", "results", "export"):
        if path := arguments[name]:
            if not path.parent.is_dir():
                raise click.BadParameter(f"there is no directory {path.parent}.", param_hint=f"--{name}")
            if path.resolve() in used_paths:
                raise click.BadParameter(f"this command also uses {path}. Name another file.", param_hint=f"--{name}")
            used_paths.add(path.resolve())


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


async def _export_requests(source: RequestSource, path: Path) -> None:
    from replay.report.tables import format_count, format_skipped

    with create_progress_bar(lambda: (source.position, source.size, format_count(source.selected_count, "request"))):
        await source.export(path)
    if not source.selected_count:
        raise build_empty_selection_error(source)
    summary = f"Wrote {format_count(source.selected_count, 'request')} to {path}."
    click.echo("\n".join([summary, *format_skipped(source.skipped, source.notes)]))


async def _run_replay(options: CommonOptions, source: RequestSource, arguments: dict[str, Any]) -> dict[str, Any]:
    from edge.app.services import open_services
    from moebus.core.digest import digest
    from replay.call_cache import ReplayMode, ReplayPolicy
    from replay.cost_limit import CostLimiter
    from replay.read_only_store import ReadOnlyStore
    from replay.report.store import ReportStore
    from replay.report.tables import format_count, format_usd
    from replay.rerun import ReplayOverrides
    from replay.runner import ReplayRunner
    from replay.thresholds import Threshold

    try:
        thresholds = [Threshold.parse(rule) for rule in arguments["fail_if"]]
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--fail-if") from None
    mode: ReplayMode = "offline" if arguments["offline"] else "dry-run" if arguments["dry_run"] else "reuse"
    reports = ReportStore(options.data_dir)
    run_id = digest(mode, [arguments[name] for name in (*SELECTION_OPTION_NAMES, *RUN_IDENTITY_OPTIONS)])
    async with open_services(options.config_file, options.data_dir, read_only_wrapper=ReadOnlyStore) as services:
        template = _load_template(arguments["template"], services) if arguments["template"] else None
        if arguments["model"]:
            services.registry.check_names([("--model", arguments["model"])])
        overrides = ReplayOverrides(
            arguments["from_stage"], arguments["stage_only"], template, arguments["model"], arguments["as_recorded"]
        )
        with ExitStack() as stack:
            limiter = CostLimiter(
                stack.enter_context(reports.open_saved_calls(run_id)), services.pool, arguments["max_cost"]
            )
            if limiter.resumed_count:
                click.echo(f"Resuming, with {format_count(limiter.resumed_count, 'call')} already made.", err=True)
            policy = ReplayPolicy(mode, arguments["live"], frozenset(arguments["allow_tool"]), limiter, services.pool)
            # Opened lazily, so that an empty selection does not truncate an existing results file.
            results = arguments["results"] and stack.enter_context(
                click.open_file(arguments["results"], "wb", lazy=True)
            )
            runner = ReplayRunner(services, source, overrides, policy, judge=arguments["judge"], results=results)
            stack.enter_context(tune_garbage_collector())
            with create_progress_bar(
                lambda: (
                    source.position,
                    source.size,
                    f"{source.selected_count:,} requests, {format_usd(limiter.spent_usd)}",
                )
            ):
                report = await runner.run(arguments["concurrency"], thresholds)
            if results and source.selected_count:
                results.flush()
    if not report["stopped"]:
        reports.delete_saved_calls(run_id)
    if not source.selected_count:
        raise build_empty_selection_error(source)
    return report


def _load_template(name: str, services: Services) -> Template:
    from moebus.config.loader import load_file
    from moebus.config.template import Template
    from moebus.core.errors import SetupError

    entries = services.templates.list_entries(None)
    owned = [entry.document for entry in entries if entry.name == name]
    if template := services.templates.get(name) or (owned[0] if len(owned) == 1 else None):
        return template
    if not Path(name).is_file():
        known_names = ", ".join(entry.name for entry in entries)
        reason = (
            "several owners have one of this name; give a file" if owned else f"give a file, or one of {known_names}"
        )
        raise SetupError(f"--template {name}: {reason}.")
    template = load_file(Template, Path(name))
    services.registry.check_names(
        (f"{name}: {field_path}", model) for field_path, model in template.list_model_references()
    )
    return template


def _build_title(arguments: dict[str, Any]) -> str:
    overrides = [f"{kind} {arguments[kind]}" for kind in ("template", "model") if arguments[kind]]
    title = " and ".join(overrides) or (
        "templates as recorded" if arguments["as_recorded"] else "current configuration"
    )
    stage = arguments["from_stage"]
    scope = f"{stage} stage only" if arguments["stage_only"] else f"from {stage}" if stage != "classify" else ""
    modes = [flag.replace("_", " ") for flag in ("live", "offline", "dry_run") if arguments[flag]]
    return ", ".join(filter(None, [title[0].upper() + title[1:], scope, *modes]))


def _print_report(report: dict[str, Any], page: Path | None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from replay.report.tables import build_tables, format_headline, format_warnings

    console = Console(markup=False, emoji=False, highlight=False)
    for table in build_tables(report).values():
        columns = [
            Column(name, overflow="fold", justify="left" if index < table.text_columns else "right")
            for index, name in enumerate(table.columns)
        ]
        rich_table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
        for row in table.rows:
            rich_table.add_row(*row, style="red" if "FAILED" in row else None)
        console.print(table.title, style="bold")
        console.print(rich_table)
        console.print(table.note and f"{table.note}\n", style="dim")
    for line in format_warnings(report):
        click.secho(line, fg="yellow")
    click.secho("\n".join(format_headline(report)), bold=True)
    if page:
        click.echo(f"Report: {page}")
