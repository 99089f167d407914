//! Reading the operations of format 1, and storing them in format 2.

use std::collections::HashMap;

use jiff::Timestamp;
use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Store, money::put_charge, param, records::records, snapshot::parse, staging::without_columns};
use crate::{
    Error,
    rules::{
        binding::{Binding, Secrets},
        json::to_json,
        machine::{Intent, Operation},
        money::{Money, account_name},
        natural_key::fold,
        watch::Watch,
    },
};

const BATCH_ROWS: i64 = 2000;
const BATCH_BYTES: i64 = 16 << 20;

/// An operation as format 1 stored it.
pub(crate) struct OldOperation {
    pub(crate) key: Uuid,
    pub(crate) binding: Binding,
    pub(crate) document: String,
    /// Whether an earlier purchase passed its natural key on to it.
    pub(crate) follows_another: bool,
    /// How many purchases were staged before it under its natural key, in any spelling.
    pub(crate) purchases_before: i32,
    /// These three are missing if they were pruned, or cannot be opened.
    pub(crate) secrets: Option<Secrets>,
    pub(crate) request: Option<Vec<u8>>,
    pub(crate) result: Option<Vec<u8>>,
}

/// What format 2 holds differently. It is stored as the SQL type `converted`.
pub(crate) struct Converted {
    pub(crate) key: Uuid,
    pub(crate) binding: Binding,
    pub(crate) op: Operation,
    /// None keeps the sealed value as it is.
    pub(crate) secrets: Option<Secrets>,
    /// What its buy has spent, unless that is counted already.
    pub(crate) spent: Option<Money>,
}

impl Store {
    /// How many operations have been converted, and how many there are in all.
    pub(crate) async fn upgrade_progress(&self) -> Result<(u64, u64), Error> {
        let mut connection = self.db.connection().await?;
        let transaction = self.db.begin_migrating(&mut connection).await?;
        if !self.db.is_upgrading(&transaction).await? {
            return Ok((0, 0));
        }
        let sql = "select (select count(*) from operations), (select count(*) from format_1_operations)";
        let row = transaction.query_typed(sql, &[]).await?.swap_remove(0);
        Ok((row.get::<_, i64>(0).unsigned_abs(), row.get::<_, i64>(1).unsigned_abs()))
    }

    /// Converts the next operations in one transaction, and returns how many. When none is left, it drops
    /// format 1's tables, which opens the schema for use.
    pub(crate) async fn upgrade_batch(
        &self,
        convert: impl Fn(OldOperation, Option<&mut Watch>, Timestamp) -> Result<Converted, Error>,
    ) -> Result<u64, Error> {
        let mut connection = self.db.connection().await?;
        let transaction = self.db.begin_migrating(&mut connection).await?;
        if !self.db.is_upgrading(&transaction).await? {
            return Ok(0);
        }
        // The new tables grow faster than their statistics.
        transaction.batch_execute("set local enable_seqscan = off; set local jit = off").await?;
        // Batches are stored in the order of their keys, so the last key stored is where to go on from.
        let sql = "select * from (
                       select *, sum(size) over (order by key rows unbounded preceding) - size as before
                       from (select o.key, o.binding, o.follows, o.secrets, o.request, s.document, s.result, s.media_buy_id,
                                    coalesce(length(o.request), 0) + coalesce(length(s.result), 0) as size
                             from format_1_operations o, lateral (select * from format_1_states s where s.key = o.key offset 0) s
                             where o.key > coalesce((select key from operations order by key desc limit 1), $3)
                             order by o.key limit $1) page) page
                   where before < $2";
        let start = Uuid::nil();
        let params =
            [param(&BATCH_ROWS, Type::INT8), param(&BATCH_BYTES, Type::INT8), param(&start, Type::UUID)];
        let rows = transaction.query_typed(sql, &params).await?;
        let old: Vec<_> = rows.iter().map(|row| self.old_operation(row)).collect::<Result<_, _>>()?;
        let keys: Vec<_> = old.iter().map(|it| fold(&it.binding.natural_key)).collect();
        let sql = "select tenant, seller, folded_key, max(key_place) + 1 from operations
                   where folded_key = any ($1) and key_place is not null group by 1, 2, 3";
        let counted = transaction.query_typed(sql, &[param(&keys, Type::TEXT_ARRAY)]).await?;
        let mut purchases: HashMap<[String; 3], i32> =
            counted.iter().map(|row| ([row.get(0), row.get(1), row.get(2)], row.get(3))).collect();
        let now = transaction.query_typed("select now()", &[]).await?[0].get(0);
        let ids: Vec<Option<String>> = rows.iter().map(|row| row.get("media_buy_id")).collect();
        let sql =
            "select tenant, seller, media_buy_id, document from media_buys where media_buy_id = any ($1)";
        let mut buys: HashMap<[String; 3], Watch> = HashMap::new();
        for row in transaction.query_typed(sql, &[param(&ids, Type::TEXT_ARRAY)]).await? {
            buys.insert([row.get(0), row.get(1), row.get(2)], parse(row.get::<_, &str>(3).as_bytes())?);
        }
        let mut batch = Vec::new();
        for ((old, key), id) in old.into_iter().zip(keys).zip(ids) {
            let buy =
                id.and_then(|id| buys.get_mut(&[old.binding.tenant.clone(), old.binding.seller.clone(), id]));
            let count =
                purchases.entry([old.binding.tenant.clone(), old.binding.seller.clone(), key]).or_default();
            let converted = convert(OldOperation { purchases_before: *count, ..old }, buy, now)?;
            *count += i32::from(converted.op.intent == Intent::Purchase);
            batch.push(converted);
        }
        if batch.is_empty() {
            transaction.batch_execute("select finish_upgrade()").await?;
        } else {
            let charges = batch.iter().filter_map(|it| Some((it, it.op.charge()?)));
            let charges = records(charges.collect(), |(it, charge), row| {
                put_charge(row, it.key, it.op.created_at, &it.binding, &charge);
            });
            let spend = batch.iter().filter_map(|it| Some((&it.binding, it.op.media_buy_id()?, it.spent?)));
            let spend = records(spend.collect(), |(binding, buy, spent), row| {
                row.put(&binding.tenant)
                    .put(&binding.seller)
                    .put(buy.as_str())
                    .put(account_name(binding.account()));
                row.put(spent.currency.as_str()).put(spent.amount);
            });
            let buys = records(buys.iter().collect(), |([tenant, seller, id], watch), row| {
                row.put(tenant).put(seller).put(id).put(to_json(watch));
            });
            let params = [&charges, &spend, &buys].map(|list| (&**list as _, Type::UNKNOWN));
            transaction.query_typed("select upgrade_money($1, $2, $3)", &params).await?;
            let batch = records(batch.iter().map(|it| (self, it)).collect(), |(store, it), row| {
                let seal =
                    |column, json: String| store.vault.seal(it.key.as_bytes(), column, json.as_bytes());
                let in_request = it.secrets.as_ref().map(|all| &all.in_request).filter(|all| !all.is_empty());
                row.put(it.key).put(&it.binding.principal).put(it.binding.account_id());
                row.put(without_columns(&it.binding))
                    .put(to_json(&it.op))
                    .put(it.op.reason().map(|reason| reason.code()))
                    .put(fold(&it.binding.natural_key));
                row.put((it.op.intent == Intent::Purchase).then_some(it.op.key_place.number));
                row.put(it.op.intent.is_stop()).put(it.binding.lines().first().copied());
                row.put(it.op.place.filter(|place| place.blocks).map(|place| place.number));
                row.put(super::search::new_names(&it.binding, None, &it.op));
                row.put(it.secrets.as_ref().map(|secrets| seal("secrets", to_json(secrets))));
                row.put(in_request.map(|all| seal("request_secrets", to_json(all))));
            });
            transaction.query_typed("select upgrade_operations($1)", &[(&*batch, Type::UNKNOWN)]).await?;
        }
        transaction.commit().await?;
        Ok(rows.len() as u64)
    }

    fn old_operation(&self, row: &Row) -> Result<OldOperation, Error> {
        let key: Uuid = row.get("key");
        let open = |column: &str| {
            let opened = self.vault.open(key.as_bytes(), column, row.get::<_, Option<&[u8]>>(column)?);
            opened.inspect_err(|error| tracing::warn!(%key, %error, "it is carried over as it is")).ok()
        };
        let damaged =
            |_| Error::Unreadable(format!("the binding of {key} in format_1_operations is damaged"));
        Ok(OldOperation {
            key,
            binding: parse(row.get::<_, &str>("binding").as_bytes()).map_err(damaged)?,
            document: row.get("document"),
            follows_another: row.get::<_, Option<Uuid>>("follows").is_some_and(|key| !key.is_nil()),
            purchases_before: 0,
            secrets: open("secrets").and_then(|json| parse(&json).ok()),
            request: open("request"),
            result: open("result"),
        })
    }
}
