"""A buying agent on the official SDK. It knows a URL and a token, and nothing of the ledger.

SELLER_URL=http://127.0.0.1:8420/mcp/sandbox SELLER_TOKEN=... python buy.py ORDER
"""

import asyncio
import os
import sys
from typing import Any
from uuid import uuid4

from adcp import ADCPClient, AgentConfig, Protocol
from adcp.types import BuyProductsRequest, GetTaskStatusRequest, ListProductsRequest
from adcp.types.core import TaskResult

ACCOUNT = {"account_id": "acct-1"}


def connect(url: str, token: str) -> ADCPClient:
    return ADCPClient(AgentConfig(id="seller", agent_uri=url, protocol=Protocol.MCP, auth_token=token))


def data(result: TaskResult[Any]) -> dict[str, Any]:
    if not result.success or result.data is None:
        raise RuntimeError(result.error)
    return dict(result.data.model_dump(mode="json", exclude_none=True))


async def outcome(seller: ADCPClient, result: TaskResult[Any]) -> dict[str, Any]:
    """The response to a write. One that answers `submitted` is polled until it is over."""
    task = data(result)
    if task.get("status") != "submitted":
        return task
    poll = GetTaskStatusRequest.model_validate({"task_id": task["task_id"], "include_result": True})
    while (task := data(await seller.get_task_status(poll)))["status"] in ("submitted", "working"):
        await asyncio.sleep(1)
    if task["status"] != "completed":
        raise RuntimeError(task.get("error", task["status"]))
    return dict(task["result"])


async def plan(seller: ADCPClient, order: str) -> dict[str, Any]:
    feed = data(await seller.list_products(ListProductsRequest.model_validate({"account": ACCOUNT})))
    product = feed["products"][0]
    pricing = product["pricing_options"][0]["pricing_option_id"]
    return {
        "idempotency_key": str(uuid4()),
        "account": ACCOUNT,
        "brand": {"domain": "shoes.example"},
        "feed_version": feed["feed_version"],
        "purchases": [{"product_id": product["product_id"], "pricing_option_id": pricing, "budget": 2500}],
        "purchase_order_ref": order,
        "start_time": "asap",
        "end_time": "2099-01-01T00:00:00Z",
    }


async def main(order: str) -> None:
    async with connect(os.environ["SELLER_URL"], os.environ["SELLER_TOKEN"]) as seller:
        result = await seller.buy_products(BuyProductsRequest.model_validate(await plan(seller, order)))
        print(f"Bought {(await outcome(seller, result))['media_buy_id']}" if result.success else result.error)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
