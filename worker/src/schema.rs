//! Watching the database: it may be loaded from a dump, or migrated past what this release may use.

use std::time::Duration;

use adcp_ledger_core::{Error, Ledger};
use tokio_util::sync::CancellationToken;

const INTERVAL: Duration = Duration::from_secs(5);

/// Runs `restored` on a database that has been loaded from a dump. It is frozen until somebody has.
pub(crate) async fn notice_a_restore(ledger: &Ledger) {
    if let Ok(true) = ledger.admin().is_from_dump().await
        && let Err(error) = ledger.admin().restored().await
    {
        tracing::error!(%error, "the database was loaded from a dump, and `restored` has failed");
    }
}

pub(crate) async fn run(ledger: &Ledger, stop: &CancellationToken) {
    let outgrown = async {
        loop {
            match ledger.ready().await {
                Err(Error::Config(why)) => return why,
                _ => tokio::time::sleep(INTERVAL).await,
            }
            notice_a_restore(ledger).await;
        }
    };
    if let Some(why) = stop.run_until_cancelled(outgrown).await {
        tracing::error!(why, "the worker stops");
        stop.cancel();
    }
}
