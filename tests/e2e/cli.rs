//! The commands, as a user runs them.

use adcp_ledger_sandbox::{Seller, SellerOptions};

use crate::support::process::{Deployment, Signal};

async fn start(more: &str) -> (Seller, Deployment) {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let deployment = Deployment::with_sandbox(&seller, more).await;
    (seller, deployment)
}

#[tokio::test]
async fn three_processes_settle_a_buy_by_callback() {
    let (seller, deployment) = start("poll_interval = \"1h\"").await;
    let mut receiver = deployment.serve("receiver").await;
    let _worker = deployment.serve("worker").await;
    let operation = deployment.submit("async-1", &["--wait", "60", "--json"]).await.succeeds().json();
    assert_eq!((&operation["state"], &operation["source"]), (&"completed".into(), &"callback".into()));
    assert_eq!(seller.purchases("async-1"), 1);
    assert!(receiver.stop(Signal::SIGTERM).await.success());
}

#[tokio::test]
async fn waiting_sees_a_buy_through_with_no_worker() {
    let (seller, deployment) = start("poll_interval = \"100ms\"").await;
    for order in ["silent-1", "lost_reply-1"] {
        deployment.submit(order, &["--wait", "60"]).await.succeeds().says("completed");
        assert_eq!(seller.purchases(order), 1);
    }
}
