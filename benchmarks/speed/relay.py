"""The lower bound for a gateway on these libraries: a relay that copies a stream's bytes without parsing them."""

import sys

import aiohttp
import uvicorn
import uvloop


async def serve_relay(upstream_url, port):
    async def relay_request(scope, receive, send):
        body, headers = (await receive())["body"], {"content-type": "application/json"}
        async with session.post(scope["path"], data=body, headers=headers) as reply:
            await send({"type": "http.response.start", "status": reply.status})
            async for data in reply.content.iter_any():
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})

    async with aiohttp.ClientSession(upstream_url) as session:
        await uvicorn.Server(uvicorn.Config(relay_request, port=port, lifespan="off", log_level="error")).serve()


uvloop.run(serve_relay(sys.argv[1], int(sys.argv[2])))
