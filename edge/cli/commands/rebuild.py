"""`moebus rebuild`"""

import time

import click

from edge.cli.options import CommonOptions, common_options


@click.command("rebuild")
@common_options
async def rebuild_memory(options: CommonOptions) -> None:
    """Restore the cache and the graph from the ingest log. It calls no model, and what was forgotten stays so."""
    from rich.console import Console

    from edge.cli.admin_client import connect_admin_client
    from replay.report.tables import format_count

    async with connect_admin_client(options, needs_models=False) as client:
        with Console(stderr=True).status("Applying the ingest log"):
            rebuilt = (await client.post("/v1/memory/rebuild")).json()
    click.echo(f"Restored the cache and the graph from {format_count(rebuilt['events'], 'logged event')}.")
    if rebuilt["unreadable"]:
        click.echo(f"Skipped {format_count(rebuilt['unreadable'], 'unreadable record')}.")
    if start := rebuilt["log_starts_at"]:
        day = time.strftime("%Y-%m-%d", time.localtime(start))
        click.echo(f"The log has lost its events from before {day}. Learn or import older documents again.")
