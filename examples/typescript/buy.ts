// Places a buy through the ledger, and consumes its event once.
//
//   npm start -- ORDER

import { existsSync, linkSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

interface Operation {
  id: string;
  state: string;
  media_buy_id: string | null;
}

interface Claim {
  items: { id: string; type: string; data: Operation }[];
  lease: string;
}

function env(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`set ${name}`);
  return value;
}

/** Every call to the ledger is safe to repeat, so a 503 is simply tried again. */
async function ledger<T>(method: string, path: string, body: unknown): Promise<T> {
  for (;;) {
    const reply = await fetch(env("LEDGER_URL") + path, {
      method,
      headers: { authorization: `Bearer ${env("LEDGER_TOKEN")}`, "content-type": "application/json" },
      body: JSON.stringify(body),
    });
    if (reply.ok) return (await reply.json()) as T;
    if (reply.status !== 503) throw new Error(`${reply.status}: ${await reply.text()}`);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

const outcomeFile = (operation: string): string => `outcomes/${encodeURIComponent(operation)}.json`;

/** Stands in for an insert under a unique key: an event can come twice, and takes effect once. */
function recordOnce(operation: Operation): void {
  const [file, draft] = [outcomeFile(operation.id), `outcomes/.${process.pid}`];
  writeFileSync(draft, JSON.stringify(operation), { flush: true });
  if (!existsSync(file)) linkSync(draft, file);
  rmSync(draft);
}

const order = process.argv[2];
if (!order) throw new Error("give an order number");
const id = `buy-${order}`;

// The id makes this call safe to repeat; the natural key refuses a second plan for the order.
await ledger<Operation>("PUT", `/v1/operations/${encodeURIComponent(id)}`, {
  seller: env("SELLER_ID"),
  natural_key: order,
  request: {
    account: { account_id: "acct-1" },
    brand: { domain: "shoes.example" },
    feed_version: "feed-1",
    purchases: [{ product_id: "display-1", pricing_option_id: "cpm-usd", budget: 2500 }],
    purchase_order_ref: order,
    start_time: "asap",
    end_time: "2099-01-01T00:00:00Z",
  },
});

mkdirSync("outcomes", { recursive: true });
while (!existsSync(outcomeFile(id))) {
  const claim = await ledger<Claim>("POST", "/v1/events/claim", { limit: 100, wait: 10 });
  for (const event of claim.items) {
    if (event.type === "adcp.operation.settled") recordOnce(event.data);
  }
  if (claim.items.length > 0) await ledger("POST", "/v1/events/ack", { lease: claim.lease });
}
const outcome = JSON.parse(readFileSync(outcomeFile(id), "utf8")) as Operation;
console.log(`${id} is ${outcome.state}: ${outcome.media_buy_id}`);
