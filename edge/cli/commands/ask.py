"""`moebus ask`"""

import getpass
import os
import sys
from typing import Any
from urllib.parse import quote

import click

from edge.cli.options import CommonOptions, common_options


@click.command("ask")
@click.argument("question", nargs=-1, required=True)
@click.option("--model", default="auto", show_default=True, help="A template, an alias or model@endpoint.")
@click.option("--no-cache", is_flag=True, help="Ask the models even if the answer is in the cache.")
@common_options
async def ask_question(options: CommonOptions, question: tuple[str, ...], model: str, no_cache: bool) -> None:
    """Answer one question. A question of - is read from standard input.

    The answer goes to standard output, and the steps to standard error.
    """
    import orjson

    from edge.cli.admin_client import connect_admin_client
    from moebus.dialects.common.sse import SseDecoder

    raw_input = sys.stdin.buffer.read() if question == ("-",) else os.fsencode(" ".join(question))
    try:
        text = raw_input.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise click.UsageError("The question is not UTF-8 text.") from None
    if not text.strip():
        raise click.UsageError("The question is empty.")
    body = {"model": model, "stream": True, "messages": [{"role": "user", "content": text}]}
    # A header identifies the end user, since the `user` field would reach the provider. max-stale stops a repeated
    # question from being treated as a regeneration.
    headers = {"cache-control": "no-cache" if no_cache else "max-stale", "x-openwebui-user-id": _get_user_name()}
    events = SseDecoder()
    async with (
        connect_admin_client(options) as client,
        client.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply,
    ):
        if reply.headers.get("x-moebus-cache") == "hit":
            click.secho("From the cache", dim=True, err=True)
        async for data in reply.aiter_bytes():
            for event in events.feed(data):
                if event != b"[DONE]":
                    _print_chunk(orjson.loads(event))


def _get_user_name() -> str:
    try:
        return quote(os.fsencode(getpass.getuser()))
    except OSError:  # a container's user id may have no name
        return str(os.getuid())


def _print_chunk(chunk: dict[str, Any]) -> None:
    if "error" in chunk:
        click.echo()
        raise click.ClickException(chunk["error"]["message"])
    choice = chunk["choices"][0]
    if steps := choice["delta"].get("reasoning_content"):
        click.secho(steps, dim=True, err=True, nl=False)
    click.echo(choice["delta"].get("content") or "", nl=bool(choice["finish_reason"]))
    if choice["finish_reason"] == "length":
        click.secho("The answer was cut off at the model's length limit.", fg="yellow", err=True)
