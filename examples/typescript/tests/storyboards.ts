// Starts the official SDK's example seller, runs the SDK's compliance storyboards, and prints each step's verdict.
//
//   PORT=... ADCP_AUTH_TOKEN=... tsx storyboards.ts URL TOKEN STORYBOARDS_VERSION
//
// URL is that seller's own, or a gateway's in front of it.

import { createRequire } from "node:module";
import { Server, Socket } from "node:net";

// The seller would listen on every interface, and some storyboards name public hosts. Both are kept to loopback.
const [listen, connect] = [Server.prototype.listen, Socket.prototype.connect];
Server.prototype.listen = function (this: Server, port: number, ...rest: unknown[]) {
  const ready = rest.find((argument) => typeof argument === "function") as () => void;
  return listen.call(this, { port, host: "127.0.0.1" }, ready);
} as typeof listen;
Socket.prototype.connect = function (this: Socket, ...args: unknown[]) {
  const { host = "localhost" } = args.flat()[0] as { host?: string };
  if (["127.0.0.1", "localhost"].includes(host)) return Reflect.apply(connect, this, args) as Socket;
  process.nextTick(() => this.destroy(new Error(`${host} is not on loopback`)));
  return this;
} as typeof connect;

const require = createRequire(import.meta.url);
const { bootMockServer } = require("@adcp/sdk/mock-server") as typeof import("@adcp/sdk/mock-server");
const { comply } = require("@adcp/sdk/testing") as typeof import("@adcp/sdk/testing");

process.env.UPSTREAM_URL = (await bootMockServer({ specialism: "sales-non-guaranteed", port: 0 })).url;
require("../node_modules/@adcp/sdk/examples/hello_seller_adapter_non_guaranteed.ts");

const [url, token, version] = process.argv.slice(2);
const auth = { type: "bearer", token } as const;
const { tracks } = await comply(url, { auth, version, allow_http: true, timeout_ms: 900_000 });
for (const { scenario, steps = [] } of tracks.flatMap((track) => track.scenarios)) {
  for (const { step, passed, skipped, error, details } of steps) {
    const verdict = skipped ? "skipped" : passed ? "passed" : "failed";
    console.log(`step\t${scenario}: ${step}\t${verdict}\t${JSON.stringify(passed ? "" : (error ?? details))}`);
  }
}
process.stdout.write("", () => process.exit(0));
