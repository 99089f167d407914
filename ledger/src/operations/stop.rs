//! Pausing or cancelling a media buy in one step. The ledger writes the request itself.

use std::{sync::Arc, time::Duration};

use adcp_ledger_protocol::Release;
use serde_json::json;
use uuid::Uuid;

use super::stage::Draft;
use crate::{
    Error,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{
        binding::Binding,
        ids::{MediaBuyId, short_digest},
        incoming::Incoming,
        line::Place,
        machine::{Action, Input, Intent, Reason, Stop, WantedStop},
        new_operation::NewOperation,
        parties::{Caller, Role},
        snapshot::Snapshot,
    },
    sellers::gate::{Call, Visit},
    store::Find,
};

/// The tools that can stop a buy, the newer first.
const TOOLS: [&str; 2] = ["control_media_buy", "update_media_buy"];
/// How long a stop waits for the seller's list of tools, before it goes by how the buy was made.
const TOOL_LIST_PATIENCE: Duration = Duration::from_millis(300);

impl Ledger {
    /// Pauses or cancels a media buy, by the tool that its seller speaks and at its current revision, and
    /// waits up to `patience` for the outcome. It goes ahead of every queue, limit and freeze.
    ///
    /// `id` may also be a purchase's. If that is still open, it is the operation returned, and its buy is
    /// stopped as soon as it exists.
    pub async fn stop(
        &self,
        caller: &Caller,
        seller: &str,
        id: &str,
        stop: Stop,
        patience: Duration,
    ) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let rows = self.store.media_buy(seller, id).await?;
        let (binding, buy) = match rows.into_iter().find(|row| row.binding.tenant == caller.tenant) {
            Some(row) => (Arc::new(row.binding), row.media_buy_id),
            None => {
                let purchase = self.store.load(Find::id(caller, id), false).await?;
                if purchase.binding.seller != seller || purchase.op.intent != Intent::Purchase {
                    return Err(Error::NotFound);
                }
                let named = purchase.op.claimed_buys.first().filter(|_| purchase.op.is_settled());
                let Some(buy) = purchase.media_buy_id().or(named) else {
                    self.gate
                        .authorize(Visit {
                            principal: &caller.principal,
                            ..Visit::of(&purchase.binding, Call::Stop)
                        })
                        .await?;
                    self.act(caller, purchase, "stop", Action::Stop(stop), None).await?;
                    return self.wait(caller, id, patience).await;
                };
                (purchase.binding.clone(), buy.clone())
            }
        };
        let id = format!("stop-{}", Uuid::now_v7().simple());
        let draft = self.draft_stop(caller, &id, &binding, &buy, WantedStop { stop, place: None }).await?;
        Ok(self.submit_draft(draft, patience, std::future::pending()).await?.operation)
    }

    /// Stages the stop that a settled operation wants, for each of its buys, as the principal that staged it.
    pub(super) async fn stage_wanted_stop(&self, snapshot: Snapshot) -> Result<(), Error> {
        let (Some(wanted), binding) = (snapshot.op.wanted_stop, &snapshot.binding) else { return Ok(()) };
        let caller = Caller::new(&binding.principal, &binding.tenant, Role::Buyer);
        let others: Vec<_> = snapshot.op.claimed_buys.iter().map(MediaBuyId::as_str).collect();
        let others = self.store.media_buy_owners(&binding.seller, &others).await?;
        let others = others.iter().filter(|row| row.owner == snapshot.key).map(|row| &row.media_buy_id);
        let mut ids = Vec::new();
        for buy in snapshot.media_buy_id().into_iter().chain(others) {
            // A second try comes to the same id, and so stages nothing more. Only a repeated stop is new each time.
            let occasion =
                wanted.place.map_or(wanted.stop as u32, |_| snapshot.op.agenda.epoch).to_be_bytes();
            let id = format!(
                "stop-{}",
                short_digest(&[snapshot.key.as_bytes(), buy.as_bytes(), &occasion]).simple()
            );
            let staged = match self.draft_stop(&caller, &id, binding, buy, wanted).await {
                Ok(draft) => self.submit_draft(draft, Duration::ZERO, std::future::pending()).await.map(drop),
                Err(error) => Err(error),
            };
            match staged {
                Ok(()) | Err(Error::Drift(_)) => ids.push(id.into()),
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => {
                    tracing::error!(operation = &*binding.id, %error, "cannot stop the media buy; trying on");
                    return self.block(snapshot.clone(), Reason::NotAuthorized, None, None).await.map(drop);
                }
            }
        }
        ids.dedup();
        let staged = Input::StopStaged { stop: wanted.stop, ids, others: snapshot.op.claimed_buys.len() };
        self.apply(snapshot, &Incoming::new(staged)).await.map(drop)
    }

    /// `about` is the binding of an operation on the buy, which has its account.
    async fn draft_stop(
        &self,
        caller: &Caller,
        id: &str,
        about: &Binding,
        buy: &MediaBuyId,
        wanted: WantedStop,
    ) -> Result<Draft, Error> {
        let peer = self
            .gate
            .authorize(Visit { principal: &caller.principal, ..Visit::of(about, Call::Stop) })
            .await?;
        let is_legacy = matches!(about.tool.as_str(), "create_media_buy" | "update_media_buy");
        let (usual, other) = if is_legacy { (TOOLS[1], TOOLS[0]) } else { (TOOLS[0], TOOLS[1]) };
        let is_offered = tokio::time::timeout(TOOL_LIST_PATIENCE, peer.connection.client.offers(usual)).await;
        let release: Release = peer.seller.endpoint.release;
        let lacks_it = release.tool(usual).is_none() || matches!(is_offered, Ok(Ok(Some(false))));
        let tool = if lacks_it && release.tool(other).is_some() { other } else { usual };

        let mut request = json!({ "media_buy_id": buy });
        request[if wanted.stop == Stop::Cancel { "canceled" } else { "paused" }] = true.into();
        if let Some(account) = about.account() {
            request["account"] = account.clone();
        }
        // Where the revision is optional, leaving it out is the one way never to be refused for it.
        if tool == TOOLS[0] {
            let known = self.known_buy(&caller.tenant, &peer.seller, buy).await?;
            request["revision"] = known.and_then(|buy| buy.facts.revision).unwrap_or(1).into();
        }
        let mut new = NewOperation::new(&about.seller, about.natural_key.as_str(), request);
        new.tool = Some(tool.into());
        let mut draft = self.draft_for(None, caller, id, new, Call::Stop).await?;
        let op = Arc::make_mut(&mut draft.frozen.snapshot.op);
        op.intent = Intent::Stop { stop: wanted.stop, is_ledgers: true };
        op.place = wanted.place.map(|number| Place { number, blocks: true });
        Ok(draft)
    }
}
