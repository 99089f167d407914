"""FastMCP's proxy in front of the seller, at its fastest: one session to the seller, JSON replies, and no state."""

import asyncio
import os
import socket

import uvicorn
import uvloop
from fastmcp import Client
from fastmcp.client.transports import StreamableHttpTransport
from fastmcp.server import create_proxy


async def main() -> None:
    transport = StreamableHttpTransport(os.environ["SELLER_URL"], auth=os.environ["SELLER_TOKEN"])
    async with Client(transport) as seller:
        app = create_proxy(seller).http_app(path="/mcp", json_response=True, stateless_http=True)
        # Several processes can share the port, and the kernel spreads the connections between them.
        listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])), reuse_port=True)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, http="httptools", ws="none", access_log=False, log_level="warning")
        print("ready", flush=True)
        await uvicorn.Server(config).serve([listener])


with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
    runner.run(main())
