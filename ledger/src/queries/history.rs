//! Who said what, when, in which bytes.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio_postgres::types::Type;
use utoipa::ToSchema;

use crate::{
    Caller, Error, Ledger, State,
    operations::commit::{Change, to_json},
    rules::machine::{Action, Entry, Input},
    store::snapshot::parse,
    store::{Find, param},
};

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
    /// The seller's message without its secrets. The exact bytes stay sealed.
    pub evidence: Option<Value>,
    /// SHA-256 of those exact bytes, as hex.
    pub evidence_sha256: Option<String>,
}

/// One commit's entries, as they are stored.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    source: Cow<'a, str>,
    state: Cow<'a, str>,
    notes: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    actor: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<Cow<'a, str>>,
}

pub(crate) fn stored(entries: &[Entry], change: &Change, state: State) -> String {
    to_json(&Stored {
        source: match &change.input {
            Input::Acted(Action::Resolve(_) | Action::Restored) => "operator".into(),
            Input::Acted(_) => "caller".into(),
            _ => change.source().as_str().into(),
        },
        state: state.as_str().into(),
        notes: entries.iter().map(|entry| (entry.kind.into(), Cow::Borrowed(&*entry.note))).collect(),
        actor: change.actor.as_deref().map(Into::into),
        detail: change.detail.as_deref().map(Into::into),
        label: change.label.map(Into::into),
    })
}

impl Ledger {
    /// An operation's history, oldest first.
    pub async fn history(&self, caller: &Caller, id: &str) -> Result<Vec<HistoryItem>, Error> {
        let snapshot = self.load(Find::id(caller, id), true).await?;
        // The winner's evidence opens only beside the result, so nothing newer than the snapshot is read.
        let sql = "select version, at, entries, evidence from @.history where key = $1 and version <= $2 order by version";
        let params = [param(&snapshot.key, Type::UUID), param(&snapshot.version, Type::INT4)];
        let (result, mut items) =
            (snapshot.result.as_ref().map(|result| result.get().as_bytes()), Vec::new());
        for row in self.store.db.query(sql, &params).await? {
            let stored: Stored<'_> = parse(row.get::<_, &str>(2).as_bytes())?;
            let open = |sealed| self.vault.open_beside(snapshot.key.as_bytes(), "evidence", sealed, result);
            let mut evidence = row.get::<_, Option<&[u8]>>(3).map(open).transpose()?;
            let mut detail = stored.detail;
            for (kind, note) in stored.notes {
                let evidence = evidence.take();
                items.push(HistoryItem {
                    version: row.get(0),
                    at: row.get(1),
                    // A first attempt can share its caller's staging commit.
                    source: if kind == "attempt" { "ledger".into() } else { stored.source.to_string() },
                    kind: kind.into(),
                    note: note.into(),
                    state: stored.state.to_string(),
                    actor: stored.actor.as_deref().map(Into::into),
                    detail: detail.take().map(Into::into),
                    label: stored.label.as_deref().map(Into::into),
                    evidence_sha256: evidence.as_ref().map(|bytes| hex::encode(Sha256::digest(bytes))),
                    evidence: evidence.map(|bytes| snapshot.redacted(&bytes)),
                });
            }
        }
        Ok(items)
    }
}
