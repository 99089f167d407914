//! `demo`.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::{sys::signal::kill, unistd::Pid};
use serde_json::json;

use crate::support::{
    process::{Api, Deployment, Signal},
    until,
};

/// A folder that is also the demo's temporary one, so that what it leaves there can be seen.
fn workplace() -> Deployment {
    let mut place = Deployment::blank();
    fs::set_permissions(&place.dir, PermissionsExt::from_mode(0o755)).unwrap();
    place.env.push(("TMPDIR".into(), place.dir.path().to_str().unwrap().into()));
    place
}

fn assert_nothing_is_left(place: &Deployment, output: &str) {
    let left: Vec<_> = fs::read_dir(&place.dir).unwrap().collect();
    assert!(left.is_empty(), "{left:?}");
    let roles = output.lines().find(|line| line.starts_with("The API is process")).unwrap();
    let pids: Vec<i32> = roles.split([' ', ',', '.']).filter_map(|word| word.parse().ok()).collect();
    assert_eq!(pids.len(), 3);
    assert!(pids.into_iter().all(|pid| kill(Pid::from_raw(pid), None).is_err()), "{roles}");
}

#[tokio::test]
async fn the_demo_plays_every_scene_agrees_with_the_seller_and_leaves_nothing() {
    let place = workplace();
    let mut ran = place.run(&["demo"]).await.succeeds();
    for text in [
        "SIGKILL",
        "already been bought",
        "BUDGET_TOO_LOW",
        "approves",
        "17 refused (BUDGET_EXCEEDED)",
        "10 settled",
        "9 purchases",
        "They agree",
    ] {
        ran = ran.says(text);
    }
    assert_nothing_is_left(&place, &ran.stdout);
}

#[tokio::test]
async fn ctrl_c_in_mid_demo_leaves_nothing() {
    let place = workplace();
    let mut demo = place.spawn(&["demo"]);
    demo.logged("3. ").await;
    assert_eq!(demo.stop(Signal::SIGINT).await.code(), Some(130));
    assert_nothing_is_left(&place, &demo.logs());
}

#[tokio::test]
async fn keep_leaves_a_buy_that_a_person_can_resolve() {
    let place = workplace();
    let mut demo = place.spawn(&["demo", "--keep"]);
    until("the demo's end", || demo.logs().contains("Ctrl-C") || !demo.is_running()).await;
    let logs = demo.logs();
    let field = |name| logs.lines().find_map(|line| line.trim().strip_prefix(name)).expect(&logs).trim();
    let mut api = Api::new(field("console ").trim_end_matches("/console").into());
    api.token = field("token ").into();
    let stuck = api.get("/v1/operations?state=needs-review").await.1["items"][0]["id"].take();
    let finding = json!({"outcome": "failed", "note": "The seller has no such order."});
    assert_eq!(
        api.post(&format!("/v1/operations/{}/resolve", stuck.as_str().unwrap()), &finding).await.0,
        200
    );
    assert!(demo.stop(Signal::SIGINT).await.success());
    assert_nothing_is_left(&place, &logs);
}
