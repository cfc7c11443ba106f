"""An MCP server on the official SDK. It uses stdio, or HTTP if a port argument is passed."""

import asyncio
import os
import sys

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import Response

shop = MCPServer("shop", log_level="ERROR")
STOCK = {"kettle": 17, "teapot": 4}


@shop.tool(annotations=ToolAnnotations(read_only_hint=True))
async def stock(item: str) -> str:
    """How many of an item the shop has."""
    if item not in STOCK:
        raise ToolError(f"We do not sell {item}.")
    return f"{STOCK[item]} in stock"


@shop.tool()
async def order(item: str, count: int = 1) -> str:
    """Order an item."""
    STOCK[item] -= count
    return f"Ordered. {STOCK[item]} left."


@shop.tool(name="catalogue.page", structured_output=False)
async def page(chars: int):
    """A page of the catalogue, with its picture."""
    return ["x" * chars, Image(data=b"picture", format="png")]


@shop.tool()
async def setting(name: str) -> str:
    """An environment variable of the server, or its process id for `pid`."""
    return str(os.getpid()) if name == "pid" else os.environ.get(name, "unset")


@shop.tool()
async def hang() -> str:
    """Never answer."""
    await asyncio.Event().wait()


@shop.tool()
async def crash() -> str:
    """End the server in the middle of the call."""
    os._exit(1)


def serve_http(port, key):
    app = shop.streamable_http_app()

    async def require_key(scope, receive, send):
        is_unauthorized = (
            scope["type"] == "http" and dict(scope["headers"]).get(b"authorization") != f"Bearer {key}".encode()
        )
        await (Response(status_code=401) if key and is_unauthorized else app)(scope, receive, send)

    uvicorn.run(require_key, host="127.0.0.1", port=port, log_level="error")


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_http(int(sys.argv[1]), os.environ.get("SHOP_KEY"))
    else:
        shop.run()
