//! The database's clock jumps.

use std::time::Duration;

use adcp_ledger_core::{Health, State};
use adcp_ledger_sandbox::{Outcome, Postgres};

use crate::support::{Setup, World, eventually};

/// Gives a server of its own a clock that is off by whatever the table `skew` says.
const SKEWED: &str = "
    create table public.skew as select interval '0' as by;
    alter function pg_catalog.now rename to true_now;
    alter function pg_catalog.clock_timestamp rename to true_clock;
    create function pg_catalog.now() returns timestamptz language sql stable return true_now() + (select by from public.skew);
    create function pg_catalog.clock_timestamp() returns timestamptz language sql return true_clock() + (select by from public.skew)";

struct Skewed {
    world: World,
    postgres: Postgres,
}

impl Skewed {
    async fn start(setup: Setup) -> Self {
        let postgres = Postgres::temporary().await.unwrap();
        postgres.sql(SKEWED).await.unwrap();
        let url = postgres.url();
        Self { world: setup.options(move |it| it.database_url = url).start().await, postgres }
    }

    async fn sql(&self, sql: &str) -> String {
        self.postgres.sql(&sql.replace("@.", &format!("{}.", self.world.options.schema))).await.unwrap()
    }

    async fn skew(&self, by: &str) {
        self.sql(&format!("update public.skew set by = '{by}'")).await;
    }

    async fn holds(&self, condition: &str) {
        eventually(condition, async || (self.sql(&format!("select {condition}")).await == "t").then_some(()))
            .await;
    }
}

#[tokio::test]
async fn a_jump_ahead_that_is_undone_cancels_nothing_and_strands_nothing() {
    let skewed = Skewed::start(Setup::default()).await;
    let World { ledger, buyer, sandbox, .. } = &skewed.world;
    let mut held = skewed.world.order("sync-held");
    held.hold = true;
    ledger.stage(buyer, "sync-held", held).await.unwrap();
    skewed.world.buy("manual-before").await;

    skewed.skew("2 days").await;
    skewed.holds("jumped_by > '47 hours' from @.clock").await;
    assert!(skewed.world.get("sync-held").await.is(State::Staged));
    skewed.world.buy("manual-during").await;
    ledger.stage(buyer, "sync-during", skewed.world.order("sync-during")).await.unwrap();
    // Long enough for a worker to have canceled it, had it trusted the clock.
    tokio::time::sleep(Duration::from_secs(2)).await;
    skewed.skew("0").await;

    for order in ["manual-before", "manual-during"] {
        sandbox.finish_silently(order, Outcome::Completed).unwrap();
        skewed.world.reaches(order, State::Completed).await;
    }
    let during = skewed.world.reaches("sync-during", State::Completed).await;
    assert!(during.send_before < jiff::Timestamp::now() + Duration::from_secs(25 * 3600));
    assert!(ledger.dispatch(buyer, "sync-held", None).await.unwrap().is(State::Completed));
    let findings = ledger.admin().check_backlog().await.unwrap();
    assert!(findings.iter().any(|it| it.check == "clock" && it.health == Health::Warning), "{findings:?}");
}

#[tokio::test]
async fn after_a_setback_nothing_in_doubt_is_resent_even_by_a_new_process() {
    let setup =
        Setup::default().without_worker().sandbox(|it| it.disabled_tools = vec!["get_media_buys".into()]);
    let setup = setup.seller(|it| (it.trust_replay, it.review_after) = (true, Duration::from_secs(2)));
    let skewed = Skewed::start(setup).await;
    let world = &skewed.world;
    assert!(world.buy("drop-before").await.is(State::DispatchUncertain));
    skewed.skew("-2 days").await;
    world.start_worker();
    assert_eq!(world.reaches("drop-before", State::NeedsReview).await.attempts, 1);
    assert_eq!(skewed.sql("select setbacks from @.clock").await, "1");

    // A window that begins after the setback is as good as any.
    world.buy("lost_reply-after").await;
    assert_eq!(world.reaches("lost_reply-after", State::Completed).await.attempts, 2);
}
