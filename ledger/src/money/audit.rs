//! The check that the totals are the sum of what the operations hold.

use std::collections::HashMap;

use jiff::Timestamp;
use rust_decimal::Decimal;

use super::Finances;
use crate::{Error, rules::machine::Operation};

const SECONDS_A_DAY: i64 = 86_400;

impl Finances<'_> {
    /// Describes each total that differs from what its operations hold.
    pub(crate) async fn differences(self) -> Result<Vec<String>, Error> {
        let mut held = HashMap::<_, [Decimal; 2]>::new();
        let add = |tenant: &str, seller: &str, op: &Operation| {
            let Some(charge) = op.charge() else { return };
            let day = Timestamp::from_second(op.created_at.as_second() / SECONDS_A_DAY * SECONDS_A_DAY);
            let book =
                (tenant.to_owned(), seller.to_owned(), charge.currency.to_string(), day.unwrap_or_default());
            let [committed, open] = held.entry(book).or_default();
            (*committed, *open) =
                (committed.saturating_add(charge.committed), open.saturating_add(charge.open));
        };
        let mut totals = self.0.store.audit_totals(add).await?;
        for book in held.keys() {
            totals.books.entry(book.clone()).or_default();
        }
        let mut differences: Vec<_> =
            totals.inconsistent.iter().map(|tenant| format!("{tenant}'s sums disagree")).collect();
        for (book, [committed, open]) in totals.books {
            let [held, held_open] = held.get(&book).copied().unwrap_or_default();
            if (committed, open) != (held, held_open) {
                let (tenant, seller, currency, day) = book;
                differences.push(format!(
                    "{tenant} at {seller} on {} counts {committed} {currency} ({open} open), and its operations hold \
                     {held} ({held_open} open)",
                    day.strftime("%F")
                ));
            }
        }
        differences.sort_unstable();
        Ok(differences)
    }
}
