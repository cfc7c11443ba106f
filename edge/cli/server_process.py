"""The server process of `moebus serve`, `moebus edge` and `moebus stage`."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack

from filelock import Timeout

from edge.app.gc_tuning import tune_garbage_collector
from edge.app.services import read_config
from edge.cli.data_destinations import describe_data_destinations
from edge.cli.options import CommonOptions
from edge.cli.server_info import lock_data_dir, publish_server_info
from edge.http.app import EDGE_ROUTES, STAGE_ROUTES, create_app
from edge.http.server import bind_socket, get_listener_url, serve_app
from moebus.core.errors import SetupError
from moebus.core.hosts import is_loopback
from moebus.local_stack.downloads import print_status


async def run_server(
    options: CommonOptions, stages: Sequence[str], host: str, port: int | None, *, is_edge: bool
) -> None:
    """Run until SIGTERM or SIGINT, then drain."""
    async with AsyncExitStack() as stack:
        if not read_config(options.config_file).kafka:
            if not (is_edge and stages):
                raise SetupError("Separate processes need Kafka: set `kafka` or MOEBUS_KAFKA. Or run `moebus serve`.")
            try:
                stack.enter_context(lock_data_dir(options.data_dir))
            except Timeout:
                message = f"Another moebus is using {options.data_dir}. Stop it, or use another --data-dir, or Kafka."
                raise SetupError(message) from None
        if port is not None:
            bind_socket(host, port).close()  # fail before any model download starts
        routes = EDGE_ROUTES if is_edge else () if port is None else STAGE_ROUTES
        app = create_app(options.config_file, options.data_dir, stages, routes)
        await stack.enter_async_context(app.router.lifespan_context(app))
        edge = app.state.edge
        if is_edge and not is_loopback(host) and not edge.authenticator.has_keys:
            raise SetupError(f"Listening on {host} needs a key. Set MOEBUS_API_KEY, or run `moebus keys create`.")
        stop = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        address = ""
        if port is not None:
            listener = bind_socket(host, port)
            await stack.enter_async_context(serve_app(app, listener))
            address = f" at {get_listener_url(listener)}"
            if is_edge:
                stack.enter_context(
                    publish_server_info(options, get_listener_url(listener), edge.authenticator.local_token)
                )
        stack.enter_context(tune_garbage_collector())
        print_status(
            "\n".join(
                [*describe_data_destinations(edge.services), *await edge.services.store.get_durability_warnings()]
            )
        )
        print_status(f"moebus is ready{address}" + (f", running {', '.join(stages)}" if stages else ""))
        await stop.wait()
