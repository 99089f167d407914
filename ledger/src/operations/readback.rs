//! Readback: looking for a write in the seller's books. One scan of an account serves every purchase
//! that is in doubt there.

use std::{collections::HashSet, sync::Arc};

use adcp_ledger_protocol::{Failure, client::BuyQuery, json};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::{
    dispatch::{Reach, call_to_ask},
    scan::Seeker,
};
use crate::{
    Error,
    ledger::Ledger,
    rules::{
        binding::Binding,
        ids::{MediaBuyId, OperationKey},
        incoming::Incoming,
        listing,
        machine::{Finding, Input, Intent, Progress, Readback, Reason, Shown, State, Values},
        natural_key,
        redact::{self, Scrubber},
        snapshot::Snapshot,
    },
    sellers::{
        gate::{Call, Visit},
        peers::Peer,
    },
    store::Find,
};

/// The most operations that join a scan without having asked for it.
const MAX_BYSTANDERS: usize = 5000;

/// What a read that failed says about the chance of a later one.
pub(super) fn finding_of(failure: &Failure) -> Finding {
    match failure {
        Failure::NoSuchTool { .. } => Finding::Impossible,
        Failure::Refused { error, .. }
            if error.as_ref().is_some_and(|it| it.code() == "UNSUPPORTED_FEATURE") =>
        {
            Finding::Impossible
        }
        _ => Finding::Failed,
    }
}

/// The buy that the seller has named and is still deciding about, or that an adoption names. It is asked for by its id.
fn awaited_buy(snapshot: &Snapshot) -> Option<&MediaBuyId> {
    let open = snapshot.op.open()?;
    let is_awaited = snapshot.binding.adopted || matches!(open.progress, Progress::Unconfirmed { .. });
    open.named_buy.as_ref().filter(|_| is_awaited)
}

impl Ledger {
    /// `place` is dropped once the operation only waits for its account's shared scan.
    pub(crate) async fn read_back(&self, snapshot: Snapshot, place: impl Send) -> Result<(), Error> {
        if snapshot.op.intent != Intent::Purchase {
            return self.read_changed_buy(snapshot).await;
        }
        let Reach::Open(pass) = self.reach_anywhere(&snapshot, Call::Follow).await? else { return Ok(()) };
        let (key, binding, peer) = (snapshot.key, snapshot.binding.clone(), pass.peer.clone());
        drop(pass);
        let is_noted = snapshot.op.open().is_none_or(|open| open.obstacle == Some(Reason::SellerMoved));
        let snapshot = match binding.is_at(&peer.seller) || is_noted {
            true => snapshot,
            false => self.block(snapshot, Reason::SellerMoved, None, None).await?,
        };
        if let Some(buy) = awaited_buy(&snapshot).cloned() {
            let seeker = self.seeker(key, &binding, &peer).await;
            return self.scan(&binding, &peer, &[&buy], seeker?.into_iter().collect()).await;
        }
        drop((snapshot, place));
        let Some(turn) = peer.connection.scans.ask(binding.account_digest(), key).await else {
            return Ok(());
        };

        // Every epoch is read before the first page, so no miss can be older than the doubt that it answers.
        let mut keys = turn.askers.clone();
        keys.extend(self.store.purchases_in_doubt(&binding, MAX_BYSTANDERS).await?);
        let mut seekers = self.seekers(keys, &binding, &peer).await;
        seekers.retain(|seeker| awaited_buy(&seeker.snapshot).is_none());
        if !seekers.iter().any(|seeker| seeker.is_asking) {
            return Ok(());
        }
        let mut replaced = HashSet::new();
        for seeker in seekers.iter_mut().filter(|it| it.snapshot.op.state() == State::Staged) {
            let seen = self.store.surroundings(None, &seeker.snapshot, &[], false).await?;
            let places: Vec<_> =
                natural_key::replaced(&seen.around.holders, seeker.snapshot.op.key_place).collect();
            let holders = seen.around.holders.iter().zip(&seen.holders);
            seeker.replaces =
                holders.filter(|(holder, _)| places.contains(holder)).map(|(_, (key, _))| *key).collect();
            replaced.extend(seeker.replaces.iter().copied());
        }
        replaced.retain(|key| seekers.iter().all(|seeker| seeker.snapshot.key != *key));
        for key in replaced {
            seekers.extend(self.seeker(key, &binding, &peer).await?);
        }
        self.scan(&binding, &peer, &[], seekers).await
    }

    async fn seekers(&self, keys: HashSet<OperationKey>, binding: &Binding, peer: &Peer) -> Vec<Seeker> {
        let seekers = stream::iter(keys).map(|key| self.seeker(key, binding, peer)).buffer_unordered(64);
        seekers.filter_map(|seeker| std::future::ready(seeker.ok().flatten())).collect().await
    }

    /// A purchase joins a scan if it is on the same account, and would be read with the same credential.
    async fn seeker(
        &self,
        key: OperationKey,
        scanned: &Binding,
        peer: &Peer,
    ) -> Result<Option<Seeker>, Error> {
        let snapshot = self.store.load_to_consult(Find::Key(key), &scanned.tenant).await?;
        // A settled one is looked for on behalf of its replacement, whoever staged it.
        let is_read_alike = snapshot.op.is_settled()
            || (self.gate.authorize(Visit::of(&snapshot.binding, Call::Follow)).await)
                .is_ok_and(|own| Arc::ptr_eq(&own.connection, &peer.connection));
        let joins = snapshot.binding.account() == scanned.account()
            && snapshot.op.intent == Intent::Purchase
            && is_read_alike
            && snapshot.newer_state.is_none();
        Ok(joins.then(|| Seeker::new(snapshot, &peer.policy)))
    }

    /// Reads the buy that a write changes, and compares it with the request.
    async fn read_changed_buy(&self, snapshot: Snapshot) -> Result<(), Error> {
        let Reach::Open(pass) = self.reach(&snapshot, call_to_ask(&snapshot)).await? else { return Ok(()) };
        let mut snapshot = self.store.load(Find::Key(snapshot.key), false).await?;
        let (binding, seller) = (snapshot.binding.clone(), pass.peer.seller.clone());
        let Some(id) = binding.media_buy_id.clone() else { return Ok(()) };
        let (epoch, began_at) = (snapshot.op.agenda.epoch, self.store.db.now().await?);
        let query = BuyQuery { account: binding.account(), ids: &[&id], cursor: None };
        let call = pass.peer.connection.client.media_buys(query);
        let page = self.metrics.call(&binding.seller, "readback", pass.read(call)).await;
        drop(pass);
        crate::failpoint::crash("after-readback");
        self.store.consult_request(&mut snapshot).await?;

        let with = |finding| Incoming::new(Input::ReadBack(Readback { epoch, began_at, finding }));
        let incoming = match page {
            Ok(page) => {
                let evidence = Some(redact::evidence(page.raw.clone(), &seller));
                match page.buys.into_iter().find(|buy| buy["media_buy_id"] == id.as_str()) {
                    Some(mut buy) => {
                        let shown = listing::compare(
                            id,
                            &snapshot.parsed_request(),
                            &buy,
                            binding.packages.as_deref(),
                        );
                        Scrubber::for_message(&snapshot, Some(&seller), &page.raw).value(&mut buy);
                        Incoming { evidence, listed: vec![buy], ..with(Finding::Shown(shown)) }
                    }
                    None => {
                        let detail = Some("the seller did not list the media buy".into());
                        Incoming { evidence, detail, ..with(Finding::Failed) }
                    }
                }
            }
            Err(failure) => {
                let finding =
                    revision_in_conflict(&snapshot, id).map_or(finding_of(&failure), Finding::Shown);
                Incoming { detail: Some(snapshot.describe(&seller, &failure)), ..with(finding) }
            }
        };
        self.commit(snapshot, &incoming, (&seller).into()).await.map(drop)
    }
}

/// A seller that cannot be read may still have told a stop, in refusing it, which revision is current.
fn revision_in_conflict(snapshot: &Snapshot, media_buy_id: MediaBuyId) -> Option<Shown> {
    let error: Value =
        snapshot.op.error.as_ref().filter(|_| snapshot.op.state() == State::Staged)?.to_value();
    let revision = ["current_version", "current_revision"]
        .iter()
        .find_map(|name| json::whole_number(&error["details"][name]))?;
    Some(Shown { media_buy_id, values: Values::Unknown, is_running: true, revision: Some(revision) })
}
