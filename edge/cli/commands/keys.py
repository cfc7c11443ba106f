"""`moebus keys`"""

import json
from typing import Any

import click

from edge.cli.options import CommonOptions, common_options

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _connect_client(options: CommonOptions) -> Any:
    from edge.cli.admin_client import connect_admin_client

    return connect_admin_client(options, needs_models=False)


@click.group("keys")
def keys_group() -> None:
    """Make, list and revoke API keys."""


@keys_group.command("create")
@click.argument("owner")
@click.option("--name", default="", help="What the key is for.")
@click.option("--admin", is_flag=True, help="Let it see and change everything.")
@click.option("--model", "models", multiple=True, help="A template, profile or model that it may use. [default: all]")
@click.option("--profile", help="Its default profile for coding agents.")
@click.option("--rpm", type=int, help="Requests a minute.")
@click.option("--tokens-per-day", type=int, help="Input and output together, in a UTC day.")
@click.option("--tokens-per-month", type=int, help="The same, in a calendar month.")
@click.option("--usd-per-day", type=float, help="Cost in a UTC day. It rules out models of unknown price.")
@click.option("--usd-per-month", type=float, help="The same, in a calendar month.")
@click.option("--local-only", is_flag=True, help="No hosted model, web search or remote MCP server.")
@click.option("--store-bodies/--no-store-bodies", default=True, help="Whether its requests' text may be stored.")
@json_option
@common_options
async def create_key(options: CommonOptions, models: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Make a key for OWNER, and print its secret. Once a key exists, every request needs one."""
    async with _connect_client(options) as client:
        key = (await client.post("/v1/keys", json=settings | {"models": models or None})).json()
        model_ids = [model["id"] for model in (await client.get("/v1/models")).json()["data"]]
    click.echo(f"Made key {key['id']} for {key['owner']}. Its secret is shown only this once.", err=True)
    click.echo("Every request needs a key from now on.", err=True)
    # Only a warning: `name` may be an embedder, or a template that does not exist yet.
    for name in models:
        if name not in model_ids and "@" not in name and not name.startswith("role:"):
            click.echo(f"Check the spelling of '{name}', which is none of {', '.join(model_ids)}.", err=True)
    click.echo(json.dumps(key) if as_json else key["secret"])


@keys_group.command("list")
@json_option
@common_options
async def list_keys(options: CommonOptions, as_json: bool) -> None:
    """List the keys, with what they have used."""
    from rich.console import Console
    from rich.table import Column, Table

    async with _connect_client(options) as client:
        listing = (await client.get("/v1/keys")).json()
    key_rows = listing["data"]
    for row in listing["unreadable"]:
        click.echo(f"Key {row['name']} is unreadable, so it is refused: {row['error']}", err=True)
    if as_json or not key_rows:
        click.echo(json.dumps(key_rows) if as_json else "There are no keys. Make one with `moebus keys create OWNER`.")
        return
    table = Table(Column("id", min_width=12), "owner", "name", "limits", "today", "this month", box=None)
    for key in key_rows:
        usage = [f"{amount['tokens']:,} tokens, ${amount['usd']:.2f}" for amount in key["usage"].values()]
        table.add_row(key["id"], key["owner"], key["name"], _format_limits(key), *usage)
    Console(markup=False, emoji=False, highlight=False).print(table)


@keys_group.command("revoke")
@click.argument("key_id", metavar="ID")
@common_options
async def revoke_key(options: CommonOptions, key_id: str) -> None:
    """Revoke a key."""
    from urllib.parse import quote

    async with _connect_client(options) as client:
        await client.delete(f"/v1/keys/{quote(key_id, safe='')}")
    click.echo(f"Revoked key {key_id}.")


def _format_limits(key: dict[str, Any]) -> str:
    names = ("profile", "rpm", "tokens_per_day", "tokens_per_month", "usd_per_day", "usd_per_month")
    limits = [flag for flag in ("admin", "local_only") if key[flag]]
    limits += [] if key["store_bodies"] else ["no_store_bodies"]
    limits += [f"{name}={key[name]}" for name in names if key[name] is not None]
    return " ".join(limits if key["models"] is None else [*limits, f"models={','.join(key['models'])}"])
