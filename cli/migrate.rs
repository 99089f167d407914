//! Migrating, with its progress on standard error.

use std::time::{Duration, Instant};

use adcp_ledger_core::{Error, Ledger, Progress};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// How often progress is written where no bar can be drawn.
const LINE_EVERY: Duration = Duration::from_secs(5);

/// Returns how many migrations were applied.
pub async fn migrate(ledger: &Ledger) -> Result<usize, Error> {
    let style = ProgressStyle::with_template(
        "Upgrading {wide_bar} {human_pos} of {human_len} operations, {eta} left",
    );
    let bar = ProgressBar::no_length()
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear);
    let mut last_line: Option<Instant> = None;
    let show = |Progress { done, total, .. }| {
        bar.set_length(total);
        bar.set_position(done);
        if bar.is_hidden() && (done == total || last_line.is_none_or(|at| at.elapsed() > LINE_EVERY)) {
            eprintln!("Upgraded {done} of {total} operations.");
            last_line = Some(Instant::now());
        }
    };
    ledger.admin().migrate(show).await
}
