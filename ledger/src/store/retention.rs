//! The steps of pruning.

use std::time::Duration;

use tokio_postgres::types::Type;

use super::{Store, param};
use crate::Error;

/// PostgreSQL's timestamps do not go back for ever.
const LONGEST_AGE: Duration = Duration::from_secs(1000 * 365 * 86400);

/// One bounded step. A duration is how long ago something must have ended to be dropped.
pub(crate) enum Step {
    ReplayKeys(Duration),
    ReplayKeyTallies,
    SettlementTallies,
    Totals,
    Backoffs(Duration),
    Refusals(Duration),
    Operations(Duration),
}

impl Store {
    /// Takes the step, and returns whether another is worth taking now.
    pub(crate) async fn prune(&self, step: Step) -> Result<bool, Error> {
        let (call, age) = match step {
            Step::ReplayKeys(age) => ("prune_replay_keys(age, 5000)", age),
            Step::ReplayKeyTallies => ("compact_replay_key_tallies(50000)", Duration::ZERO),
            Step::SettlementTallies => ("compact_settlement_tallies(50000)", Duration::ZERO),
            Step::Totals => ("fold_totals(2000)", Duration::ZERO),
            Step::Backoffs(age) => ("prune_backoffs(age, 5000)", age),
            Step::Refusals(age) => ("prune_refusals(age, 1000)", age),
            Step::Operations(age) => ("prune_operations(age, 500)", age),
        };
        let sql = format!("select @.{call} from make_interval(secs => $1) age");
        let seconds = age.min(LONGEST_AGE).as_secs_f64();
        Ok(self.db.query(&sql, &[param(&seconds, Type::FLOAT8)]).await?[0].get(0))
    }
}
