"""`moebus serve`, `moebus edge` and `moebus stage`"""

import click

from edge.cli.options import CommonOptions, common_options

DEFAULT_PORT = 8107
PORT_RANGE = click.IntRange(0, 65535)


def _get_default_port() -> str | int:
    """Clients of the gateway API set the port in GATEWAY_V7_PORT."""
    from moebus.config.settings import Environment

    return Environment.read().get("GATEWAY_V7_PORT") or DEFAULT_PORT


host_option = click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs a key.")
port_option = click.option("--port", type=PORT_RANGE, default=_get_default_port, help=f"[default: {DEFAULT_PORT}]")
level_option = click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")


async def _run_process(
    options: CommonOptions, names: list[str] | None, host: str, port: int | None, level: str, is_edge: bool
) -> None:
    """Run the stages in `names`, or all stages if it is None."""
    from edge.cli.server_process import run_server
    from moebus.telemetry.logging import configure_logs
    from stages.registry import REGISTRY

    stage_names = REGISTRY.process_groups
    if unknown := set(names or ()) - set(stage_names):
        raise click.UsageError(f"There is no stage '{min(unknown)}'. The stages are {', '.join(stage_names)}.")
    configure_logs(level)
    await run_server(
        options, [name for name in stage_names if names is None or name in names], host, port, is_edge=is_edge
    )


@click.command("serve")
@host_option
@port_option
@level_option
@common_options
async def serve_all(options: CommonOptions, host: str, port: int, log_level: str) -> None:
    """Run the edge and every stage in one process."""
    await _run_process(options, None, host, port, log_level, is_edge=True)


@click.command("edge")
@host_option
@port_option
@level_option
@common_options
async def serve_edge(options: CommonOptions, host: str, port: int, log_level: str) -> None:
    """Run only the HTTP edge, on Kafka."""
    await _run_process(options, [], host, port, log_level, is_edge=True)


@click.command("stage")
@click.argument("names", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=PORT_RANGE, help="Serve /health, /ready and /metrics here.")
@level_option
@common_options
async def serve_stages(
    options: CommonOptions, names: tuple[str, ...], host: str, port: int | None, log_level: str
) -> None:
    """Run the named stages, on Kafka.

    The stages are classify, plan, expert, judge, curate and ingest.
    """
    await _run_process(options, list(names), host, port, log_level, is_edge=False)
