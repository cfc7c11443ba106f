"""`moebus dead-letters`"""

from datetime import datetime
from typing import Any
from urllib.parse import quote

import click

from edge.cli.options import CommonOptions, common_options

MAX_LIMIT = 100_000


@click.command("dead-letters")
@click.argument("action", type=click.Choice(["list", "redrive", "dismiss"]), default="list")
@click.argument("ids", nargs=-1)
@click.option("--all", "every_one", is_flag=True, help="Re-drive or dismiss all of them.")
@click.option("--limit", type=click.IntRange(0, MAX_LIMIT), default=100, show_default=True, help="How many to list.")
@click.option("--json", "as_json", is_flag=True, help="List as JSON.")
@common_options
async def manage_dead_letters(
    options: CommonOptions, action: str, ids: tuple[str, ...], every_one: bool, limit: int, as_json: bool
) -> None:
    """List, re-drive or dismiss the records in the dead-letter queue.

    A re-driven request restarts as a job with a new id, since its first result is final.
    """
    from edge.cli.admin_client import connect_admin_client
    from moebus.core.errors import SetupError

    if bool(ids) + every_one != (action != "list"):
        raise click.UsageError("`redrive` and `dismiss` take either ids or --all, and `list` takes neither.")
    failed = False
    async with connect_admin_client(options, needs_models=False) as client:
        if not ids:
            response = await client.get("/v1/dead-letters", params={"limit": MAX_LIMIT if every_one else limit})
            if action == "list":
                click.echo(response.text if as_json else _format_listing(**response.json()))
                return
            ids = tuple(letter["id"] for letter in reversed(response.json()["dead_letters"]))
        for letter_id in ids:
            path = f"/v1/dead-letters/{quote(letter_id, safe='')}"
            try:
                if action == "dismiss":
                    await client.delete(path)
                    click.echo(f"{letter_id}  dismissed")
                else:
                    redriven = (await client.post(f"{path}/redrive")).json()
                    job = redriven["job_id"] and f" as the job {_strip_unprintable(redriven['job_id'])}"
                    click.echo(f"{letter_id}  sent to {redriven['topic']}{job or ''}")
            except SetupError as error:
                failed = True
                click.echo(f"{letter_id}  {error}", err=True)
    raise SystemExit(failed)


def _format_listing(total: int, dead_letters: list[dict[str, Any]]) -> str:
    lines = []
    for letter in dead_letters:
        timestamp = f"{datetime.fromtimestamp(letter['at']):%Y-%m-%d %H:%M:%S}"
        fields = (letter["id"], timestamp, letter["stage"], letter["owner"], letter["request_id"])
        lines += ["  ".join(filter(None, fields)), f"    {letter['code']}: {letter['message']}"]
    if total > len(dead_letters):
        lines.append(f"These are the newest {len(dead_letters):,} of {total:,}.")
    return "\n".join(map(_strip_unprintable, lines)) or "No dead letters."


def _strip_unprintable(text: str) -> str:
    """`text` comes from an untrusted producer, and must not inject terminal escape sequences."""
    return "".join(char if char.isprintable() else " " for char in text)
