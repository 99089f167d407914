//! Submitting one write, acting on it, and listing.

use adcp_ledger_core::LedgerKey;
use adcp_ledger_sandbox::{Seller, SellerOptions, samples};
use serde_json::json;

use super::start;
use crate::support::{
    SELLER,
    process::{Deployment, seller_entry},
};

#[tokio::test]
async fn waiting_sees_a_buy_through_with_no_worker() {
    let (seller, deployment) = start("poll_interval = \"100ms\"").await;
    for order in ["silent-1", "drop-1", "garble-1"] {
        deployment.submit(order, &["--wait", "60"]).await.succeeds().says("completed");
        assert_eq!(seller.purchases(order), 1);
    }
    deployment.run(&["show", "drop-1", "--history"]).await.succeeds().says("Attempt 2");
    let history = deployment.run(&["history", "garble-1", "--json"]).await.succeeds().json();
    assert_eq!(history["items"].as_array().unwrap().last().unwrap()["source"], "readback");
}

#[tokio::test]
async fn the_exit_code_tells_outcomes_and_refusals_apart() {
    let (seller, deployment) = start("").await;
    deployment.submit("sync-1", &[]).await.succeeds();
    deployment.submit("sync-1", &[]).await.succeeds().says("submitted before");
    deployment.submit("reject-1", &[]).await.exits(7).says("BUDGET_TOO_LOW");
    deployment.submit("manual-1", &[]).await.succeeds().says("submitted");
    deployment.run(&["show", "manual-1", "--wait", "0.1"]).await.exits(8);
    deployment.run(&["show", "reject-1"]).await.succeeds();
    deployment.run(&["show", "nothing"]).await.exits(5);
    deployment.run(&["cancel", "sync-1"]).await.exits(4);
    deployment.run(&["list", "--principal", "nobody"]).await.exits(2).says("choose one of agent");

    deployment.write("buy.json", samples::buy("sync-1").to_string());
    let again = ["submit", "buy.json", "--seller", SELLER, "--natural-key", "sync-1", "--json"];
    assert_eq!(deployment.run(&again).await.exits(4).json()["code"], "natural_key_held");
    assert_eq!(seller.purchases("sync-1"), 1);
    deployment.run(&[&again[..], &["--after", "sync-1"]].concat()).await.succeeds();
    assert_eq!(seller.purchases("sync-1"), 2);

    deployment.write("buy.json", r#"{"account": {"account_id": "acct-1"}}"#);
    deployment.run(&again).await.exits(3).says("/request/purchases");
}

#[tokio::test]
async fn a_request_saved_on_windows_is_the_same_request() {
    let (_seller, deployment) = start("").await;
    deployment.submit("sync-1", &[]).await.succeeds();
    deployment.write("buy.json", format!("\u{feff}{:#}\n\n", samples::buy("sync-1")).replace('\n', "\r\n"));
    let args = ["submit", "buy.json", "--seller", SELLER, "--natural-key", "sync-1", "--id", "sync-1"];
    deployment.run(&args).await.succeeds().says("submitted before");
    deployment.run(&args[..4]).await.exits(2).says("--natural-key");
}

#[tokio::test]
async fn a_held_write_is_sent_only_by_dispatch_and_can_be_canceled_until_then() {
    let (seller, deployment) = start("").await;
    let held = deployment.submit("sync-1", &["--hold", "--json", "--wait", "5"]).await.succeeds().json();
    assert!(held["frozen_request"]["idempotency_key"].is_string());
    deployment.submit("sync-2", &["--hold"]).await.succeeds();
    deployment.run(&["cancel", "sync-2"]).await.succeeds().says("canceled");
    assert_eq!(seller.totals().writes, 0);

    deployment.write("governance", "approved.by.governance\n");
    deployment.run(&["dispatch", "sync-1", "--governance-context-file", "governance"]).await.succeeds();
    assert!(seller.order("sync-1").unwrap().bodies[0].contains(r#""approved.by.governance""#));
    assert_eq!(seller.total_purchases(), 1);
}

#[tokio::test]
async fn resume_fetches_the_token_itself_and_a_stale_one_is_refused() {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let deployment = Deployment::new(&seller_entry(SELLER, &seller.url(), "a2a", &seller.token())).await;
    deployment.write("recovery", "let me back in");
    let key = ["--recovery-key-file", "recovery"];
    let with_key = async |args: &[&str]| deployment.run(&[args, &key].concat()).await;
    deployment.submit("pause2-1", &[key[0], key[1], "--wait", "60"]).await.exits(8).says("Approval needed");
    deployment.run(&["resume", "pause2-1"]).await.exits(5);

    let first = with_key(&["pause", "pause2-1", "--json"]).await.succeeds().json();
    let input = r#"{"context": {"approved": 1}}"#;
    with_key(&["resume", "pause2-1", "--input", input, "--wait", "60"]).await.exits(8).says("number 2");
    deployment.run(&["resume", "pause2-1", "--token", first["token"].as_str().unwrap()]).await.exits(4);
    with_key(&["resume", "pause2-1", "--wait", "60"]).await.succeeds().says("completed");
    let order = seller.order("pause2-1").unwrap();
    assert_eq!((order.media_buys_created, order.resumes.len()), (1, 2));
    assert_eq!(order.resumes[0]["context"]["approved"], 1);
}

#[tokio::test]
async fn a_buy_in_doubt_is_checked_and_resolved_by_hand() {
    let (_seller, deployment) = start("resend_window = \"0s\"\nreview_after = \"200ms\"").await;
    deployment.submit("drop-1", &["--wait", "60"]).await.exits(8).says("needs-review");
    deployment.run(&["check", "drop-1"]).await.succeeds().says("needs-review");
    deployment.run(&["list", "--state", "needs-review"]).await.succeeds().says("drop-1");
    let resolve = ["resolve", "drop-1", "--outcome", "completed", "--note", "The seller confirmed it."];
    deployment.run(&resolve).await.exits(3).says("media_buy_id");
    deployment.run(&[&resolve[..], &["--media-buy-id", "mb-7"]].concat()).await.succeeds();
    assert_eq!(deployment.show("drop-1").await["source"], "operator");
    deployment.run(&["history", "drop-1"]).await.succeeds().says("The seller confirmed it. (agent)");
    deployment.run(&["media-buys"]).await.succeeds().says("mb-7");
    let buy = deployment.run(&["media-buys", "mb-7", "--seller", SELLER, "--json"]).await.succeeds().json();
    assert_eq!(buy["operation_id"], "drop-1");
}

#[tokio::test]
async fn an_adopted_task_is_followed_and_never_sent() {
    let (seller, first) = start("").await;
    let task = first.submit("silent-1", &["--json"]).await.succeeds().json()["seller_task_id"].take();
    let second = Deployment::with_sandbox(&seller, "poll_interval = \"100ms\"").await;
    second.submit("silent-1", &["--adopt-task", task.as_str().unwrap(), "--wait", "60"]).await.succeeds();
    assert_eq!((seller.totals().writes, seller.total_purchases()), (1, 1));
}

#[tokio::test]
async fn outside_text_is_neither_a_terminal_escape_nor_a_formula() {
    let (_seller, deployment) = start("").await;
    let mut request = samples::buy("sync-\u{202e}1");
    request["account"]["account_id"] = json!("@\u{1b}[2J\u{9b}0m");
    deployment.write("buy.json", request.to_string());
    let submit = ["submit", "buy.json", "--seller", SELLER, "--natural-key", "=1+1", "--id", "op"];
    let shown = deployment.run(&submit).await.succeeds().says(r"@\u{1b}[2J").stdout;
    let history = deployment.run(&["history", "op", "--evidence"]).await.succeeds().stdout;
    let json = deployment.run(&["show", "op", "--json"]).await.succeeds();
    assert_eq!(json.json()["account"], request["account"]);
    let csv = deployment.run(&["list", "--csv"]).await.succeeds().says(",'=1+1,").says(",'@").stdout;
    for text in [shown, history, json.stdout, csv] {
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text}");
    }
}

#[tokio::test]
async fn a_reader_that_leaves_is_no_error() {
    let (_seller, deployment) = start("").await;
    deployment.submit("sync-1", &[]).await.succeeds();
    for args in [&["list", "--csv"][..], &["show", "sync-1"], &["completions", "bash"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output =
            deployment.command(args).stdout(writer).spawn().unwrap().wait_with_output().await.unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[tokio::test]
async fn a_principal_of_several_tenants_names_one_to_act_and_lists_across_them() {
    let more = "[[principals]]\nid = \"admin\"\ntenant = \"*\"\nrole = \"viewer\"";
    let (_seller, deployment) = start(more).await;
    deployment.submit("sync-1", &[]).await.exits(2).says("--principal");
    deployment.submit("sync-1", &["--principal", "agent"]).await.succeeds();
    deployment.submit("sync-2", &["--principal", "admin", "--tenant", "acme"]).await.exits(5);
    let admin = async |args: &[&str]| deployment.run(&[&["--principal", "admin"], args].concat()).await;
    admin(&["list"]).await.succeeds().says("sync-1");
    admin(&["list", "--tenant", "globex"]).await.succeeds().says("No operations");
    admin(&["show", "sync-1"]).await.exits(2).says("--tenant");
    admin(&["show", "sync-1", "--tenant", "globex"]).await.exits(5);
    admin(&["show", "sync-1", "--tenant", "acme"]).await.succeeds();
}

#[tokio::test]
async fn after_a_reseal_the_old_key_can_go() {
    let (_seller, mut deployment) = start("").await;
    deployment.submit("sync-1", &[]).await.succeeds();
    let old = std::mem::replace(&mut deployment.keys, vec![LedgerKey::generate()]);
    deployment.save();
    deployment.run(&["show", "sync-1"]).await.exits(2).says("not in database.keys");
    deployment.run(&["doctor"]).await.exits(1).says("keys reseal");
    deployment.keys.extend(old);
    deployment.save();
    deployment.run(&["keys", "reseal"]).await.succeeds();
    deployment.keys.pop();
    deployment.save();
    assert_eq!(deployment.show("sync-1").await["state"], "completed");
}

#[tokio::test]
async fn after_a_restore_an_unsent_write_is_in_doubt() {
    let (_seller, deployment) = start("").await;
    deployment.submit("sync-1", &["--hold"]).await.succeeds();
    assert_eq!(deployment.run(&["restored", "--json"]).await.succeeds().json()["open_operations"], 1);
    deployment.run(&["cancel", "sync-1"]).await.exits(4);
}
