//! Creating the schema, and carrying over what release 0.1 stored.

use adcp_ledger_protocol::Tool;
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    Admin, Error,
    rules::{
        intent,
        machine::{Intent, Operation, State},
        money::{Budget, Commitment, Currency},
        natural_key::KeyPlace,
        watch::Watch,
    },
    store::upgrade::{Converted, OldOperation},
};

/// How far an upgrade has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Progress {
    /// The operations converted so far, by this run and any earlier one.
    pub done: u64,
    /// How many there are.
    pub total: u64,
}

impl Admin<'_> {
    /// Creates or upgrades the schema, and returns how many migrations that took. `show` is called as stored
    /// operations are converted, which needs their ledger keys.
    ///
    /// It is safe to run twice or at once. If it is interrupted, the next run goes on from where it was.
    pub async fn migrate(self, show: impl FnMut(Progress) + Send) -> Result<usize, Error> {
        self.migrate_despite_keys(false, show).await
    }

    pub(super) async fn migrate_despite_keys(
        self,
        despite_keys: bool,
        mut show: impl FnMut(Progress) + Send,
    ) -> Result<usize, Error> {
        let store = &self.ledger.store;
        // A role that cannot alter the schema may still ask, when there is nothing to do.
        match store.db.check_schema(None).await {
            Ok(()) => return Ok(0),
            Err(too_new @ Error::Config(_)) => return Err(too_new),
            Err(_) => {}
        }
        let applied = store.db.migrate(despite_keys).await?;
        let (mut done, total) = store.upgrade_progress().await?;
        let convert = |old: OldOperation, buy: Option<&mut Watch>, now| {
            let seller = self.ledger.gate.authorizer.timings(&old.binding.tenant, &old.binding.seller);
            convert(old, buy, seller.and_then(|seller| seller.currency), now)
        };
        while let converted @ 1.. = store.upgrade_batch(convert).await? {
            done += converted;
            show(Progress { done, total });
        }
        // An interrupted migration counts for the run that finishes it.
        Ok(applied.max(usize::from(total > 0)))
    }
}

/// Everything that format 2 works out for an operation of format 1.
fn convert(
    old: OldOperation,
    mut buy: Option<&mut Watch>,
    currency: Option<Currency>,
    now: Timestamp,
) -> Result<Converted, Error> {
    let OldOperation { key, mut binding, document, mut secrets, request, result, .. } = old;
    // Format 1 kept a request's secrets with the operation's own, where pruning left them.
    if let (Some(secrets), None) = (secrets.as_mut(), &request) {
        secrets.in_request.clear();
    }
    let request: Value = request.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let intent = intent::of_request(binding.tool()?, &request, binding.media_buy_id.is_some());
    binding.stops = intent::stop_in(&request).filter(|_| binding.media_buy_id.is_some());
    let mut op = Operation::from_format_1(&document, intent, now)
        .map_err(|_| Error::Unreadable(format!("the document of {key} in format_1_states is damaged")))?;
    if intent == Intent::Purchase {
        let number = old.purchases_before;
        op.key_place = KeyPlace { number, after: old.follows_another.then_some(number - 1) };
    }
    if !request.is_null() {
        let result = result.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let mut unknown = Budget::default();
        let budget = buy.as_mut().map_or(&mut unknown, |buy| &mut buy.facts.budget);
        add_commitment(&mut op, binding.tool()?, (&request, &result), budget, currency);
    }
    let spent = buy.filter(|_| intent == Intent::Purchase).and_then(|buy| buy.take_spend_growth(currency));
    Ok(Converted { key, binding, op, secrets, spent })
}

/// Gives an operation the commitment that it would have had. Operations come in the order in which they
/// were staged, so `buy` is its buy's budget as the earlier ones left it.
fn add_commitment(
    op: &mut Operation,
    tool: &Tool,
    (request, result): (&Value, &Value),
    buy: &mut Budget,
    currency: Option<Currency>,
) {
    op.commitment = Commitment::of(tool, op.intent, request, buy, buy.currency.or(currency));
    if op.state() == State::Completed {
        let confirmed = op.share_of(Budget::confirmed(result));
        op.commitment.confirm(&confirmed);
        let budget = match op.intent {
            Intent::Purchase => confirmed.or(Budget::requested(request)).or(buy.clone()),
            _ => buy.changed(request, result),
        };
        // Its currency is the watch's to learn, as it was.
        *buy = Budget { currency: buy.currency, ..budget };
    }
    op.count_other_buys(|_| None);
}
