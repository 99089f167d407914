//! Who said what, when, in which bytes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use crate::{Caller, Error, Queries, store::Find};

/// How many bytes of sellers' messages one history shows.
const SHOWN_BYTES: usize = 1 << 20;

/// One attempt, observation or action.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct HistoryItem {
    /// The operation's version after it. Items with one version were committed together.
    pub version: i32,
    /// When, by the database's clock.
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// `staged`, `attempt`, `observation`, `timer`, `action`, `settlement` or `dispute`.
    pub kind: String,
    /// What happened.
    pub note: String,
    /// `caller`, or one of the sources of an outcome.
    pub source: String,
    /// The operation's state afterwards.
    pub state: String,
    /// The principal who acted, or the key that signed.
    pub actor: Option<String>,
    /// A reviewer's note, or why a seller's word could not be taken as it was.
    pub detail: Option<String>,
    /// The status on the seller's envelope.
    pub label: Option<String>,
    /// The seller's message without its secrets. The exact bytes stay sealed. A message that would
    /// take the history's past 1 MiB is left out.
    pub evidence: Option<Value>,
    /// SHA-256 of those exact bytes, as hex.
    pub evidence_sha256: Option<String>,
}

impl Queries<'_> {
    /// An operation's history, oldest first.
    pub async fn history(self, caller: &Caller, id: &str) -> Result<Vec<HistoryItem>, Error> {
        let (snapshot, _room) = self.ledger.store.load_to_show(Find::id(caller, id), &caller.tenant).await?;
        let (mut items, mut room) = (Vec::new(), SHOWN_BYTES);
        for part in self.ledger.store.history(&snapshot).await? {
            let mut evidence = self.ledger.store.evidence(&snapshot, &part).await?;
            let (version, at, stored) = (part.version, part.at, part.entries);
            let mut detail = stored.detail;
            for (kind, note) in stored.notes {
                let evidence = evidence.take();
                let shown = evidence.as_ref().filter(|bytes| bytes.len() <= room);
                room -= shown.map_or(0, Vec::len);
                items.push(HistoryItem {
                    version,
                    at,
                    // A first attempt can share its caller's staging commit.
                    source: if kind == "attempt" { "ledger".into() } else { stored.source.to_string() },
                    kind: kind.into(),
                    note: note.into(),
                    state: stored.state.to_string(),
                    actor: stored.actor.as_deref().map(Into::into),
                    detail: detail.take().map(Into::into),
                    label: stored.label.as_deref().map(Into::into),
                    evidence_sha256: evidence.as_ref().map(|bytes| hex::encode(Sha256::digest(bytes))),
                    evidence: shown.map(|bytes| snapshot.redacted(bytes)),
                });
            }
        }
        Ok(items)
    }
}
