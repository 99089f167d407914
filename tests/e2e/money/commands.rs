//! Limits as configured in a file, and used from the command line.

use adcp_ledger_sandbox::{self as sandbox, SellerOptions};

use super::*;
use crate::support::process::{Deployment, Signal};

fn entry(amounts: &str) -> String {
    let hour = jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now()).hour();
    format!(
        "[[limits]]\ntenant = \"*\"\ncurrency = \"USD\"\ntimezone = \"Etc/GMT{:+}\"\n{amounts}\n",
        hour - 12
    )
}

#[tokio::test]
async fn commands_bulk_input_and_a_reload_all_meet_the_limit() {
    let seller = sandbox::Seller::start(SellerOptions::default()).await.unwrap();
    let approver =
        "currency = \"USD\"\n[[principals]]\nid = \"finance\"\ntenant = \"acme\"\nrole = \"operator\"\n";
    let mut deployment = Deployment::with_sandbox(&seller, approver).await;
    deployment.env.push(("ADCP_LEDGER_PRINCIPAL".into(), "agent".into()));
    let unlimited = deployment.rest.clone();
    let serve = deployment.serve("api").await;
    let api = serve.api().await;
    assert_eq!(api.buy("sync-1", 30).await.0, 201);
    deployment.run(&["doctor"]).await.says("no daily or monthly limit covers all writes of agent for acme");

    deployment.rest = unlimited.clone() + &entry("per_day = 1_999.99");
    deployment.save();
    serve.signal(Signal::SIGHUP);
    serve.logged("reloaded").await;
    assert_eq!(api.buy("sync-2", 0).await.1["code"], "limit_exceeded");
    deployment.submit("sync-2", &[]).await.exits(4).says("1,000.00 USD is used");
    let metrics = reqwest::get(format!("{}/metrics", api.url)).await.unwrap().text().await.unwrap();
    for line in [
        r#"adcp_ledger_committed_total{seller="news",currency="USD"} 1000"#,
        r#"adcp_ledger_limit_refusals_total{period="day"} 1"#,
        r#"adcp_ledger_limit_used_ratio{period="day"} 0.5"#,
    ] {
        assert!(metrics.contains(line), "{line}\n{metrics}");
    }

    deployment.rest = unlimited + &entry("per_day = 4_000\napprove_above = 1_500");
    deployment.save();
    let line = |(id, budget): (&str, f64)| {
        let mut line = json!(order(id, budget));
        line["id"] = id.into();
        format!("{line}\n")
    };
    deployment.write(
        "orders.jsonl",
        [("sync-3", 1400.005), ("sync-4", 1400.005), ("sync-5", 1400.005)].map(line).concat(),
    );
    deployment
        .run(&["submit", "orders.jsonl", "--wait", "30"])
        .await
        .says("would pass the daily limit of 4,000.00 USD");
    let listed = deployment.run(&["list", "--csv"]).await.succeeds().stdout;
    assert_eq!(listed.matches(",1400.01,USD,1400.01\n").count(), 2, "{listed}");
    assert_eq!(seller.total_purchases(), 3);
}

#[tokio::test]
async fn an_approver_sees_the_write_and_the_report_shows_it() {
    let seller = sandbox::Seller::start(SellerOptions::default()).await.unwrap();
    let more =
        "currency = \"USD\"\n[[principals]]\nid = \"finance\"\ntenant = \"acme\"\nrole = \"operator\"\n";
    let mut deployment = Deployment::with_sandbox(
        &seller,
        &(more.to_owned() + &entry("per_day = 5_000\napprove_above = 500")),
    )
    .await;
    deployment.env.push(("ADCP_LEDGER_PRINCIPAL".into(), "agent".into()));
    deployment.submit("sync-1", &[]).await.says("adcp-ledger approve sync-1");
    deployment.submit("sync-2", &[]).await.succeeds();
    deployment.run(&["show", "sync-1"]).await.says("1,000.00 USD").says("acct-1").says("product_id");
    deployment.run(&["approve", "sync-1"]).await.exits(5);
    deployment
        .run(&["approve", "sync-1", "--principal", "finance", "--wait", "30"])
        .await
        .succeeds()
        .says("completed");
    deployment.run(&["limits"]).await.succeeds().says("5,000.00  2,000.00  3,000.00");
    let csv = deployment.run(&["report", "--from", "2020-01-01", "--csv"]).await.succeeds().stdout;
    assert_eq!(
        csv,
        "tenant,seller,account,currency,committed,open,spent\nacme,news,acct-1,USD,2000.00,1000.00,0.00\n"
    );
    deployment.run(&["decline", "sync-2", "--principal", "finance"]).await.succeeds().says("canceled");
    deployment.run(&["report", "--from", "2020-01-01"]).await.says("1,000.00").says("no invoice");
    let listed = deployment.run(&["list", "--state", "completed", "--csv"]).await.succeeds().stdout;
    assert!(listed.ends_with(",1000.00,USD,1000.00\n"), "{listed}");
}

#[tokio::test]
async fn a_wrong_limit_is_named_with_its_line() {
    let mut deployment = Deployment::blank();
    for (rest, fault) in [
        (entry("per_day = -1"), "limits.per_day: an amount is a number, and not negative"),
        (entry("per_day = \"100\""), "limits.per_day: an amount is a number"),
        (entry("per_day = nan"), "limits.per_day: an amount is a number"),
        (entry(""), "a limit needs `per_day`, `per_month` or `approve_above`"),
        (entry("per_day = 1").replace("USD", "usd"), "limits.currency: a currency is three capital letters"),
        (entry("per_day = 1").replace("Etc/", "Mars/"), "limits.timezone: expected an IANA time zone"),
        (entry("per_week = 1"), "unknown key `per_week`"),
    ] {
        deployment.rest = rest;
        deployment.save();
        deployment.run(&["limits"]).await.exits(2).says(", line ").says(fault);
    }
}
