//! Finding open operations, and claiming those that are due.

use std::time::Duration;

use adcp_ledger_protocol::Tool;
use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Store, param};
use crate::{Error, State, rules::binding::Binding};

/// The key, tenant and seller of an operation that has been claimed.
pub(crate) type Claimed = (Uuid, String, String);

fn claimed(row: &Row) -> Claimed {
    (row.get(0), row.get(1), row.get(2))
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
        let count = |n: usize| i32::try_from(n).unwrap_or(i32::MAX);
        let (lease, total, share, states) = (lease.as_secs_f64(), count(total), count(share), known_states());
        let (tenants, (sellers, counts)): (Vec<_>, (Vec<_>, Vec<_>)) =
            in_hand.iter().map(|(tenant, seller, n)| (*tenant, (*seller, count(*n)))).unzip();
        let params = [
            param(&lease, Type::FLOAT8),
            param(&total, Type::INT4),
            param(&share, Type::INT4),
            param(&states, Type::TEXT_ARRAY),
            param(&tenants, Type::TEXT_ARRAY),
            param(&sellers, Type::TEXT_ARRAY),
            param(&counts, Type::INT4_ARRAY),
        ];
        let sql = "select * from @.claim_operations(make_interval(secs => $1), $2, $3, $4, $5, $6, $7)";
        Ok(self.db.query(sql, &params).await?.iter().map(claimed).collect())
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
    pub(crate) async fn postpone(&self, key: Uuid, version: i32) -> Result<(), Error> {
        let sql = "with unsettled as (
                       update @.open_operations set due_at = now() + interval '1 second' where key = $1 and version = $2)
                   update @.settlements set due_at = now() + interval '1 second' where key = $1 and version = $2";
        self.db.query(sql, &[param(&key, Type::UUID), param(&version, Type::INT4)]).await.map(drop)
    }

    /// The next thousand open operations, in the order of their keys.
    pub(crate) async fn open_keys_after(&self, after: Uuid) -> Result<Vec<Uuid>, Error> {
        let sql = "select key from @.open_operations where key > $1 order by key limit 1000";
        Ok(self.db.query(sql, &[param(&after, Type::UUID)]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Up to `limit` open purchases of this tenant, at this seller and under this account id, that are in one of `states`.
    pub(crate) async fn open_purchases(
        &self,
        like: &Binding,
        states: &[State],
        limit: i32,
    ) -> Result<Vec<Uuid>, Error> {
        let sql = "select k from unnest($4) tool, unnest($5) state,
                   @.open_keys(row(array[$1], $2, tool, state, null, $3)::@.scope, $6, $7) k limit $7";
        let states: Vec<_> = states.iter().map(|state| state.as_str()).collect();
        let (account, top) = (like.account_id(), Uuid::max());
        let params = [
            param(&like.tenant, Type::TEXT),
            param(&like.seller, Type::TEXT),
            param(&account, Type::TEXT),
            param(&Tool::PURCHASES, Type::TEXT_ARRAY),
            param(&states, Type::TEXT_ARRAY),
            param(&top, Type::UUID),
            param(&limit, Type::INT4),
        ];
        Ok(self.db.query(sql, &params).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Whether a purchase other than `key` has settled on this media buy.
    pub(crate) async fn is_bought_by_another(
        &self,
        key: Uuid,
        binding: &Binding,
        media_buy_id: &str,
    ) -> Result<bool, Error> {
        let sql =
            "select from @.settlements where media_buy_id = $1 and (tenant, seller) = ($2, $3) and key <> $4
                   and tool = any ($5) limit 1";
        let params = [
            param(&media_buy_id, Type::TEXT),
            param(&binding.tenant, Type::TEXT),
            param(&binding.seller, Type::TEXT),
            param(&key, Type::UUID),
            param(&Tool::PURCHASES, Type::TEXT_ARRAY),
        ];
        Ok(!self.db.query(sql, &params).await?.is_empty())
    }
}
