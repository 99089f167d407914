//! A watch reports lifetime totals, and ends only when they are final.

use adcp_ledger_sandbox::DeliveryDefault;
use futures_util::future::join_all;

use super::*;
use crate::support::eventually;

impl Desk {
    async fn watched(&self, buy: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let path = format!("/v1/media-buys/{SELLER}/{buy}");
        eventually("the watch", async || Some(self.api.get("buyer", &path).await.json).filter(&holds)).await
    }
}

#[tokio::test]
async fn final_totals_are_for_the_whole_life_whatever_a_report_defaults_to() {
    let runs = [DeliveryDefault::ActiveBuys, DeliveryDefault::Last30Days].map(async |default| {
        let desk = Desk::open(Setup::default().sandbox(|seller| seller.delivery_default = default)).await;
        let (mut body, sandbox) = (order("sync-1"), &desk.world.sandbox);
        body["request"]["start_time"] = json!(jiff::Timestamp::now() - Duration::from_secs(60 * 86_400));
        desk.stage("sync-1", &body).await;
        let buy = text(&desk.bought_once("sync-1").await["media_buy_id"]);
        sandbox.set_status(&buy, "active").unwrap();
        sandbox.set_delivery(&buy, 400.0, 32_000).unwrap();
        desk.watched(&buy, |it| it["spend"] == 400.0).await;

        sandbox.age_delivery(&buy).unwrap();
        sandbox.set_status(&buy, "paused").unwrap();
        sandbox.set_delivery(&buy, 1000.0, 80_000).unwrap();
        sandbox.set_status(&buy, "completed").unwrap();
        let ended = desk.watched(&buy, |it| it["ended"] == true).await;
        assert_eq!(
            [&ended["spend"], &ended["impressions"]].map(Value::as_f64),
            [Some(1000.0), Some(80_000.0)]
        );
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_package_that_is_not_final_keeps_the_watch_open() {
    let desk = Desk::open(Setup::default().sandbox(|seller| seller.package_finality = true)).await;
    let (buy, sandbox) = (desk.live_buy("sync-1").await, &desk.world.sandbox);
    sandbox.set_delivery(&buy, 900.0, 72_000).unwrap();
    sandbox.set_status(&buy, "completed").unwrap();
    let reads = sandbox.totals().delivery_reads;
    let open =
        desk.watched(&buy, |it| it["ended"] == true || sandbox.totals().delivery_reads > reads + 3).await;
    assert_eq!(open["ended"], false);

    sandbox.set_delivery(&buy, 1000.0, 80_000).unwrap();
    sandbox.finalize_delivery(&buy).unwrap();
    assert_eq!(desk.watched(&buy, |it| it["ended"] == true).await["spend"], 1000.0);
}
