// The official SDK for the gateway's tests, driven by one JSON command a line.

import { createInterface } from "node:readline";
import { AgentClient, closeMCPConnections, type TaskResult } from "@adcp/sdk";
import { type AdcpJsonWebKey, StaticJwksResolver } from "@adcp/sdk/signing";

interface Command {
  url: string;
  token: string;
  tool: string;
  request: object;
  callback?: string;
  secret?: string;
  jwks?: { keys: AdcpJsonWebKey[] };
  headers?: Record<string, string>;
  body?: string;
}

const clients = new Map<string, AgentClient>();

function connect({ url, token, callback, secret, jwks }: Command): AgentClient {
  const name = JSON.stringify([url, callback !== undefined, secret]);
  const client =
    clients.get(name) ??
    new AgentClient(
      { id: "seller", name: "Seller", protocol: "mcp", agent_uri: url, auth_token: token },
      {
        wireAdcpVersion: "3.2",
        validation: { requests: "strict", responses: "strict" },
        webhookUrlTemplate: callback && `${callback}/{task_type}/{agent_id}/{operation_id}`,
        webhookSecret: secret,
        webhookVerification: jwks && { jwks: new StaticJwksResolver(jwks.keys) },
      },
    );
  clients.set(name, client);
  return client;
}

async function call(command: Command): Promise<unknown> {
  const method = command.tool.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
  const seller = connect(command) as unknown as Record<string, (request: object) => Promise<TaskResult>>;
  // Left to a write, this lookup would register its callback under the write's own id.
  await connect(command).getCapabilities();
  let result = await seller[method](command.request);
  // On a busy machine the SDK can spend so long compiling a schema that its idle connection is closed.
  if (result.error?.includes("fetch failed")) result = await seller[method](command.request);
  if (result.submitted && command.callback) return { status: "submitted" };
  if (result.submitted) result = await result.submitted.waitForCompletion(200);
  return result.success ? result.data : { adcp_error: result.adcpError ?? result.error };
}

async function receive(command: Command): Promise<unknown> {
  const [taskType, , operationId] = command.callback?.split("/").slice(-3) ?? [];
  const { body: rawBody, headers, callback: requestUrl } = command;
  const request = { rawBody, headers, taskType, operationId, requestUrl, requestMethod: "POST" };
  const parsed = await connect(command).verifyAndParseWebhook(request);
  return parsed.ok ? parsed.result : { adcp_error: `${parsed.code}: ${parsed.message}` };
}

console.log(JSON.stringify("ready"));
for await (const line of createInterface({ input: process.stdin })) {
  const command = JSON.parse(line) as Command;
  const answer = await (command.body ? receive : call)(command).catch((error: unknown) => ({ adcp_error: String(error) }));
  console.log(JSON.stringify(answer));
}
await closeMCPConnections();
