//! What people do to operations: check, cancel, approve, decline and resolve.

use adcp_ledger_protocol::client::BuyQuery;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Error,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{
        ids::{MediaBuyId, is_plain_text},
        incoming::Incoming,
        machine::{Action, Intent, Resolution, Verdict, Work},
        parties::{Caller, Role},
        snapshot::Snapshot,
    },
    sellers::gate::{Call, Visit},
    store::Find,
};

const MAX_NOTE_BYTES: usize = 4096;
/// How long `resolve` waits for the seller to say whose buy it names.
const SELLERS_SAY: std::time::Duration = std::time::Duration::from_secs(5);

/// What a reviewer found.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// The write happened. A purchase must name its media buy.
    Completed,
    /// The write did not happen. A purchase gives up its natural key, unless the seller has named a buy.
    Failed,
    /// The dispute has been dealt with.
    Reviewed,
}

/// A reviewer's conclusion.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Review {
    /// What they found.
    pub outcome: Outcome,
    /// How they know. The history keeps it.
    #[schema(min_length = 1, max_length = 4096)]
    pub note: String,
    /// With `completed`, the purchase's media buy, or the right one in place of a mistyped one. With `reviewed`, a buy that stands.
    #[serde(default)]
    pub media_buy_id: Option<String>,
    /// With `reviewed`, the `dispute_evidence` that they saw. It is refused if the seller has said more since.
    #[serde(default)]
    pub evidence: Option<String>,
    /// Frees the natural key of a purchase without effect, although the seller has named a buy for it.
    #[serde(default)]
    pub free_natural_key: Option<bool>,
}

impl Review {
    /// An outcome and a note, with nothing else.
    pub fn new(outcome: Outcome, note: impl Into<String>) -> Self {
        Self { outcome, note: note.into(), media_buy_id: None, evidence: None, free_natural_key: None }
    }

    /// The same, naming a media buy.
    pub fn with_media_buy(self, id: impl Into<String>) -> Self {
        Self { media_buy_id: Some(id.into()), ..self }
    }

    fn resolution(&self, snapshot: &Snapshot) -> Result<Resolution, Error> {
        let (buy, frees_key) = (self.media_buy_id.as_deref(), self.free_natural_key == Some(true));
        let (is_purchase, changed) = (snapshot.op.intent == Intent::Purchase, &snapshot.binding.media_buy_id);
        let wrong = |why: &str| Err(Error::invalid("/media_buy_id", why));
        match (self.outcome, buy) {
            (_, Some(buy)) if !is_plain_text(buy) => {
                wrong("must be 1 to 512 bytes, with no control character")
            }
            (Outcome::Failed, Some(_)) => wrong("cannot go with a write that did not happen"),
            (_, Some(buy)) if !is_purchase && changed.as_deref() != Some(buy) => {
                wrong("is not the media buy that this write changes")
            }
            (_, Some(_)) | (Outcome::Completed, _) if frees_key => {
                Err(Error::invalid("/free_natural_key", "cannot go with a buy that stands"))
            }
            (Outcome::Completed, None) if is_purchase => {
                wrong("must name the media buy of a completed purchase")
            }
            (Outcome::Completed, _) => {
                Ok(Resolution::Completed { media_buy_id: buy.map(Into::into).or(changed.clone()) })
            }
            (Outcome::Failed, None) => Ok(Resolution::Failed { frees_key }),
            (Outcome::Reviewed, _) => {
                let stands = buy.filter(|_| is_purchase).map(Into::into);
                Ok(Resolution::Reviewed { evidence: self.evidence.clone(), stands, frees_key })
            }
        }
    }
}

/// A person's note as the history keeps it. An empty one is none.
pub(crate) fn checked_note(note: Option<&str>) -> Result<Option<String>, Error> {
    match note.filter(|note| !note.trim().is_empty()) {
        Some(note) if note.len() > MAX_NOTE_BYTES => {
            Err(Error::invalid("/note", format!("must be text of at most {MAX_NOTE_BYTES} bytes")))
        }
        note => Ok(note.map(Into::into)),
    }
}

impl Ledger {
    /// Polls or reads back now, and returns the operation once the seller has answered. It never sends the write.
    pub async fn check(&self, caller: &Caller, id: &str) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let mut snapshot = self.store.load(Find::id(caller, id), false).await?;
        snapshot = self.act(caller, snapshot, "check", Action::Check, None).await?;
        let mut asked = Vec::new();
        while let (due, Some(work)) = self.fire_timers(snapshot.clone()).await?
            && matches!(work, Work::GetTask | Work::Poll | Work::ReadBack)
            && !asked.contains(&work)
        {
            asked.push(work);
            self.perform(due, work, ()).await?;
            snapshot = self.store.load(Find::Key(snapshot.key), false).await?;
        }
        Ok(snapshot.view())
    }

    /// Settles as `canceled` an operation that provably never ran.
    pub async fn cancel(&self, caller: &Caller, id: &str) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let snapshot = self.store.load(Find::id(caller, id), false).await?;
        let cancel = Action::Cancel { by_operator: caller.role == Role::Operator };
        Ok(self.act(caller, snapshot, "cancel", cancel, None).await?.view())
    }

    /// Lets a write go that waits for approval, and returns once its reply is recorded. The approver
    /// must be an operator other than the principal that staged it.
    pub async fn approve(
        &self,
        caller: &Caller,
        id: &str,
        note: Option<&str>,
    ) -> Result<OperationView, Error> {
        let snapshot = self.load_as_approver(caller, id).await?;
        let approved = self.act(caller, snapshot, "approve", Action::Approve, checked_note(note)?).await?;
        Ok(self.send_if_ready(approved).await?.view())
    }

    /// Settles such a write as `canceled`.
    pub async fn decline(
        &self,
        caller: &Caller,
        id: &str,
        note: Option<&str>,
    ) -> Result<OperationView, Error> {
        let snapshot = self.load_as_approver(caller, id).await?;
        Ok(self.act(caller, snapshot, "decline", Action::Decline, checked_note(note)?).await?.view())
    }

    /// Settles an operation by hand, corrects a mistyped media buy, or closes a dispute. It refuses what the
    /// ledger can tell is wrong. The history keeps who did, and the note.
    pub async fn resolve(&self, caller: &Caller, id: &str, review: Review) -> Result<OperationView, Error> {
        let snapshot = self.store.load(Find::id(caller, id), false).await?;
        caller.require(Role::Operator)?;
        let note =
            checked_note(Some(&review.note))?.ok_or_else(|| Error::invalid("/note", "must say why"))?;
        let resolution = review.resolution(&snapshot)?;
        if let Some(buy) = review.media_buy_id.as_deref().filter(|_| snapshot.op.intent == Intent::Purchase)
            && let Ok(Some(true)) =
                tokio::time::timeout(SELLERS_SAY, self.is_listed_as_anothers(&snapshot, buy.into())).await
        {
            let why = "the seller lists that media buy with another operation's marker";
            return Err(Error::Conflict { action: "resolve", id: id.into(), why });
        }
        Ok(self.act(caller, snapshot, "resolve", Action::Resolve(resolution), Some(note)).await?.view())
    }

    /// There is no answer if the seller cannot be asked, and then the reviewer's word stands.
    async fn is_listed_as_anothers(&self, snapshot: &Snapshot, buy: MediaBuyId) -> Option<bool> {
        let pass = self.gate.enter(Visit::of(&snapshot.binding, Call::Follow)).await.ok()?;
        let query = BuyQuery { account: snapshot.binding.account(), ids: &[&buy], cursor: None };
        let page = pass.read(pass.peer.connection.client.media_buys(query)).await.ok()?;
        let listed = page.buys.iter().find(|listed| listed["media_buy_id"] == buy.as_str())?;
        Some(snapshot.is_marked_for_another(&listed["context"]))
    }

    async fn load_as_approver(&self, caller: &Caller, id: &str) -> Result<Snapshot, Error> {
        let snapshot = self.store.load(Find::id(caller, id), false).await?;
        caller.require(Role::Operator)?;
        match snapshot.binding.principal == caller.principal {
            true => {
                Err(Error::Forbidden("the principal that staged a write cannot approve or decline it".into()))
            }
            false => Ok(snapshot),
        }
    }

    pub(super) async fn act(
        &self,
        caller: &Caller,
        snapshot: Snapshot,
        name: &'static str,
        action: Action,
        note: Option<String>,
    ) -> Result<Snapshot, Error> {
        let incoming = Incoming { detail: note, ..Incoming::action(&caller.principal, action) };
        let committed = self.apply(snapshot, &incoming).await?;
        match committed.verdict {
            Verdict::Declined(why) => {
                Err(Error::Conflict { action: name, id: committed.snapshot.binding.id.to_string(), why })
            }
            _ => Ok(committed.snapshot),
        }
    }
}
