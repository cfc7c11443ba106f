"""Serve the application with uvicorn, inside a program that handles its own signals."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette

from bus.protocols import DRAIN_TIMEOUT_S
from moebus.core.errors import SetupError

LISTEN_BACKLOG = 4096
KEEP_ALIVE_S = 75  # longer than the idle timeout of the usual load balancers


def bind_socket(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise SetupError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serve_app(
    app: Starlette, listener: socket.socket, drain_timeout_s: float = DRAIN_TIMEOUT_S
) -> AsyncIterator[None]:
    """Serve for the duration of the block, then drain the open requests.

    Enter `app.router.lifespan_context(app)` first. uvicorn would report a start-up error as a traceback and exit.
    """
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        backlog=LISTEN_BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=int(drain_timeout_s),
    )
    config.load()
    # These are the steps of `Server.serve`, which would also take SIGINT and SIGTERM from the enclosing command.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    main_loop = asyncio.create_task(server.main_loop())
    try:
        yield
    finally:
        app.state.edge.jobs.close()  # ends the job event streams, which would otherwise delay the drain
        main_loop.cancel()
        await server.shutdown([listener])
