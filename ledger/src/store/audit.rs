//! Reading the totals and every operation that they were added up from, as of one moment.

use std::collections::HashMap;

use jiff::Timestamp;
use rust_decimal::Decimal;
use tokio_postgres::{IsolationLevel, Row, types::Type};
use uuid::Uuid;

use super::{Store, param};
use crate::{Error, rules::machine::Operation};

const PAGE: i64 = 5000;

/// A tenant, a seller, a currency and the start of a day in UTC.
pub(crate) type Book = (String, String, String, Timestamp);

/// What the stored totals say.
pub(crate) struct Totals {
    /// What is committed, and how much of that is open.
    pub(crate) books: HashMap<Book, [Decimal; 2]>,
    /// The tenants with a limit's counter, or a day's total, that is not the sum of its parts.
    pub(crate) inconsistent: Vec<String>,
}

impl Store {
    /// Shows each operation with its tenant and seller, and returns the totals of the same moment.
    pub(crate) async fn audit_totals(
        &self,
        mut show: impl FnMut(&str, &str, &Operation),
    ) -> Result<Totals, Error> {
        let mut connection = self.db.connection().await?;
        let builder = connection.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
        let transaction = builder.read_only(true).start().await?;
        let within = Some(&*transaction);
        for table in ["open_operations", "settlements"] {
            let sql = format!(
                "select key, tenant, seller, document from @.{table} where key > $1 order by key limit $2"
            );
            let mut after = Some(Uuid::nil());
            while let Some(key) = after {
                let params = [param(&key, Type::UUID), param(&PAGE, Type::INT8)];
                let rows = self.db.query_within(within, &sql, &params).await?;
                for row in &rows {
                    // One that cannot be read holds nothing here, and so shows as a difference.
                    if let Ok(op) = serde_json::from_str(row.get("document")) {
                        show(row.get("tenant"), row.get("seller"), &op);
                    }
                }
                after = rows.last().map(|row| row.get("key"));
            }
        }
        let sql =
            "select tenant, seller, currency, date_trunc('day', starts, 'UTC'), sum(committed), sum(open)
                   from (select tenant, seller, currency, starts, committed, open from @.totals where is_day
                         union all
                         select tenant, seller, currency, starts, committed, open from @.new_totals) t
                   group by 1, 2, 3, 4";
        let book = |row: &Row| ((row.get(0), row.get(1), row.get(2), row.get(3)), [row.get(4), row.get(5)]);
        let books = self.db.query_within(within, sql, &[]).await?.iter().map(book).collect();
        let sql = "select tenant from @.limit_counters c
                   where committed <> @.folded_in((id, tenant, principal, seller, account, currency, starts, ends))
                   union
                   select tenant from @.totals group by tenant, currency, date_trunc('day', starts, 'UTC')
                   having sum(case when is_day then committed else -committed end) <> 0";
        let inconsistent =
            self.db.query_within(within, sql, &[]).await?.iter().map(|row| row.get(0)).collect();
        transaction.commit().await?;
        Ok(Totals { books, inconsistent })
    }
}
