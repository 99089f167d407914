//! A person's word is checked, and a buy has one owner.

use futures_util::future::join_all;

use super::*;
use crate::support::{TENANT, eventually};

impl Desk {
    /// A seller that cannot be listed and whose callbacks are held, so that doubt goes to a person.
    async fn in_the_dark() -> Self {
        let desk = Self::open(Setup::default().sandbox(unlisted).quick_review()).await;
        desk.world.sandbox.hold_callbacks();
        desk
    }

    async fn in_review(&self, name: &str) {
        self.stage(name, &order(name)).await;
        self.reaches(name, "needs-review").await;
    }

    async fn resolve(&self, id: &str, outcome: &str, more: Value) -> Answer {
        self.act(
            "operator",
            id,
            "resolve",
            with(json!({"outcome": outcome, "note": "The seller says so"}), more),
        )
        .await
    }

    async fn plan_again(&self, key: &str, more: Value) -> Answer {
        let name = format!("sync-{key}");
        self.put(&name, &with(with(order(&name), json!({"natural_key": key})), more)).await
    }

    async fn media_buy(&self, id: &str) -> Answer {
        self.api.get("buyer", &format!("/v1/media-buys/{SELLER}/{id}")).await
    }
}

#[track_caller]
fn assert_refused(answer: Answer) {
    assert!([409, 422].contains(&answer.status), "{}", answer.text);
}

#[tokio::test]
async fn a_dispute_stops_a_successor_that_is_already_staged() {
    let desk = Desk::in_the_dark().await;
    let (first, second) = ("no_task_id-1", "sync-no_task_id-1");
    desk.in_review(first).await;
    desk.resolve(first, "failed", json!({})).await.expect(200);
    desk.plan_again(first, json!({"hold": true})).await.expect(201);
    desk.world.sandbox.release_callbacks();
    desk.until(first, |it| it["disputed"] == true).await;

    desk.act("buyer", second, "dispatch", Value::Null).await;
    let successor = desk.until(second, |it| it["settled"] == true || it["reason_code"] != "held").await;
    // A worker has had its turn at the successor once it has finished an order staged later.
    desk.stage("silent-1", &order("silent-1")).await;
    desk.bought_once("silent-1").await;
    assert!(desk.world.sandbox.order(second).is_none(), "{successor:#}");
    assert!(successor["reason"].is_string() || successor["error"].is_object(), "{successor:#}");
}

#[tokio::test]
async fn closing_a_dispute_frees_the_key_only_when_told_to() {
    let desk = Desk::in_the_dark().await;
    let names = ["no_task_id-stands", "no_task_id-unsaid", "no_task_id-freed"];
    join_all(names.map(|name| desk.in_review(name))).await;
    for name in names {
        desk.resolve(name, "failed", json!({})).await.expect(200);
    }
    desk.world.sandbox.release_callbacks();
    for name in names {
        desk.until(name, |it| it["disputed"] == true).await;
    }
    let buy = desk.world.sandbox.order(names[0]).unwrap().media_buy_ids.remove(0);
    let closings =
        [(json!({"media_buy_id": buy}), 409), (json!({}), 409), (json!({"free_natural_key": true}), 201)];
    for (name, (said, status)) in names.into_iter().zip(closings) {
        assert_eq!(desk.resolve(name, "reviewed", said).await.expect(200)["disputed"], false);
        desk.plan_again(name, json!({})).await.expect(status);
    }
    assert!(desk.get(names[0]).await.to_string().contains(&buy));

    desk.world.sandbox.set_delivery(&buy, 40.0, 3200).unwrap();
    eventually("the watch", async || (desk.media_buy(&buy).await.expect(200)["spend"] == 40.0).then_some(()))
        .await;
}

#[tokio::test]
async fn a_dispute_that_has_grown_cannot_be_closed_from_a_stale_page() {
    let desk = Desk::open(Setup::default()).await;
    desk.live_buy("sync-1").await;
    let request = serde_json::from_str(&desk.world.sandbox.order("sync-1").unwrap().bodies[0]).unwrap();
    let mut seen = Vec::new();
    for other in ["second-buy", "third-buy"] {
        let mut callback = desk.world.sandbox.callback("sync-1").unwrap();
        callback.body["result"] = samples::commitment(&request, other);
        assert_eq!(desk.world.sandbox.send(&callback).await.unwrap(), 409);
        seen.push(text(&desk.get("sync-1").await["dispute_evidence"]));
        desk.media_buy(other).await.expect(200);
    }
    assert_refused(desk.resolve("sync-1", "reviewed", json!({"evidence": seen[0]})).await);
    assert_eq!(desk.get("sync-1").await["disputed"], true);
    assert_eq!(
        desk.resolve("sync-1", "reviewed", json!({"evidence": seen[1]})).await.expect(200)["disputed"],
        false
    );
}

#[tokio::test]
async fn resolve_refuses_what_the_ledger_knows_to_be_wrong_and_a_mistyped_id_can_be_put_right() {
    let desk = Desk::in_the_dark().await;
    let taken = desk.live_buy("sync-1").await;
    desk.stage("sync-held", &with(order("sync-held"), json!({"hold": true}))).await;
    assert_refused(desk.resolve("sync-held", "completed", json!({"media_buy_id": "never-sent"})).await);
    assert_refused(
        desk.resolve("sync-1", "completed", json!({"media_buy_id": "not-what-the-seller-said"})).await,
    );

    desk.in_review("garble-1").await;
    assert_refused(desk.resolve("garble-1", "completed", json!({"media_buy_id": taken})).await);
    let right = desk.world.sandbox.order("garble-1").unwrap().media_buy_ids.remove(0);
    desk.resolve("garble-1", "completed", json!({"media_buy_id": "mistyped"})).await.expect(200);
    assert_refused(desk.resolve("garble-1", "completed", json!({"media_buy_id": taken})).await);
    let mended = desk.resolve("garble-1", "completed", json!({"media_buy_id": right})).await.expect(200);
    assert_eq!(mended["media_buy_id"], right);
    assert_eq!(desk.media_buy(&right).await.expect(200)["operation_id"], "garble-1");
    assert!(desk.history("garble-1").await.contains("mistyped"));
    assert_eq!(desk.world.events("garble-1", "settled").await.len(), 1);
}

#[tokio::test]
async fn of_people_who_name_one_buy_at_once_one_is_believed() {
    let desk = Desk::in_the_dark().await;
    let names: Vec<_> = (0..6).map(|number| format!("garble-{number}")).collect();
    join_all(names.iter().map(|name| desk.in_review(name))).await;
    let replicas = join_all(names.iter().map(|_| Api::start(&desk.world))).await;
    let body = json!({"outcome": "completed", "media_buy_id": "one-buy", "note": "The seller says so"});
    let answers = names.iter().zip(&replicas).map(async |(name, api)| {
        api.post("operator", &format!("/v1/operations/{name}/resolve"), body.clone()).await
    });
    let (believed, refused): (Vec<_>, Vec<_>) =
        join_all(answers).await.into_iter().partition(|it| it.status == 200);
    assert_eq!(believed.len(), 1);
    refused.into_iter().for_each(assert_refused);
}

#[tokio::test]
async fn of_operations_that_adopt_one_buy_at_once_one_owns_it() {
    let desk = Desk::open(Setup::default().quick_review()).await;
    let request = with(samples::buy("sync-1"), json!({"idempotency_key": "k".repeat(32)}));
    let arguments = request.to_string().into_bytes();
    crate::support::write_directly(&desk.world, &arguments, Instant::now() + PATIENCE).await.unwrap();
    let buy = desk.world.sandbox.buys().remove(0).media_buy_id;

    desk.world.start_worker();
    let replicas = join_all((0..6).map(|_| Api::start(&desk.world))).await;
    let adoptions = replicas.iter().enumerate().map(async |(number, api)| {
        let id = format!("adopter-{number}");
        let body = with(order("sync-1"), json!({"natural_key": id, "adopt": {"media_buy_id": buy}}));
        let stored = api.put("buyer", &id, &body).await.status == 201;
        stored.then_some(id)
    });
    let stored = join_all(adoptions).await;
    // On a busy machine the owner too can be in review for a moment, so it is waited for first.
    let owned = async || Some(desk.media_buy(&buy).await).filter(|answer| answer.status == 200);
    let (shown, mut owners) = (eventually("an owner", owned).await.expect(200), Vec::new());
    for id in stored.into_iter().flatten() {
        if desk.rests(&id).await["state"] == "completed" {
            owners.push(id);
        }
    }
    assert_eq!((json!(owners), &shown["tenant"]), (json!([shown["operation_id"]]), &json!(TENANT)));
    assert_eq!(desk.world.sandbox.totals().writes, 1);
}
