"""`moebus status`"""

import click

from edge.cli.options import CommonOptions, common_options

EXIT_UNHEALTHY = 3
ROW_FORMAT = "{:<10}{:<18}{:>8}{:>11}{:>10}{:>13}"


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@common_options
async def show_status(options: CommonOptions, as_json: bool) -> None:
    """Show each stage's workers, work in flight, lag and oldest open event.

    The exit status is 3 when there is a problem, such as a stage with lag and no worker.
    """
    from edge.cli.admin_client import connect_admin_client

    async with connect_admin_client(options, needs_models=False) as client:
        response = await client.get("/v1/stages")
    report = response.json()
    if as_json:
        click.echo(response.text)
    else:
        click.echo(ROW_FORMAT.format("stage", "topic", "workers", "in flight", "lag", "oldest open"))
        for stage in report["stages"]:
            counts = (f"{stage[name]:,}" for name in ("workers", "in_flight", "lag"))
            age = "-" if stage["oldest_open_s"] is None else f"{stage['oldest_open_s']:,.1f} s"
            click.echo(ROW_FORMAT.format(stage["stage"], stage["topic"], *counts, age))
        if report["stages"] and not any(stage["workers"] for stage in report["stages"]):
            click.echo("No moebus process is running any stage.")
        for problem in report["problems"]:
            click.secho(problem, fg="yellow")
    raise SystemExit(EXIT_UNHEALTHY if report["problems"] else 0)
