"""Finds a product with the official SDK, buys it through the ledger, and consumes the event once.

python buy.py ORDER
"""

import asyncio
import os
import sqlite3
import sys
from typing import Any
from urllib.parse import quote

import httpx
from adcp import ADCPClient, AgentConfig, Protocol
from adcp.types import ListProductsRequest

ACCOUNT = {"account_id": "acct-1"}


async def plan(order: str) -> dict[str, Any]:
    """Discovery is a read, so it goes straight to the seller through the SDK."""
    seller = AgentConfig(
        id="seller",
        agent_uri=os.environ["SELLER_URL"],
        protocol=Protocol.MCP,
        auth_token=os.environ["SELLER_TOKEN"],
        auth_header="Authorization",
        auth_type="bearer",
    )
    async with ADCPClient(seller) as client:
        listed = await client.list_products(ListProductsRequest.model_validate({"account": ACCOUNT}))
    if listed.data is None:
        sys.exit(f"discovery failed: {listed.error}")
    feed = listed.data.model_dump(mode="json")
    product = feed["products"][0]
    pricing = product["pricing_options"][0]["pricing_option_id"]
    return {
        "account": ACCOUNT,
        "brand": {"domain": "shoes.example"},
        "feed_version": feed["feed_version"],
        "purchases": [{"product_id": product["product_id"], "pricing_option_id": pricing, "budget": 2500}],
        "purchase_order_ref": order,
        "start_time": "asap",
        "end_time": "2099-01-01T00:00:00Z",
    }


def consume(ledger: httpx.Client, books: sqlite3.Connection) -> None:
    """Events can come twice, so the event's id is committed together with its effect."""
    claim = ledger.post("/v1/events/claim", json={"limit": 100, "wait": 10}).raise_for_status().json()
    with books:
        for event in claim["items"]:
            if event["type"] == "adcp.operation.settled":
                operation = event["data"]
                row = (event["id"], operation["id"], operation["state"], operation["media_buy_id"])
                books.execute("insert into outcomes values (?, ?, ?, ?) on conflict do nothing", row)
    if claim["items"]:
        ledger.post("/v1/events/ack", json={"lease": claim["lease"]}).raise_for_status()


def main(order: str) -> None:
    books = sqlite3.connect("outcomes.db")
    books.execute("create table if not exists outcomes (event text primary key, operation, state, media_buy)")
    headers = {"Authorization": f"Bearer {os.environ['LEDGER_TOKEN']}"}
    with httpx.Client(base_url=os.environ["LEDGER_URL"], headers=headers, timeout=30) as ledger:
        # The id makes this call safe to repeat; the natural key refuses a second plan for the order.
        operation = f"buy-{order}"
        body = {"seller": os.environ["SELLER_ID"], "natural_key": order, "request": asyncio.run(plan(order))}
        reply = ledger.put(f"/v1/operations/{quote(operation, safe='')}", json=body)
        if reply.is_error:
            sys.exit(f"{reply.status_code}: {reply.json()['detail']}")

        query = "select state, media_buy from outcomes where operation = ?"
        while not (outcome := books.execute(query, (operation,)).fetchone()):
            consume(ledger, books)
    print(f"{operation} is {outcome[0]}: {outcome[1]}")


if __name__ == "__main__":
    main(sys.argv[1])
