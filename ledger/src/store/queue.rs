//! Finding open operations, and claiming those that are due.

use std::{sync::PoisonError, time::Duration};

use adcp_ledger_protocol::Tool;
use tokio::time::Instant;
use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Store, Topic, param};
use crate::{
    Error,
    rules::{binding::Binding, ids::OperationKey, machine::State},
};

/// The key, tenant and seller of an operation that has been claimed.
pub(crate) type Claimed = (OperationKey, String, String);

fn claimed(row: &Row) -> Claimed {
    (OperationKey(row.get(0)), row.get(1), row.get(2))
}

/// A state that only a newer release knows is left to that release.
fn known_states() -> Vec<&'static str> {
    State::ALL.map(State::as_str).to_vec()
}

impl Store {
    /// Claims up to `total` due operations for `lease`. No seller gets more than `share`, counting those `in_hand`.
    pub(crate) async fn claim_due(
        &self,
        lease: Duration,
        total: usize,
        share: usize,
        in_hand: &[(&str, &str, usize)],
    ) -> Result<Vec<Claimed>, Error> {
        // So an idle worker notices a setback too, after which nothing might fall due.
        self.db.time().await?;
        let count = |n: usize| i32::try_from(n).unwrap_or(i32::MAX);
        let (lease, total, share, states) = (lease.as_secs_f64(), count(total), count(share), known_states());
        let (tenants, (sellers, counts)): (Vec<_>, (Vec<_>, Vec<_>)) =
            in_hand.iter().map(|(tenant, seller, n)| (*tenant, (*seller, count(*n)))).unzip();
        let pacing = || self.claim_sweeps.lock().unwrap_or_else(PoisonError::into_inner);
        let (sweeps, started) = (pacing().left().is_zero(), Instant::now());
        let params = [
            param(&lease, Type::FLOAT8),
            param(&total, Type::INT4),
            param(&share, Type::INT4),
            param(&states, Type::TEXT_ARRAY),
            param(&sweeps, Type::BOOL),
            param(&tenants, Type::TEXT_ARRAY),
            param(&sellers, Type::TEXT_ARRAY),
            param(&counts, Type::INT4_ARRAY),
        ];
        let sql = "select * from @.claim_operations(make_interval(secs => $1), $2, $3, $4, $5, $6, $7, $8)";
        let rows = self.db.query(sql, &params).await?;
        // One that finds work may be slow for that reason.
        if sweeps && rows.is_empty() {
            pacing().note(started);
        }
        let (found, more): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row.get::<_, Option<Uuid>>(0).is_some());
        if !more.is_empty() {
            self.notifier.notify(Topic::Work);
        }
        Ok(found.into_iter().map(claimed).collect())
    }

    /// Claims one open operation for `lease`, if it is due.
    pub(crate) async fn claim_if_due(
        &self,
        tenant: &str,
        id: &str,
        lease: Duration,
    ) -> Result<Option<Claimed>, Error> {
        let (lease, states) = (lease.as_secs_f64(), known_states());
        let params = [
            param(&id, Type::TEXT),
            param(&tenant, Type::TEXT),
            param(&lease, Type::FLOAT8),
            param(&states, Type::TEXT_ARRAY),
        ];
        let sql = "update @.open_operations set due_at = now() + make_interval(secs => $3)
                   where key = (select key from @.operations where id = $1 and tenant = $2)
                     and due_at <= now() and state = any ($4)
                   returning key, tenant, seller";
        Ok(self.db.query(sql, &params).await?.first().map(claimed))
    }

    /// Makes an operation due in a second, unless it has moved past this version.
    pub(crate) async fn postpone(&self, key: OperationKey, version: i32) -> Result<(), Error> {
        let sql = "with unsettled as (
                       update @.open_operations set due_at = now() + interval '1 second' where key = $1 and version = $2)
                   update @.settlements set due_at = now() + interval '1 second' where key = $1 and version = $2";
        self.db.query(sql, &[param(&key.0, Type::UUID), param(&version, Type::INT4)]).await.map(drop)
    }

    /// The next thousand open operations, in the order of their keys.
    pub(crate) async fn open_keys_after(&self, after: OperationKey) -> Result<Vec<OperationKey>, Error> {
        let sql = "select key from @.open_operations where key > $1 order by key limit 1000";
        Ok(self
            .db
            .query(sql, &[param(&after.0, Type::UUID)])
            .await?
            .iter()
            .map(|row| OperationKey(row.get(0)))
            .collect())
    }

    /// Up to `limit` purchases in doubt, of this tenant, at this seller and under this account id.
    pub(crate) async fn purchases_in_doubt(
        &self,
        like: &Binding,
        limit: usize,
    ) -> Result<Vec<OperationKey>, Error> {
        let states = [State::DispatchUncertain, State::TerminalResultPending, State::NeedsReview];
        self.open_purchases(Some(&like.tenant), &like.seller, Some(like.account_id()), &states, limit).await
    }

    /// Up to `limit` open purchases at a seller that may have been sent, of one tenant or else of all.
    pub(crate) async fn sent_purchases(
        &self,
        tenant: Option<&str>,
        seller: &str,
        limit: usize,
    ) -> Result<Vec<OperationKey>, Error> {
        let states: Vec<_> =
            State::ALL.into_iter().filter(|it| !it.is_settled() && *it != State::Staged).collect();
        self.open_purchases(tenant, seller, None, &states, limit).await
    }

    async fn open_purchases(
        &self,
        tenant: Option<&str>,
        seller: &str,
        account: Option<&str>,
        states: &[State],
        limit: usize,
    ) -> Result<Vec<OperationKey>, Error> {
        let sql = "select @.open_keys(row($1, $2, null, null, null, $3)::@.scope, $6, $7, $4, $5) limit $7";
        let states: Vec<_> = states.iter().map(|state| state.as_str()).collect();
        let (tenants, top, limit) = (tenant.map(|tenant| vec![tenant]), Uuid::max(), limit as i32);
        let params = [
            param(&tenants, Type::TEXT_ARRAY),
            param(&seller, Type::TEXT),
            param(&account, Type::TEXT),
            param(&Tool::PURCHASES, Type::TEXT_ARRAY),
            param(&states, Type::TEXT_ARRAY),
            param(&top, Type::UUID),
            param(&limit, Type::INT4),
        ];
        Ok(self.db.query(sql, &params).await?.iter().map(|row| OperationKey(row.get(0))).collect())
    }
}
