//! `reconcile`: the seller's whole books against the ledger's.

use adcp_ledger_core::{Adoption, Caller, Reconciled, Role, State, Tenants};
use adcp_ledger_sandbox::{Seller, SellerOptions, samples};
use serde_json::{Value, json};

use crate::{
    cli::start,
    media_buys::quiet,
    support::{SELLER, TENANT, World, eventually, new_schema, process::Deployment, world::principals},
};

async fn bought(deployment: &Deployment, order: &str) -> String {
    deployment.submit(order, &["--json"]).await.succeeds().json()["media_buy_id"].as_str().unwrap().into()
}

async fn reconcile(deployment: &Deployment, more: &[&str], exit: i32) -> Value {
    deployment.run(&[&["reconcile", "--json"], more].concat()).await.exits(exit).json()
}

/// How many are unknown, missing, differing, unread and adopted.
fn counts(report: &Value) -> [usize; 5] {
    ["unknown", "missing", "differing", "unread", "adopted"]
        .map(|kind| report[kind].as_array().unwrap().len())
}

#[tokio::test]
async fn buys_that_only_one_side_knows_and_budgets_that_differ_are_found() {
    let (seller, deployment) = start("poll_interval = \"100ms\"\n").await;
    let [raised, lost] = [bought(&deployment, "sync-1").await, bought(&deployment, "sync-2").await];
    deployment.run(&["reconcile"]).await.succeeds().says("Compared 2 media buys. The books agree.");

    // Somebody else, with the same credential, raises a budget.
    let other = Deployment::with_sandbox(&seller, "").await;
    let raise = json!({
        "account": {"account_id": samples::ACCOUNT}, "media_buy_id": raised, "revision": 1,
        "total_budget": {"amount": 4000, "currency": "USD"},
    });
    let submit = ["submit", "-", "--seller", SELLER, "--natural-key", "raise", "--tool", "control_media_buy"];
    other.feed(&submit, raise.to_string().as_bytes()).await.succeeds();
    seller.add_buys("an-account-that-was-never-used", 250);
    deployment
        .sql(&format!("update @.media_buys set media_buy_id = 'ghost' where media_buy_id = '{lost}'"))
        .await;

    // That the watch has seen the new budget does not make it the one that was ordered.
    let _worker = deployment.serve("worker").await;
    let show = ["media-buys", &raised, "--seller", SELLER, "--json"];
    eventually("the watch", async || (deployment.run(&show).await.json()["budget"] == 4000).then_some(()))
        .await;

    let report = reconcile(&deployment, &[], 8).await;
    assert_eq!((counts(&report), &report["compared"]), ([250, 1, 1, 0, 0], &json!(252)));
    assert_eq!(
        json!([report["missing"][0]["seller"], report["missing"][0]["media_buy_id"]]),
        json!([SELLER, "ghost"])
    );
    let differing = &report["differing"][0];
    assert_eq!(json!([differing["ledger_budget"], differing["seller_budget"]]), json!([1000, 4000]));
    deployment
        .run(&["reconcile"])
        .await
        .exits(8)
        .says("1,000.00 USD in the ledger, 4,000.00 USD at the seller");
    deployment.run(&["reconcile", "--seller", "nobody"]).await.exits(2);

    // The buy whose record was damaged has the marker of an operation that has it, so it is not unknown.
    assert_eq!(counts(&reconcile(&deployment, &["--adopt"], 8).await), [0, 1, 0, 0, 251]);
    assert_eq!(counts(&reconcile(&deployment, &["--adopt"], 8).await), [0, 1, 0, 0, 0]);
    let changes = deployment.run(&["list", "--tool", "update_media_buy", "--json"]).await.json();
    let [rise] = &changes["items"].as_array().unwrap()[..] else { panic!("{changes}") };
    assert_eq!(json!([rise["state"], rise["counted"]["amount"]]), json!(["completed", 3000]));
}

#[tokio::test]
async fn an_account_that_cannot_be_read_never_counts_as_agreeing() {
    let (seller, deployment) = start("").await;
    bought(&deployment, "sync-1").await;
    seller.go_down().await;
    let report = reconcile(&deployment, &[], 8).await;
    assert_eq!(counts(&report), [0, 0, 0, 2, 0]);
    assert_eq!(report["unread"][0]["account"]["account_id"], samples::ACCOUNT);

    let options = SellerOptions { disabled_tools: vec!["get_media_buys".into()], ..Default::default() };
    let seller = Seller::start(options).await.unwrap();
    let deployment = Deployment::with_sandbox(&seller, "").await;
    deployment.run(&["reconcile"]).await.exits(8).says("the seller has no get_media_buys");
}

#[tokio::test]
async fn only_the_configured_accounts_are_read_where_there_are_any() {
    let (seller, deployment) = start("accounts = [\"acct-2\"]\n").await;
    seller.add_buys("acct-2", 3);
    seller.add_buys("somebody-elses", 5);
    assert_eq!(counts(&reconcile(&deployment, &[], 8).await), [3, 0, 0, 0, 0]);
}

/// Adopts all that can be, and gives each finding as its kind and its note.
async fn adopt(world: &World, caller: &Caller) -> Vec<(&'static str, Option<String>)> {
    let (admin, mut findings) = (world.ledger.admin(), Vec::new());
    let mut request = admin.reconciliations(&world.directory, &caller.tenant).await.unwrap().remove(0);
    request.adopt = Adoption::All;
    let tell = |finding| match finding {
        Reconciled::Adopted(buy) => findings.push(("adopted", buy.note)),
        Reconciled::Unknown(buy) => findings.push(("unknown", buy.note)),
        Reconciled::Compared(_) => {}
        other => panic!("{other:?}"),
    };
    admin.reconcile(caller, &request, tell).await.unwrap();
    findings
}

#[tokio::test]
async fn an_unmarked_buy_is_left_to_the_open_purchase_that_may_own_it() {
    let world = quiet(|seller| seller.sparse_listing = true).await;
    let ours = principals().into_iter().filter(|it| it.tenants == Tenants::one(TENANT)).collect();
    world.directory.replace(ours, vec![(Tenants::one(TENANT), world.seller.clone())]).unwrap();
    assert!(!world.buy("lost_reply-1").await.settled);
    let note = "it may be the buy of a purchase that is still open";
    assert_eq!(adopt(&world, &world.operator).await, [("unknown", Some(note.into()))]);
}

#[tokio::test]
async fn at_a_shared_seller_only_its_marker_says_whose_a_lost_buy_is() {
    let mut world = quiet(|_| {}).await;
    world.buy("sync-1").await;
    world.options.schema = new_schema();
    world.ledger = world.fresh();
    world.ledger.migrate().await.unwrap();
    assert_eq!(adopt(&world, &Caller::new("rival", "globex", Role::Operator)).await, []);
    assert_eq!(adopt(&world, &world.operator).await, [("adopted", None)]);
    assert!(world.buy("sync-1").await.is(State::Completed));
    assert_eq!(world.sandbox.total_purchases(), 1);

    world.sandbox.add_buys(samples::ACCOUNT, 1);
    assert_eq!(adopt(&world, &world.operator).await[0].0, "unknown");
}

#[tokio::test]
async fn a_buy_with_the_marker_of_a_failed_purchase_is_a_dispute() {
    let world = quiet(|_| {}).await;
    assert!(world.buy("book_then_refuse-1").await.is(State::Failed));
    assert_eq!(
        adopt(&world, &world.operator).await,
        [("adopted", Some("the operation is now disputed".into()))]
    );
    assert_eq!(adopt(&world, &world.operator).await, []);
}
