//! Stopping once a newer release has migrated the schema past what this one may use.

use std::time::Duration;

use adcp_ledger_core::{Error, Ledger};
use tokio_util::sync::CancellationToken;

const INTERVAL: Duration = Duration::from_secs(5);

pub(crate) async fn run(ledger: &Ledger, stop: &CancellationToken) {
    let outgrown = async {
        loop {
            match ledger.ready().await {
                Err(Error::Config(why)) => return why,
                _ => tokio::time::sleep(INTERVAL).await,
            }
        }
    };
    if let Some(why) = stop.run_until_cancelled(outgrown).await {
        tracing::error!(why, "the worker stops");
        stop.cancel();
    }
}
