//! Totals of what was committed and spent, and the counts that limits are checked against.

use jiff::Timestamp;
use rust_decimal::Decimal;
use tokio_postgres::types::{ToSql, Type};
use uuid::Uuid;

use super::{
    Store, Within, Write, param,
    records::{Record, records},
};
use crate::{
    Currency, Error, Tenants,
    rules::{
        binding::Binding,
        ids::short_digest,
        money::{Cap, Charge, Usage, Window, account_name},
    },
};

/// One tenant's sums for one seller, account and currency.
pub(crate) struct Total {
    pub(crate) tenant: String,
    pub(crate) seller: String,
    pub(crate) account: String,
    pub(crate) currency: Currency,
    pub(crate) committed: Decimal,
    pub(crate) open: Decimal,
    pub(crate) spent: Decimal,
}

/// Room that a decision takes under one limit. Its commit checks that the room is there.
#[derive(Clone)]
pub(crate) struct Reservation {
    pub(crate) cap: Cap,
    pub(crate) amount: Decimal,
    /// Whether passing the cap refuses the decision.
    pub(crate) is_enforced: bool,
    /// What is used afterwards, if the decision carries the limit's warning.
    pub(crate) warns_of: Option<Decimal>,
}

type List<'a> = Box<dyn ToSql + Send + Sync + 'a>;

/// The `charge[]` of a batch of commits.
pub(super) fn charge_records<'a>(writes: &[&'a Write]) -> List<'a> {
    let charges = writes
        .iter()
        .flat_map(|w| w.charges.iter().map(|charge| (w.key.0, w.staged_at, &*w.binding, charge)));
    records(charges.collect(), |(key, at, binding, charge), row| put_charge(row, key, at, binding, charge))
}

pub(super) fn put_charge(
    row: &mut Record<'_>,
    key: Uuid,
    staged_at: Timestamp,
    binding: &Binding,
    charge: &Charge,
) {
    row.put(key)
        .put(staged_at)
        .put(&binding.tenant)
        .put(&binding.seller)
        .put(account_name(binding.paying_account()));
    row.put(&binding.principal).put(charge.currency.as_str()).put(charge.committed).put(charge.open);
}

/// The `reservation[]` of a batch of commits.
pub(super) fn reservation_records<'a>(writes: &[&'a Write]) -> List<'a> {
    let reservations = writes.iter().flat_map(|w| w.reservations.iter().map(|it| (w.key.0, it)));
    records(reservations.collect(), |(key, it), row| {
        it.cap.window.put(row.put(key));
        row.put(it.amount)
            .put(it.cap.amount)
            .put(it.cap.warn_at())
            .put(it.is_enforced)
            .put(it.warns_of.is_some());
    })
}

impl Window {
    /// The same in every process, whatever amounts its limits have.
    pub(crate) fn id(&self) -> Uuid {
        let Self { tenant, principal, seller, account, currency, starts, ends } = self;
        short_digest(&[serde_json::json!([tenant, principal, seller, account, currency, starts, ends])
            .to_string()
            .as_bytes()])
    }

    fn put(&self, row: &mut Record<'_>) {
        row.put(self.id()).put(&self.tenant).put(&self.principal).put(&self.seller).put(&self.account);
        row.put(self.currency.as_str()).put(self.starts).put(self.ends);
    }
}

impl Store {
    /// What each window holds, in their order. A host's transaction sees its own writes too.
    pub(crate) async fn limit_usage(
        &self,
        within: Within<'_, '_>,
        windows: Vec<&Window>,
    ) -> Result<Vec<Usage>, Error> {
        if windows.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<_> = windows.iter().map(|window| window.id()).collect();
        let (sql, windows) =
            ("select id, used, warned from @.limit_usage($1)", records(windows, Window::put));
        let params = [(&*windows as _, Type::UNKNOWN)];
        let rows = self.db.query_within(within, sql, &params).await?;
        let usage = |row: &tokio_postgres::Row| (row.get(0), Usage { used: row.get(1), warned: row.get(2) });
        let found: std::collections::HashMap<Uuid, _> = rows.iter().map(usage).collect();
        Ok(ids.iter().map(|id| found[id].clone()).collect())
    }

    /// The totals from one quarter of an hour up to another.
    pub(crate) async fn totals(
        &self,
        tenants: &Tenants,
        from: Timestamp,
        to: Timestamp,
    ) -> Result<Vec<Total>, Error> {
        let names = match tenants {
            Tenants::All => None,
            Tenants::Named(names) => Some(names),
        };
        let sql = r#"select * from @.money_report($1, $2, $3)
                     order by tenant collate "C", seller collate "C", account collate "C", currency"#;
        let params =
            [param(&names, Type::TEXT_ARRAY), param(&from, Type::TIMESTAMPTZ), param(&to, Type::TIMESTAMPTZ)];
        let total = |row: &tokio_postgres::Row| {
            let currency = row.get::<_, &str>("currency").parse();
            Ok(Total {
                tenant: row.get("tenant"),
                seller: row.get("seller"),
                account: row.get("account"),
                currency: currency.map_err(|_| Error::Unreadable("a total has no currency".into()))?,
                committed: row.get("committed"),
                open: row.get("open"),
                spent: row.get("spent"),
            })
        };
        self.db.query(sql, &params).await?.iter().map(total).collect()
    }

    /// Every tenant that has committed or spent anything.
    pub(crate) async fn tenants_with_totals(&self) -> Result<Vec<String>, Error> {
        let sql = "select tenant from @.money_locks union select tenant from @.new_totals";
        Ok(self.db.query(sql, &[]).await?.iter().map(|row| row.get(0)).collect())
    }
}
