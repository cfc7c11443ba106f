"""HTTP access for CLI commands: to the running server, or else to a private one that exits with the command."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import click
import httpx
from filelock import Timeout

from edge.cli.options import CommonOptions
from edge.cli.server_info import find_running_server, lock_data_dir
from moebus.core.errors import SetupError


@asynccontextmanager
async def find_server(
    options: CommonOptions, *, needs_models: bool = True
) -> AsyncIterator[tuple[str, dict[str, str]]]:
    """Yield a server's URL and an admin's authorization header."""
    async with AsyncExitStack() as stack:
        url, token = _find_running_address(options, needs_models) or await _start_private_server(
            options, stack, needs_models
        )
        yield url, {"authorization": f"Bearer {token}"}


@asynccontextmanager
async def connect_admin_client(
    options: CommonOptions, *, needs_models: bool = True
) -> AsyncIterator[httpx.AsyncClient]:
    """Yield an admin client that raises SetupError, with the server's message, on an error status."""
    async with find_server(options, needs_models=needs_models) as (url, headers):
        # This is plain HTTP on loopback, so loading certificates would only cost time.
        client = httpx.AsyncClient(base_url=url, headers=headers, timeout=None, trust_env=False, verify=False)
        client.event_hooks["response"].append(_raise_errors)
        try:
            async with client:
                yield client
        except httpx.TransportError as error:
            raise SetupError(f"Lost the connection to {url}: {error!r}") from None


def _find_running_address(options: CommonOptions, needs_models: bool) -> tuple[str, str] | None:
    if not (server := find_running_server(options.data_dir)):
        return None
    # The server would send the prompts to its own models, which may differ from those in `config_file`.
    if needs_models and options.config_file and str(options.config_file.resolve()) != server.config_file:
        raise SetupError(
            f"The moebus at {server.url} runs with {server.config_file or 'no configuration file'}, "
            f"not with {options.config_file}. Restart it, or use another --data-dir."
        )
    return server.url, server.token


async def _start_private_server(options: CommonOptions, stack: AsyncExitStack, needs_models: bool) -> tuple[str, str]:
    from edge.app.services import read_config
    from edge.http.app import create_app
    from edge.http.server import bind_socket, get_listener_url, serve_app
    from stages.registry import REGISTRY

    embedded = not read_config(options.config_file).kafka
    has_waited = False
    while embedded:
        try:
            stack.enter_context(lock_data_dir(options.data_dir))
            break
        except Timeout:
            if address := _find_running_address(options, needs_models):
                return address
            if not has_waited:
                click.echo(f"Waiting for another moebus command that is using {options.data_dir}", err=True)
            has_waited = True
            await asyncio.sleep(0.2)
    stages = list(REGISTRY.process_groups) if embedded and needs_models else []  # on Kafka they run elsewhere
    app = create_app(options.config_file, options.data_dir, stages, starter=bool(stages))
    await stack.enter_async_context(app.router.lifespan_context(app))
    listener = bind_socket("127.0.0.1", 0)
    await stack.enter_async_context(serve_app(app, listener))
    return get_listener_url(listener), app.state.edge.authenticator.local_token


async def _raise_errors(response: httpx.Response) -> None:
    if response.is_error:
        await response.aread()
        raise SetupError(response.json()["error"]["message"])
