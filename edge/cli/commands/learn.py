"""`moebus learn`"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge.cli.options import CommonOptions, common_options

if TYPE_CHECKING:
    import httpx

POLL_INTERVAL_S = 0.2


def scope_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --owner, --user and --shared, the arguments of `build_scope_params`."""
    command = click.option("--shared", is_flag=True, help="The knowledge that every owner reads.")(command)
    command = click.option("--user", help="One of the owner's end users.")(command)
    return click.option("--owner", help="The owner of a key.  [default: admin]")(command)


def build_scope_params(owner: str | None, user: str | None, shared: bool) -> dict[str, str]:
    if shared and (owner or user):
        raise click.UsageError("--shared goes with neither --owner nor --user.")
    if "" in (owner, user):  # an unset variable in a script must not widen the scope
        raise click.UsageError("--owner and --user cannot be empty.")
    return {"owner": "*" if shared else owner or "", "user": user or ""}


@dataclass
class _QueuedDocument:
    source: str
    passage_count: int
    learned_at: float
    completed_count: int = 0
    fact_count: int = 0


@click.command("learn")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@scope_options
@click.option("--facts/--no-facts", default=True, help="Have the learner find each passage's facts.  [default: facts]")
@click.option("--wait/--no-wait", default=True, help="Wait until ingestion is complete.  [default: wait]")
@common_options
async def ingest_files(
    options: CommonOptions, paths: tuple[Path, ...], facts: bool, wait: bool, **scope_arguments: Any
) -> None:
    """Put text, Markdown, HTML and PDF files into the knowledge graph.

    A file's source is its full path. Learning it again replaces it.
    """
    from edge.cli.admin_client import connect_admin_client
    from edge.cli.replay_options import create_progress_bar
    from moebus.core.errors import MoebusError, SetupError
    from moebus.memory.graph.documents import FORMATS
    from replay.report.tables import format_count

    scope_params = build_scope_params(**scope_arguments)
    if not (files := list(dict.fromkeys(_find_files(paths, tuple(FORMATS))))):
        raise click.ClickException(f"Found no file that ends in {', '.join(FORMATS)}.")
    queued: list[_QueuedDocument] = []
    extraction_error = None

    def get_progress() -> tuple[int, int, str]:
        total = sum(document.passage_count for document in queued)
        return (
            sum(document.completed_count for document in queued),
            total,
            f"{len(queued):,} of {len(files):,} files, {total:,} passages",
        )

    async with connect_admin_client(options) as client:
        with create_progress_bar(get_progress):
            for path in files:
                try:
                    queued.append(await _upload_document(client, path, scope_params, facts))
                except (MoebusError, OSError) as error:
                    click.echo(f"Skipped {path}: {error}", err=True)
            for document in queued if wait else ():
                extraction_error = (
                    await _wait_for_ingestion(client, document, scope_params, facts and not extraction_error)
                    or extraction_error
                )
    passages, fact_count = (
        sum(document.passage_count for document in queued),
        sum(document.fact_count for document in queued),
    )
    summary = f"{'Learned' if wait else 'Queued'} {len(queued):,} of {format_count(len(files), 'file')}: "
    summary += format_count(passages, "passage")
    click.echo(f"{summary}, {format_count(fact_count, 'fact')}." if wait and facts else f"{summary}.")
    if extraction_error:
        raise SetupError(f"The passages can be found, but some still lack their facts. {extraction_error}")
    if len(queued) < len(files):
        raise SystemExit(1)


def _find_files(paths: Sequence[Path], suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Expand directories recursively, skipping hidden files and those without one of `suffixes`."""
    for path in map(Path.resolve, paths):
        if not path.is_dir():
            yield path
        for file in sorted(path.rglob("*")):
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.suffix.lower() in suffixes and file.is_file() and not hidden:
                yield file


async def _upload_document(
    client: httpx.AsyncClient, path: Path, scope_params: dict[str, str], facts: bool
) -> _QueuedDocument:
    """Parse the file in this process, so that a large PDF costs the server no CPU."""
    import asyncio

    from moebus.memory.graph import documents

    with path.open("rb") as file:
        content = file.read(documents.MAX_FILE_BYTES + 1)
    text = await asyncio.to_thread(documents.extract_text, content, documents.detect_format(path.name))
    body = {"source": click.format_filename(path), "text": text, "format": "markdown", "extract": facts}
    reply = (await client.post("/v1/memory", params=scope_params, json=body)).json()
    return _QueuedDocument(reply["source"], reply["passages"], reply["learned_at"])


async def _wait_for_ingestion(
    client: httpx.AsyncClient, document: _QueuedDocument, scope_params: dict[str, str], facts: bool
) -> str | None:
    """Poll until `document` is ingested. Return the extraction error, if any."""
    import asyncio

    while True:
        for row in (await client.get("/v1/memory", params=scope_params | {"source": document.source})).json()[
            "sources"
        ]:
            if row["learned_at"] >= document.learned_at:  # no passage of an earlier version is left
                document.completed_count, document.fact_count = row["passages"] - facts * row["unread"], row["facts"]
                stored = row["passages"] >= document.passage_count or row["learned_at"] > document.learned_at
                if stored and (not (facts and row["unread"]) or row["problem"]):
                    return str(row["problem"]) if facts and row["problem"] else None
        await asyncio.sleep(POLL_INTERVAL_S * (1 + document.passage_count / 300))
