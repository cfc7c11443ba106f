"""`moebus load`"""

from typing import Any

import click

from edge.cli.options import CommonOptions, common_options
from edge.cli.replay_options import (
    FiniteFloatRange,
    build_empty_selection_error,
    create_progress_bar,
    open_request_source,
    selection_options,
)

PACED_CONCURRENCY = 1024
MAX_RATE_CONCURRENCY = 64
EXIT_PARTIAL_FAILURE = 3


@click.command("load")
@selection_options
@click.option("--url", required=True, metavar="URL", help="The edge, such as http://127.0.0.1:8107.")
@click.option("--key-env", metavar="NAME", help="The environment variable that holds a key for that edge.")
@click.option(
    "--speed", type=FiniteFloatRange(0, min_open=True), metavar="N", help="N times the original pace.  [default: 1]"
)
@click.option("--flat-out", is_flag=True, help="Send without pacing, limited only by --concurrency.")
@click.option(
    "--concurrency", type=click.IntRange(1, 65536), metavar="N", help="Max in flight.  [default: 1024; flat out 64]"
)
@click.option("--model", metavar="NAME", help="Ask this template or model instead of the recorded one.")
@click.option("--no-cache", is_flag=True, help="Tell the edge not to answer from its cache.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@common_options
async def generate_load(options: CommonOptions, **arguments: Any) -> None:
    """Send past traffic to an edge, as live requests.

    Unlike a replay, this calls models and tools, spends budgets, and fills that edge's cache, graph and log.
    """
    import aiohttp
    import orjson

    from moebus.config.settings import Environment
    from replay.load_generator import LoadGenerator

    if arguments["speed"] and arguments["flat_out"]:
        raise click.UsageError("Choose one of --speed and --flat-out.")
    if not arguments["url"].startswith(("http://", "https://")):
        raise click.BadParameter("it must start with http:// or https://.", param_hint="--url")
    headers = {"content-type": "application/json"} | ({"cache-control": "no-cache"} if arguments["no_cache"] else {})
    if name := arguments["key_env"]:
        if not (key := Environment.read().get(name)):
            raise click.BadParameter(f"{name} is not set.", param_hint="--key-env")
        headers["authorization"] = f"Bearer {key}"
    source = open_request_source(options, arguments)
    speed = None if arguments["flat_out"] else arguments["speed"] or 1.0
    concurrency = arguments["concurrency"] or (PACED_CONCURRENCY if speed else MAX_RATE_CONCURRENCY)
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=30)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
        generator = LoadGenerator(session, arguments["url"], speed, arguments["model"])
        with create_progress_bar(
            lambda: (generator.outcomes.total(), source.selected_count, f"{generator.outcomes['ok']:,} answered")
        ):
            result = await generator.run(source, concurrency)
    if not result["sent"]:
        raise build_empty_selection_error(source)
    click.echo(
        orjson.dumps(result, option=orjson.OPT_INDENT_2) if arguments["as_json"] else "\n".join(_format_result(result))
    )
    raise SystemExit(EXIT_PARTIAL_FAILURE if result["failed"] else 0)


def _format_result(result: dict[str, Any]) -> list[str]:
    from replay.report.tables import format_count, format_duration, format_skipped

    lines = [
        f"Sent {format_count(result['sent'], 'request')} in {result['seconds']:.1f} s, "
        f"{result['per_second']:,.1f} a second."
        f" They first arrived over {result['recorded_seconds']:,.1f} s.",
        ", ".join(f"{outcome}: {number:,}" for outcome, number in result["outcomes"].items()),
    ]
    for name, latencies in sorted(result["latency"].items()):
        percentiles = "".join(f"  p{n} {format_duration(latencies[f'p{n}_ms']):>8}" for n in (50, 95, 99))
        lines.append(f"{name.replace('_', ' '):<16}{percentiles}")
    return [*lines, *format_skipped(result["skipped"], result["notes"])]
