"""The official SDK's webhook receiver, with its PostgreSQL stores and an empty handler.

It is a bare ASGI application, so no web framework's cost is charged to the SDK.
The environment gives DATABASE_URL, SCHEMA and the seller's JWKS.
"""

import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from adcp.server.idempotency import PgBackend, WebhookDedupStore
from adcp.signing import StaticJwksResolver
from adcp.signing.pg import PgReplayStore
from adcp.webhooks import WebhookReceiver, WebhookReceiverConfig, WebhookVerifyOptions
from psycopg_pool import AsyncConnectionPool, ConnectionPool

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


async def open_receiver() -> WebhookReceiver:
    """Opens the pools and creates the stores' tables."""
    url = os.environ["DATABASE_URL"]
    # Autocommit spares each lone statement a BEGIN and a COMMIT. The stores open the
    # transactions that they need.
    settings = {"autocommit": True, "options": f"-c search_path={os.environ['SCHEMA']}"}
    nonces = ConnectionPool(url, kwargs=settings, min_size=4, open=True)
    reads = AsyncConnectionPool(url, kwargs=settings, min_size=4, open=False)
    locks = AsyncConnectionPool(url, kwargs=settings, min_size=16, open=False)
    await reads.open(wait=True)
    await locks.open(wait=True)

    replay_store = PgReplayStore(pool=nonces)
    backend = PgBackend(pool=reads, lock_pool=locks)
    with nonces.connection() as turn, turn.transaction():
        # Workers start together, and CREATE TABLE IF NOT EXISTS is not safe in a race.
        turn.execute("select pg_advisory_xact_lock(1)")
        replay_store.create_schema()
        await backend.create_schema()

    keys = StaticJwksResolver(json.loads(os.environ["JWKS"]))
    return WebhookReceiver(
        WebhookReceiverConfig(
            verify_options=WebhookVerifyOptions(jwks_resolver=keys, replay_store=replay_store),
            dedup=WebhookDedupStore(backend),
            receiver_scope="acme",
            publisher_scope_for=lambda _signer: "news",
        )
    )


class App:
    """Answers 200 only to a callback that was verified, claimed and acknowledged just now."""

    receiver: WebhookReceiver

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            self.receiver = await open_receiver()
            await send({"type": "lifespan.startup.complete"})
            print("ready", flush=True)
            await receive()
            await send({"type": "lifespan.shutdown.complete"})
            return

        body, more = b"", True
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        outcome = await self.receiver.receive_and_process(
            method=scope["method"],
            url=f"http://{headers['host']}{scope['path']}",
            headers=headers,
            body=body,
            handler=lambda _payload: None,
        )
        status = 200 if outcome.handled else 400
        reason = b"" if outcome.handled else repr(outcome).encode()
        length = [(b"content-length", str(len(reason)).encode())]
        await send({"type": "http.response.start", "status": status, "headers": length})
        await send({"type": "http.response.body", "body": reason})


app = App()
