//! The promises as a user meets them: through the API and the commands, judged by the seller's own books.

mod once;
mod order;
mod outcomes;
mod people;
mod restore;
mod stops;
mod totals;

use std::time::{Duration, Instant};

use adcp_ledger_core::protocol::Release;
use adcp_ledger_sandbox::{BuyAudit, Proxy, SellerOptions, samples};
use serde_json::{Value, json};

use crate::support::{
    PATIENCE, SELLER, Setup, World,
    api::{Answer, Api, order},
    until,
};

/// A world, and the API through which its buyer works.
struct Desk {
    world: World,
    api: Api,
}

impl Desk {
    async fn open(setup: Setup) -> Self {
        let world = setup.start().await;
        Self { api: Api::start(&world).await, world }
    }

    async fn put(&self, id: &str, body: &Value) -> Answer {
        self.api.put("buyer", id, body).await
    }

    /// Stages a new write, and returns the operation once it has had its first answer or says why it waits.
    async fn stage(&self, id: &str, body: &Value) -> Value {
        self.put(id, body).await.expect(201);
        self.until(id, |it| !is_starting(it)).await
    }

    async fn act(&self, who: &str, id: &str, action: &str, body: Value) -> Answer {
        self.api.post(who, &format!("/v1/operations/{id}/{action}"), body).await
    }

    async fn get(&self, id: &str) -> Value {
        self.api.get("buyer", &format!("/v1/operations/{id}")).await.expect(200)
    }

    async fn history(&self, id: &str) -> String {
        self.api.get("buyer", &format!("/v1/operations/{id}/history")).await.text
    }

    async fn until(&self, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let started = Instant::now();
        loop {
            let operation = self.get(id).await;
            if holds(&operation) {
                return operation;
            }
            assert!(
                started.elapsed() < PATIENCE,
                "timed out on {operation:#}\n{}",
                self.world.story(id).await
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits for an operation to be in a state. Settling in another fails at once.
    async fn reaches(&self, id: &str, state: &str) -> Value {
        let operation = self.until(id, |it| it["state"] == state || it["settled"] == true).await;
        assert_eq!(operation["state"], state, "{id}\n{}", self.world.story(id).await);
        operation
    }

    /// Waits for an operation to settle or to ask for a person.
    async fn rests(&self, id: &str) -> Value {
        self.until(id, |it| it["settled"] == true || it["state"] == "needs-review").await
    }

    /// Waits for an order to complete with the one buy that the seller made for it.
    async fn bought_once(&self, name: &str) -> Value {
        let operation = self.reaches(name, "completed").await;
        let booked = self.world.sandbox.order(name).unwrap().media_buy_ids;
        assert_eq!(
            json!(booked),
            json!([operation["media_buy_id"]]),
            "{name}\n{}",
            self.world.story(name).await
        );
        operation
    }

    /// Buys, and returns the id of the buy, which is then active.
    async fn live_buy(&self, name: &str) -> String {
        self.stage(name, &order(name)).await;
        let id = text(&self.bought_once(name).await["media_buy_id"]);
        self.world.sandbox.set_status(&id, "active").unwrap();
        id
    }

    fn at_seller(&self, buy: &str) -> BuyAudit {
        self.world.sandbox.buy(buy).unwrap()
    }

    async fn becomes(&self, buy: &str, status: &str) {
        until(&format!("{buy} to be {status}"), || self.at_seller(buy).status == status).await;
    }

    /// Lets the ledger list the seller's buys twice more, unless the operation settles first.
    async fn looks_again(&self, id: &str) -> Value {
        let pages = || self.world.sandbox.totals().readback_pages;
        let before = pages();
        self.until(id, |it| it["settled"] == true || pages() > before + 2).await
    }

    /// Puts a proxy between the ledger and the seller, before anything is staged.
    async fn through_proxy(&self) -> Proxy {
        let proxy = Proxy::start(self.world.sandbox.address()).await.unwrap();
        let url = format!("http://{}/mcp", proxy.address()).parse().unwrap();
        self.world.reconfigure(|seller| seller.endpoint.url = url);
        proxy
    }
}

/// Whether an operation is about to be sent for the first time, or is being sent.
fn is_starting(operation: &Value) -> bool {
    let is_new = operation["attempts"] == 0 && operation["reason_code"].is_null();
    operation["state"] == "dispatching" || operation["state"] == "staged" && is_new
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).into()
}

/// `body` with more members.
fn with(mut body: Value, members: Value) -> Value {
    body.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    body
}

fn write(tool: &str, natural_key: &str, request: Value) -> Value {
    json!({"seller": SELLER, "natural_key": natural_key, "tool": tool, "request": request})
}

/// The body that buys `name` with `create_media_buy`, whose listing does not show the purchase order.
fn legacy_order(name: &str) -> Value {
    write("create_media_buy", name, samples::create_media_buy(name))
}

/// The body of an `update_media_buy`, which needs no revision. `name` picks the seller's behaviour.
fn change(buy: &str, name: &str, members: Value) -> Value {
    let request = json!({"account": {"account_id": samples::ACCOUNT}, "media_buy_id": buy, "context": {"sandbox": name}});
    write("update_media_buy", name, with(request, members))
}

fn budget(buy: &str, name: &str, amount: u32) -> Value {
    change(buy, name, json!({"packages": [{"package_id": format!("{buy}.0"), "budget": amount}]}))
}

/// A seller that declares replay, replays no change, and ignores `revision`.
fn careless(seller: &mut SellerOptions) {
    (seller.replay_changes, seller.check_revisions) = (false, false);
}

fn unlisted(seller: &mut SellerOptions) {
    seller.disabled_tools = vec!["get_media_buys".into()];
}

/// A seller of AdCP 3.0, whose listing has no `context`.
fn adcp_3_0() -> Setup {
    Setup::default()
        .sandbox(|seller| (seller.releases, seller.readback_context) = (vec![Release::V3_0], false))
        .seller(|seller| seller.endpoint.release = Release::V3_0)
}
