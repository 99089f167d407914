//! What reconciling takes into the ledger: a listed buy that has no record, and a budget that has risen.

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};
use uuid::Uuid;

use super::findings::{Adoption, Difference, Reconcile, Reconciled};
use crate::{
    Caller, Error, Ledger, Money,
    operations::stage::Draft,
    rules::{
        adoption::{self, Marker},
        ids::{OperationKey, short_digest},
        incoming::Incoming,
        machine::{Action, Finding, Input, Intent, Readback, Shown, Standing, State, Values},
        matching::{Listed, Purchase},
        media_buy::Facts,
        redact::{self, Scrubber},
        request::Setting,
        snapshot::Snapshot,
    },
    sellers::peers::Peer,
    store::{Find, media_buys::BuyRow},
};

/// How many adoptions share their commits.
const AT_ONCE: usize = 50;
pub(super) const WHOSE_IS_UNKNOWN: &str = "tenants share this seller, and nothing says whose it is";
pub(super) const MAY_BE_LOST: &str = "it may be an order that the backup lacks, and has no marker to say which: adopt it under that order's natural key";

/// One tenant's look at one page of a seller's list.
#[derive(Clone, Copy)]
pub(super) struct Adopter<'a> {
    pub(super) ledger: &'a Ledger,
    pub(super) caller: &'a Caller,
    pub(super) request: &'a Reconcile,
    pub(super) peer: &'a Peer,
    /// After a restore, at a seller that lists no markers: the earliest that an order which was lost can have been bought.
    pub(super) lost_since: Option<Timestamp>,
}

/// A listed buy that has no record.
pub(super) struct Stranger {
    pub(super) buy: Value,
    pub(super) listed: Listed,
    pub(super) account: Option<Value>,
}

impl Adopter<'_> {
    /// What there is to say about each of these buys, once those that may be adopted have been.
    pub(super) async fn take_in(self, mut strangers: Vec<Stranger>) -> Result<Vec<Reconciled>, Error> {
        // An order that the seller turned down was never a buy.
        strangers.retain(|it| !matches!(it.listed.standing, Standing::Rejected | Standing::Canceled));
        let needs_them =
            self.request.adopt == Adoption::All && strangers.iter().any(|it| it.listed.marker.is_none());
        let open = match needs_them {
            true => self.ledger.open_purchases(&self.caller.tenant, self.peer).await?,
            false => Some(Vec::new()),
        };
        let open = open.as_deref();
        let findings: Vec<_> = strangers.into_iter().map(|stranger| self.consider(stranger, open)).collect();
        stream::iter(findings)
            .buffered(AT_ONCE)
            .try_filter_map(|finding| std::future::ready(Ok(finding)))
            .try_collect()
            .await
    }

    async fn consider(
        self,
        stranger: Stranger,
        open: Option<&[Purchase]>,
    ) -> Result<Option<Reconciled>, Error> {
        let (marker, listed, tenant) = (Marker::of(&stranger.buy), &stranger.listed, &self.caller.tenant);
        let by_key = match listed.marker {
            Some(key) => self.load(Find::Key(key)).await?,
            None => None,
        };
        let owner = by_key.as_ref().map(|it| &it.binding.tenant).or(marker.tenant.as_ref());
        let is_shared = self.peer.seller.is_shared && !self.request.is_sole_tenant;
        let is_anothers = owner.is_some_and(|owner| owner != tenant);
        if (is_anothers && is_shared)
            || by_key.as_ref().is_some_and(|it| adoption::accounts_for(it, &listed.id))
        {
            return Ok(None);
        }
        let could_be_it = |purchase: &Purchase| purchase.tie(listed).is_some();
        let obstacle = match listed.marker {
            _ if is_anothers => Some("its marker names another tenant"),
            _ if is_shared && owner.is_none() => Some(WHOSE_IS_UNKNOWN),
            None if self.lost_since.is_some_and(|since| listed.may_be_newer_than(since)) => Some(MAY_BE_LOST),
            // With an owner it could no longer be found as that purchase's, which would then be sent again.
            None if open.is_none_or(|open| open.iter().any(could_be_it)) => {
                Some("it may be the buy of a purchase that is still open")
            }
            _ => None,
        };
        let mut difference = self.difference(&stranger, &marker);
        let is_wanted = match self.request.adopt {
            Adoption::Nothing => false,
            Adoption::Marked => listed.marker.is_some(),
            Adoption::All => true,
        };
        if !is_wanted || obstacle.is_some() {
            return Ok(Some(Reconciled::Unknown(Difference {
                note: obstacle.map(Into::into),
                ..difference
            })));
        }
        let operation = match self.adopt(&stranger, &marker, by_key).await {
            Ok(operation) => operation,
            Err(error @ (Error::Conflict { .. } | Error::Drift(_))) => {
                return Ok(Some(Reconciled::Unknown(Difference {
                    note: Some(error.to_string()),
                    ..difference
                })));
            }
            Err(error) => return Err(error),
        };
        difference.operation_id = Some(operation.binding.id.to_string());
        difference.natural_key = Some(operation.binding.natural_key.to_string());
        difference.note = operation.op.is_disputed().then(|| "the operation is now disputed".into());
        let is_taken =
            adoption::accounts_for(&operation, &listed.id) || operation.op.claimed_buys.contains(&listed.id);
        Ok(Some(match is_taken {
            true => Reconciled::Adopted(difference),
            false => Reconciled::Unknown(Difference {
                note: Some(format!("the operation is {}", operation.op.shown_state())),
                ..difference
            }),
        }))
    }

    /// Gives the buy to the purchase that its marker names, which is made first if the ledger has lost it.
    async fn adopt(
        self,
        stranger: &Stranger,
        marker: &Marker,
        by_key: Option<Snapshot>,
    ) -> Result<Snapshot, Error> {
        let (seller, listed) = (&self.request.seller, &stranger.listed);
        let key = adoption::key_of(listed).filter(|_| by_key.is_none());
        if let Some(own) =
            by_key.filter(|it| it.op.intent == Intent::Purchase && it.binding.seller == *seller)
        {
            return self.show(own, stranger).await;
        }
        let by_id = match &marker.id {
            Some(id) => self.load(Find::id(self.caller, id)).await?,
            None => None,
        };
        let id = match (by_id, &marker.id) {
            (Some(repeat), _) if marker.is_repeated_by(seller, &repeat) => {
                return self.show(repeat, stranger).await;
            }
            (None, Some(id)) => id.to_string(),
            _ => adoption::id_for(seller, listed),
        };
        let setting = self.setting(&id, key, stranger.account.as_ref()).await?;
        let draft =
            Draft { frozen: adoption::adopt(&stranger.buy, listed, setting), peer: self.peer.clone() };
        self.show(self.ledger.store_new(None, draft, None).await?.snapshot, stranger).await
    }

    /// Counts what a buy's budget has risen by at the seller, as a change that was made elsewhere.
    pub(super) async fn adopt_rise(self, row: &BuyRow, listed: &Facts) -> Result<(), Error> {
        let (seller, buy) = (&self.peer.seller, &row.media_buy_id);
        let currency = row.facts().budget.currency.or(seller.currency);
        let totals = listed.budget.money(currency).zip(row.watch.ordered_after(&row.changes));
        let Some((total, ordered)) = totals.filter(|(total, ordered)| total.amount > *ordered) else {
            return Ok(());
        };
        let name = format!("{} {buy} {ordered} {total}", seller.id);
        let id = format!("adopted-{}", short_digest(&[name.as_bytes()]).simple());
        let setting = self.setting(&id, None, row.binding.account()).await?;
        let (began_at, rise) = (setting.now, Money::new(total.amount - ordered, total.currency));
        let draft =
            Draft { frozen: adoption::adopt_rise(&row.binding, buy, rise, setting), peer: self.peer.clone() };
        let change = self.ledger.store_new(None, draft, None).await?.snapshot;
        let shown =
            Shown { media_buy_id: buy.clone(), values: Values::Shown, is_running: false, revision: None };
        let readback = Readback { epoch: change.op.agenda.epoch, began_at, finding: Finding::Shown(shown) };
        let incoming = Incoming {
            actor: Some(self.caller.principal.clone()),
            ..Incoming::new(Input::ReadBack(readback))
        };
        self.ledger.commit(change, &incoming, seller.into()).await.map(drop)
    }

    async fn setting<'a>(
        &'a self,
        id: &'a str,
        key: Option<OperationKey>,
        account: Option<&Value>,
    ) -> Result<Setting<'a>, Error> {
        Ok(Setting {
            key: key.unwrap_or_else(|| OperationKey(Uuid::now_v7())),
            seed: rand::random(),
            request_key: Uuid::nil(),
            caller: self.caller,
            id,
            seller: &self.peer.seller,
            accounts: vec![account.cloned().unwrap_or_default()],
            buys_account: None,
            packages: None,
            public_url: None,
            now: self.ledger.store.db.now().await?,
        })
    }

    /// Tells a purchase that a readback has found its buy.
    async fn show(
        self,
        mut purchase: Snapshot,
        Stranger { buy, listed, .. }: &Stranger,
    ) -> Result<Snapshot, Error> {
        let (ledger, seller) = (self.ledger, &self.peer.seller);
        // The buy proves that it was sent in a past that the ledger has lost.
        if purchase.op.state() == State::Staged {
            purchase = ledger.apply(purchase, &Incoming::new(Input::Acted(Action::Restored))).await?.snapshot;
        }
        let (evidence, mut buy) = (json!({ "media_buys": [buy] }).to_string(), buy.clone());
        Scrubber::for_message(&purchase, Some(seller), evidence.as_bytes()).value(&mut buy);
        let finding = Finding::Found(vec![(listed.id.clone(), listed.standing)]);
        let readback =
            Readback { epoch: purchase.op.agenda.epoch, began_at: ledger.store.db.now().await?, finding };
        let incoming = Incoming {
            actor: Some(self.caller.principal.clone()),
            evidence: Some(redact::evidence(evidence.into(), seller)),
            listed: vec![buy],
            ..Incoming::new(Input::ReadBack(readback))
        };
        Ok(ledger.commit(purchase, &incoming, seller.into()).await?.snapshot)
    }

    async fn load(self, find: Find) -> Result<Option<Snapshot>, Error> {
        self.ledger.store.load_within(None, find, false).await
    }

    fn difference(self, stranger: &Stranger, marker: &Marker) -> Difference {
        let facts = Facts::of_listing(&stranger.buy);
        Difference {
            tenant: self.caller.tenant.clone(),
            seller: self.request.seller.clone(),
            media_buy_id: stranger.listed.id.to_string(),
            account: stranger.account.clone(),
            status: facts.status,
            operation_id: marker.id.as_ref().map(ToString::to_string),
            natural_key: marker.natural_key.as_ref().map(ToString::to_string),
            ledger_budget: None,
            seller_budget: facts.budget.total,
            currency: facts.budget.currency,
            note: None,
        }
    }
}
