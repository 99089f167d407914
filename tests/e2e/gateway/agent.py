"""The official Python SDK and the official MCP client, driven by one JSON command a line."""

import asyncio
import json
import sys
from typing import Any

import httpx2
from adcp import ADCPClient, AgentConfig, Protocol, types
from adcp.server.idempotency import MemoryBackend, WebhookDedupStore
from adcp.signing import StaticJwksResolver
from adcp.validation import validate_response
from adcp.webhooks import WebhookReceiver, WebhookReceiverConfig, WebhookVerifyOptions
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

Json = dict[str, Any]


async def with_sdk(command: Json, tool: str, request: Json) -> Json:
    config = AgentConfig(id="seller", agent_uri=command["url"], protocol=Protocol.MCP, auth_token=command["token"])
    typed = getattr(types, tool.title().replace("_", "") + "Request").model_validate(request)
    async with ADCPClient(config) as seller:
        result = await getattr(seller, tool)(typed)
    if not result.success:
        return {"adcp_error": result.adcp_error or result.error}
    return result.data.model_dump(mode="json", exclude_unset=True)


async def with_mcp(command: Json, tool: str, request: Json) -> Json:
    async with httpx2.AsyncClient(headers={"authorization": f"Bearer {command['token']}"}, timeout=60) as http:
        transport = streamable_http_client(command["url"], http_client=http)
        async with Client(transport, mode=command["client"]) as seller:
            assert (seller.protocol_version == "2026-07-28") == (command["client"] == "auto")
            assert tool in [listed.name for listed in (await seller.list_tools()).tools]
            return (await seller.call_tool(tool, request)).structured_content


def checked(tool: str, response: Json) -> Json:
    outcome = validate_response(tool, response, version="3.2")
    assert outcome.valid, outcome.issues
    return response


async def call(command: Json) -> Json:
    ask, tool, request = with_sdk if command["client"] == "python" else with_mcp, command["tool"], command["request"]
    if callback := command.get("callback"):
        request["push_notification_config"] = {"url": callback, "operation_id": "order-of-the-agent"}
    response = await ask(command, tool, request)
    if response.get("status") == "submitted" and not callback:
        poll = {"task_id": response["task_id"], "include_result": True}
        while (task := await ask(command, "get_task_status", poll))["status"] == "submitted":
            await asyncio.sleep(0.2)
        response = checked("get_task_status", task)["result"]
    return response if "adcp_error" in response else checked(tool, response)


async def receive(command: Json) -> Json:
    config = WebhookReceiverConfig(
        verify_options=WebhookVerifyOptions(jwks_resolver=StaticJwksResolver(command["jwks"])),
        dedup=WebhookDedupStore(MemoryBackend(), ttl_seconds=86400),
        receiver_scope="agent",
        publisher_scope_for=lambda _: "seller",
    )
    outcome = await WebhookReceiver(config=config).receive(
        method="POST", url=command["callback"], headers=command["headers"], body=command["body"].encode()
    )
    assert outcome.payload is not None and not outcome.rejected, outcome.rejection_reason
    return outcome.payload.model_dump(mode="json")["result"]


print(json.dumps("ready"), flush=True)
for line in sys.stdin:
    command = json.loads(line)
    try:
        answer = asyncio.run(receive(command) if "body" in command else call(command))
    except (Exception, asyncio.CancelledError) as error:
        answer = {"adcp_error": repr(error)}
    print(json.dumps(answer), flush=True)
