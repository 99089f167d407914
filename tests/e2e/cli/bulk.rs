//! `submit` of JSON Lines.

use std::collections::HashSet;

use adcp_ledger_core::MAX_REQUEST_BYTES;
use serde_json::{Value, json};

use super::start;
use crate::support::{
    process::{Signal, operation},
    until,
};

fn line(id: &str, order: &str, more: Value) -> String {
    let mut line = operation(order);
    line["id"] = id.into();
    line.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    line.to_string() + "\n"
}

fn orders(count: usize) -> String {
    (0..count).map(|n| line(&format!("op-{n}"), &format!("sync-{n}"), Value::Null)).collect()
}

#[tokio::test]
async fn a_bad_line_is_reported_by_number_and_loses_no_other() {
    let (seller, deployment) = start("").await;
    let lines: [Vec<u8>; 8] = [
        format!("\u{feff}{}", line("a", "sync-a", Value::Null)).replace('\n', "\r\n").into(),
        b" \r\n".into(),
        b"{\"id\": \"cut\", \"sel\n".into(),
        b"{\"id\": \"caf\xe9\"}\n".into(),
        line("b", "sync-b", json!({"hold": "secret-in-the-wrong-place"})).into(),
        [vec![b'x'; 2 * MAX_REQUEST_BYTES], vec![b'\n']].concat(),
        (operation("sync-c").to_string() + "\n").into(),
        line("d", "sync-d", Value::Null).trim_end().into(),
    ];
    let ran = deployment.feed(&["submit", "-"], &lines.concat()).await.exits(3);
    let numbers: Vec<_> = ran.stderr.lines().filter_map(|line| line.split(':').next()).collect();
    assert_eq!(numbers, ["line 3", "line 4", "line 5", "line 6", "line 7"], "{}", ran.stderr);
    assert!(!ran.stderr.contains("wrong-place"));
    ran.says("7 lines: 2 completed, 5 not accepted.").says("not UTF-8").says("larger than 16 MiB");
    assert_eq!((seller.purchases("sync-a"), seller.purchases("sync-d"), seller.total_purchases()), (1, 1, 2));
}

#[tokio::test]
async fn lines_that_share_an_id_or_a_natural_key_keep_their_order() {
    let (seller, deployment) = start("").await;
    let mut file = String::new();
    for n in 0..20 {
        let (order, first) = (format!("slow-{n}"), format!("first-{n}"));
        file += &line(&first, &order, Value::Null);
        file += &line(&first, &format!("sync-{n}"), Value::Null);
        file += &line(&format!("rival-{n}"), &order, Value::Null);
        file += &line(&format!("second-{n}"), &order, json!({ "after": first }));
    }
    let ran = deployment.feed(&["submit", "-", "--json"], file.as_bytes()).await.exits(4);
    let results: Vec<Value> = ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let words: Vec<_> =
        results.iter().map(|it| it["state"].as_str().or(it["problem"]["code"].as_str()).unwrap()).collect();
    assert_eq!(words, ["completed", "drift", "natural_key_held", "completed"].repeat(20));
    assert_eq!(seller.total_purchases(), 40);
}

#[tokio::test]
async fn a_file_that_was_killed_halfway_resumes_and_buys_nothing_twice() {
    const COUNT: usize = 600;
    let (seller, deployment) = start("").await;
    deployment.write("orders.jsonl", orders(COUNT));
    seller.hold_replies();
    let mut first = deployment.spawn(&["submit", "orders.jsonl"]);
    until("many lines to be in flight", || seller.total_purchases() >= 20).await;
    first.stop(Signal::SIGKILL).await;
    seller.release_replies();

    let again = deployment.run(&["submit", "orders.jsonl", "--wait", "60"]).await;
    again.succeeds().says("600 lines: 600 completed.").says("submitted before");
    assert_eq!(seller.total_purchases(), COUNT);

    let csv = deployment.run(&["list", "--csv"]).await.succeeds().stdout;
    assert_eq!(csv.lines().skip(1).map(|row| row.split(',').next()).collect::<HashSet<_>>().len(), COUNT);
    for list in [&["list"][..], &["outbox", "list"], &["media-buys"]] {
        let page =
            async |more: &[&str]| deployment.run(&[list, &["--json"], more].concat()).await.succeeds().json();
        let first = page(&[]).await;
        let rest = page(&["--all", "--cursor", first["next_cursor"].as_str().unwrap()]).await;
        let items: HashSet<_> =
            [&first, &rest].iter().flat_map(|it| it["items"].as_array().unwrap()).collect();
        assert_eq!((items.len(), &rest["next_cursor"]), (COUNT, &Value::Null), "{list:?}");
    }
}

#[tokio::test]
async fn an_interrupt_finishes_the_lines_in_flight_and_starts_no_more() {
    let (seller, deployment) = start("").await;
    deployment.write("orders.jsonl", orders(2000));
    seller.hold_replies();
    let mut submit = deployment.spawn(&["submit", "orders.jsonl"]);
    until("a line to be in flight", || seller.total_purchases() > 0).await;
    submit.signal(Signal::SIGINT);
    submit.logged("Finishing the lines in flight").await;
    seller.release_replies();
    assert_eq!(submit.ended().await.code(), Some(130));
    assert!(seller.total_purchases() <= 256);
    let states = deployment.sql("select state, count(*) from @.states group by 1").await;
    assert_eq!(states, format!("completed|{}", seller.total_purchases()));
}

#[tokio::test]
async fn a_file_that_is_not_json_lines_is_refused_once() {
    let (_seller, deployment) = start("").await;
    let array = format!("{:#}", json!([operation("sync-1")]));
    for (file, code, why) in [(array.as_str(), 2, "an array"), ("\u{feff}\r\n", 3, "no operations")] {
        let ran = deployment.feed(&["submit", "-"], file.as_bytes()).await.exits(code).says(why);
        assert_eq!(ran.stderr.lines().count(), 1);
    }
}
