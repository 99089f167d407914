//! Media buys and their watches.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use tokio_postgres::{
    Row,
    types::{ToSql, Type},
};
use uuid::Uuid;

use super::{
    Database, Event, Job, Param, ReplayKey, Store, Write, param,
    records::{Record, records},
    snapshot::parse,
};
use crate::{
    Error,
    rules::{
        binding::Binding,
        ids::{MediaBuyId, OperationKey},
        media_buy::{BuyWriteKind, Facts},
        money::{Money, account_name},
        watch::Watch,
    },
};

const COLUMNS: &str = "m.*, @.binding_of(m.owner) as binding";

/// One media buy, as it is stored.
pub(crate) struct BuyRow {
    pub(crate) media_buy_id: MediaBuyId,
    /// The operation that bought it.
    pub(crate) owner: OperationKey,
    /// The owner's, which has the tenant, the account and the owner's id.
    pub(crate) binding: Binding,
    /// The digest of the URL that it was bought at.
    pub(crate) endpoint: Uuid,
    pub(crate) created_at: Timestamp,
    pub(crate) due_at: Option<Timestamp>,
    pub(crate) checked_at: Option<Timestamp>,
    pub(crate) version: i32,
    pub(crate) watch: Watch,
    /// What completed writes have said since the last check, oldest first.
    pub(crate) changes: Vec<Facts>,
}

/// Whose a media buy is, in the terms of [`BuyRow`].
pub(crate) struct Ownership {
    pub(crate) media_buy_id: MediaBuyId,
    pub(crate) owner: OperationKey,
    pub(crate) tenant: String,
    pub(crate) endpoint: Uuid,
}

/// A claimed watch after its check, whose `watch` has taken in all of its `changes`.
pub(crate) struct Checked {
    pub(crate) row: BuyRow,
    pub(crate) events: Vec<Event>,
    pub(crate) spend_growth: Option<Money>,
}

impl BuyRow {
    /// The latest that is known of it.
    pub(crate) fn facts(&self) -> Facts {
        self.watch.facts_after(&self.changes)
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let changes = row.get::<_, Option<Vec<&str>>>("changes").unwrap_or_default();
        Ok(Self {
            media_buy_id: row.get::<_, &str>("media_buy_id").into(),
            owner: OperationKey(row.get("owner")),
            binding: parse(row.get::<_, &str>("binding").as_bytes())?,
            endpoint: row.get("endpoint"),
            created_at: row.get("created_at"),
            due_at: row.get("due_at"),
            checked_at: row.get("checked_at"),
            version: row.get("version"),
            watch: parse(row.get::<_, &str>("document").as_bytes())?,
            changes: changes.into_iter().map(|change| parse(change.as_bytes())).collect::<Result<_, _>>()?,
        })
    }
}

/// A seller and its id for one buy.
pub(super) struct NamedBuy(String, String);

impl Job for NamedBuy {
    /// Every tenant's row.
    type Output = Vec<Row>;

    const COMMITS: bool = false;

    async fn run(db: &Database, names: &[Self]) -> Result<Vec<Vec<Row>>, Error> {
        let (sellers, ids): (Vec<_>, Vec<_>) = names.iter().map(|it| (it.0.as_str(), it.1.as_str())).unzip();
        let rows = named_buys(db, COLUMNS, &sellers, &ids).await?;
        let mut by_name = HashMap::<(&str, &str), Vec<Row>>::new();
        for row in &rows {
            by_name.entry((row.get("seller"), row.get("media_buy_id"))).or_default().push(row.clone());
        }
        Ok(sellers.into_iter().zip(ids).map(|name| by_name.get(&name).cloned().unwrap_or_default()).collect())
    }
}

async fn named_buys(db: &Database, columns: &str, sellers: &[&str], ids: &[&str]) -> Result<Vec<Row>, Error> {
    // PostgreSQL refuses a NUL in text, and nothing stored has one.
    let [sellers, ids] =
        [sellers, ids].map(|all| all.iter().filter(|it| !it.contains('\0')).collect::<Vec<_>>());
    let params = [param(&sellers, Type::TEXT_ARRAY), param(&ids, Type::TEXT_ARRAY)];
    db.query(&format!("select {columns} from @.read_media_buys($1, $2) m"), &params).await
}

/// The `buy_write[]` of a batch of commits.
pub(super) fn buy_records<'a>(writes: &[&'a Write]) -> Box<dyn ToSql + Send + Sync + 'a> {
    let mut buys: Vec<_> =
        writes.iter().flat_map(|write| write.buys.iter().map(move |buy| (*write, buy))).collect();
    // Every process locks in the same order.
    buys.sort_by_key(|(_, buy)| &buy.media_buy_id);
    records(buys, |(write, buy), row| {
        let kind = match buy.kind {
            BuyWriteKind::Own => "own",
            BuyWriteKind::Disown => "disown",
            BuyWriteKind::Update => "update",
        };
        put_buy(row, (write.key, &write.binding), (kind, &buy.media_buy_id), &buy.facts, write.watch_at);
        row.put(write.is_shared);
    })
}

/// A `buy_write[]` that updates one buy outside any operation's commit.
fn amendment<'a>(buy: &'a BuyRow, facts: &'a Facts, now: Timestamp) -> Box<dyn ToSql + Send + Sync + 'a> {
    records(vec![(buy, facts, now)], |(buy, facts, now), row| {
        put_buy(row, (buy.owner, &buy.binding), ("update", &buy.media_buy_id), facts, now);
        row.put(false);
    })
}

/// The fields of a `buy_write`, but for the last.
fn put_buy(
    row: &mut Record<'_>,
    (key, binding): (OperationKey, &Binding),
    (kind, id): (&str, &MediaBuyId),
    facts: &Facts,
    watch_at: Timestamp,
) {
    row.put(key.0).put(kind).put(id.as_str()).put(&binding.seller).put(&binding.tenant).put(binding.endpoint);
    row.put(watch_at).put(&facts.status).put(json(facts));
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("our own types have only string keys")
}

impl Store {
    /// The rows that a call of a function gives. One that only a newer release can read is an error in its place.
    async fn buys(&self, call: &str, params: &[Param<'_>]) -> Result<Vec<Result<BuyRow, Error>>, Error> {
        let rows = self.db.query(&format!("select {COLUMNS} from @.{call} m"), params).await?;
        Ok(rows.iter().map(BuyRow::read).collect())
    }

    /// Every tenant's row for one of a seller's ids, sharing a round trip with concurrent readers.
    pub(crate) async fn media_buy(&self, seller: &str, id: &str) -> Result<Vec<BuyRow>, Error> {
        self.named_buys.submit(NamedBuy(seller.into(), id.into())).await?.iter().map(BuyRow::read).collect()
    }

    /// The same for many ids.
    pub(crate) async fn media_buy_rows(&self, seller: &str, ids: &[&str]) -> Result<Vec<BuyRow>, Error> {
        named_buys(&self.db, COLUMNS, &[seller], ids).await?.iter().map(BuyRow::read).collect()
    }

    /// Only whose they are, which a readback asks about every buy in an account.
    pub(crate) async fn media_buy_owners(&self, seller: &str, ids: &[&str]) -> Result<Vec<Ownership>, Error> {
        let rows = named_buys(&self.db, "media_buy_id, owner, tenant, endpoint", &[seller], ids).await?;
        let read = |row: &Row| Ownership {
            media_buy_id: row.get::<_, String>(0).into(),
            owner: OperationKey(row.get(1)),
            tenant: row.get(2),
            endpoint: row.get(3),
        };
        Ok(rows.iter().map(read).collect())
    }

    /// Up to `limit` media buys that come after `before`, newest purchase first. No tenants means all.
    pub(crate) async fn list_media_buys(
        &self,
        tenants: Option<&[String]>,
        (seller, status): (Option<&str>, Option<&str>),
        before: (OperationKey, &str),
        limit: usize,
    ) -> Result<Vec<BuyRow>, Error> {
        let limit = limit as i32;
        let params = [
            param(&tenants, Type::TEXT_ARRAY),
            param(&seller, Type::TEXT),
            param(&status, Type::TEXT),
            param(&before.0.0, Type::UUID),
            param(&before.1, Type::TEXT),
            param(&limit, Type::INT4),
        ];
        self.buys("list_media_buys($1, $2, $3, $4, $5, $6)", &params).await?.into_iter().collect()
    }

    /// Adds to what is known of a buy, as a completed change does, and has its watch look now.
    pub(crate) async fn amend_media_buy(&self, buy: &BuyRow, facts: &Facts) -> Result<(), Error> {
        let buys = amendment(buy, facts, self.db.now().await?);
        self.db.query("select @.amend_media_buys($1)", &[(&*buys as _, Type::UNKNOWN)]).await.map(drop)
    }

    /// The same together with an event, unless `key` has been used. Says whether it had not.
    pub(crate) async fn record_notice(
        &self,
        buy: &BuyRow,
        facts: &Facts,
        event: &Event,
        key: ReplayKey,
    ) -> Result<bool, Error> {
        let buys = amendment(buy, facts, self.db.now().await?);
        let events = records(vec![event], |event, row| {
            row.put(&event.tenant)
                .put(&event.stream)
                .put(&event.id)
                .put(&event.kind)
                .put(&event.subject)
                .put(&event.body);
        });
        let params = [
            (&*buys as _, Type::UNKNOWN),
            (&*events as _, Type::UNKNOWN),
            param(&key.id, Type::UUID),
            param(&key.scope, Type::UUID),
            param(&key.expires_at, Type::TIMESTAMPTZ),
        ];
        Ok(self.db.query("select @.record_notice($1, $2, $3, $4, $5)", &params).await?[0].get(0))
    }

    /// Every tenant that has an operation.
    pub(crate) async fn tenants(&self) -> Result<Vec<String>, Error> {
        let sql = "select tenant from @.facets union select tenant from @.open_operations";
        Ok(self.db.query(sql, &[]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// The id of every account that a tenant has written to at a seller.
    pub(crate) async fn account_ids(&self, tenant: &str, seller: &str) -> Result<Vec<String>, Error> {
        let sql = "select account from @.facets where (tenant, seller) = ($1, $2) and account <> ''
                   union select account from @.open_operations where (tenant, seller) = ($1, $2) and account <> ''";
        let rows = self.db.query(sql, &[param(&tenant, Type::TEXT), param(&seller, Type::TEXT)]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Each tenant and seller that has a due watch, the longest waiting first.
    pub(crate) async fn sellers_with_watches(&self) -> Result<Vec<(String, String)>, Error> {
        let rows = self.db.query("select * from @.sellers_with_watches()", &[]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// A seller's longest due watches. What only a newer release can read is left to it.
    pub(crate) async fn due_watches(
        &self,
        tenant: &str,
        seller: &str,
        limit: i32,
    ) -> Result<Vec<BuyRow>, Error> {
        let params = [param(&tenant, Type::TEXT), param(&seller, Type::TEXT), param(&limit, Type::INT4)];
        Ok(self.buys("due_watches($1, $2, $3)", &params).await?.into_iter().flatten().collect())
    }

    /// Claims those of one tenant's and seller's watches that are still due and unchanged, or else renews their lease.
    pub(crate) async fn lease_watches(
        &self,
        rows: &[BuyRow],
        lease: Duration,
        claims: bool,
    ) -> Result<Vec<BuyRow>, Error> {
        let Some(first) = rows.first() else { return Ok(Vec::new()) };
        let (ids, versions): (Vec<_>, Vec<_>) =
            rows.iter().map(|row| (row.media_buy_id.as_str(), row.version)).unzip();
        let seconds = lease.as_secs_f64();
        let params = [
            param(&first.binding.tenant, Type::TEXT),
            param(&first.binding.seller, Type::TEXT),
            param(&ids, Type::TEXT_ARRAY),
            param(&versions, Type::INT4_ARRAY),
            param(&seconds, Type::FLOAT8),
            param(&claims, Type::BOOL),
        ];
        let call = "lease_watches($1, $2, $3, $4, make_interval(secs => $5), $6)";
        Ok(self.buys(call, &params).await?.into_iter().flatten().collect())
    }

    /// Commits, with their events, those of one tenant's and seller's checks that nobody else has claimed
    /// since, and returns their ids. A buy that a write changed meanwhile is due again by `soon`.
    pub(crate) async fn record_watches(
        &self,
        checks: &[Checked],
        soon: Option<Timestamp>,
    ) -> Result<Vec<String>, Error> {
        let Some(first) = checks.first() else { return Ok(Vec::new()) };
        let mut rows: Vec<_> = checks.iter().collect();
        rows.sort_by_key(|checked| &checked.row.media_buy_id);
        let rows = records(rows, |Checked { row: buy, spend_growth: growth, .. }, row| {
            row.put(buy.media_buy_id.as_str())
                .put(buy.owner.0)
                .put(buy.version)
                .put(buy.changes.len() as i32);
            row.put(buy.due_at)
                .put(buy.checked_at)
                .put(buy.watch.facts_after(&[]).status)
                .put(json(&buy.watch));
            row.put(account_name(buy.binding.account())).put(growth.map(|it| it.currency.to_string()));
            row.put(growth.map(|it| it.amount));
        });
        let events = checks.iter().flat_map(|it| it.events.iter().map(|event| (&it.row.media_buy_id, event)));
        let events = records(events.collect(), |(buy, event), row| {
            row.put(buy.as_str()).put(&event.id).put(&event.kind).put(&event.body);
        });
        let params = [
            param(&first.row.binding.tenant, Type::TEXT),
            param(&first.row.binding.seller, Type::TEXT),
            param(&soon, Type::TIMESTAMPTZ),
            (&*rows as _, Type::UNKNOWN),
            (&*events as _, Type::UNKNOWN),
        ];
        Ok(self.db.query("select @.record_watches($1, $2, $3, $4, $5)", &params).await?[0].get(0))
    }
}
