"""`moebus forget`"""

import asyncio
from pathlib import Path
from typing import Any

import click

from edge.cli.commands.learn import build_scope_params, scope_options
from edge.cli.options import CommonOptions, common_options


@click.command("forget")
@click.option("--source", help="A file or directory that was learned, a document's name, or 'conversation'.")
@scope_options
@common_options
async def delete_memory(options: CommonOptions, source: str | None, **scope_arguments: Any) -> None:
    """Forget one source, or erase all data of an owner or an end user, including the log."""
    from edge.cli.admin_client import connect_admin_client
    from replay.report.tables import format_count

    scope_params = {name: value for name, value in build_scope_params(**scope_arguments).items() if value}
    if source == "" or not (source or scope_params):
        raise click.UsageError("Say what to forget: --source, --owner, --user or --shared.")
    async with connect_admin_client(options, needs_models=False) as client:
        targets = [{"everything": "true"}]
        if source:
            known_sources = [
                row["source"] for row in (await client.get("/v1/memory", params=scope_params)).json()["sources"]
            ]
            path = await asyncio.to_thread(Path(source).resolve)
            names = (
                [source]
                if source in known_sources
                else [name for name in known_sources if Path(name).is_relative_to(path)]
            )
            # A document that is still queued is not listed, but must be deleted too.
            targets = [{"source": name} for name in names or dict.fromkeys([source, str(path)])]
        replies = [(await client.delete("/v1/memory", params=scope_params | each)).json() for each in targets]
    removed = [reply["removed"] for reply in replies]
    if None in removed:
        click.echo("The graph cannot be reached. A running moebus will finish forgetting when it is back.")
        return
    passages, answers = (sum(each[name] for each in removed) for name in ("passages", "answers"))
    if source and not (passages or answers):
        raise click.ClickException(f"Nothing is known from '{source}'. Is it another --owner's, or --shared?")
    click.echo(f"Forgot {format_count(passages, 'passage')} and {format_count(answers, 'cached answer')}.")
    if source:
        return
    if pending := replies[0].get("pending"):
        click.echo(
            f"Their requests are hidden, but not yet removed from: {', '.join(pending)}. That takes up to 15 minutes,"
            " and needs the stages to be running. `moebus status` lists the erasure until it is complete."
        )
    else:
        click.echo("Their requests are erased from the log.")
