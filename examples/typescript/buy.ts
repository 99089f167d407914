// A buying agent on the official SDK. It knows a URL and a token, and nothing of the ledger.
//
//   SELLER_URL=http://127.0.0.1:8420/mcp/sandbox SELLER_TOKEN=... npm start -- ORDER

import { AgentClient, closeMCPConnections } from "@adcp/sdk";

const { SELLER_URL: url, SELLER_TOKEN: token } = process.env;
const order = process.argv[2];
if (!url || !token || !order) throw new Error("set SELLER_URL and SELLER_TOKEN, and give an order number");

const seller = new AgentClient({ id: "seller", name: "Seller", protocol: "mcp", agent_uri: url, auth_token: token });
const account = { account_id: "acct-1" };

const feed = await seller.listProducts({ account });
if (feed.status !== "completed" || feed.data.outcome !== "listed") throw new Error(`no products: ${feed.error}`);
const product = feed.data.products?.[0];
const pricing = product?.pricing_options?.[0]?.pricing_option_id;
if (!product || !pricing || !feed.data.feed_version) throw new Error("the seller has nothing to sell");

const request: Parameters<AgentClient["buyProducts"]>[0] = {
  idempotency_key: crypto.randomUUID(),
  account,
  brand: { domain: "shoes.example" },
  feed_version: feed.data.feed_version,
  purchases: [{ product_id: product.product_id, pricing_option_id: pricing, budget: 2500 }],
  purchase_order_ref: order,
  start_time: "asap",
  end_time: "2099-01-01T00:00:00Z",
};
let bought = await seller.buyProducts(request);
// After a broken connection, the same key makes it safe to ask again.
if (!bought.success && !bought.adcpError) bought = await seller.buyProducts(request);
if (bought.submitted) bought = await bought.submitted.waitForCompletion(1000);

console.log(bought.data && "media_buy_id" in bought.data ? `Bought ${bought.data.media_buy_id}` : bought.error);
await closeMCPConnections();
