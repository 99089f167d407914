//! An operation's events, as CloudEvents 1.0. Each is rendered once, in the decision that causes it.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    OperationView,
    rules::incoming::Incoming,
    rules::machine::{Entry, EventKind, Input, Keep, Word},
    rules::snapshot::Snapshot,
    store::{Event, vault::Vault},
};

pub(super) const SETTLED: &str = "adcp.operation.settled";

/// Something that has happened to an operation or a media buy.
pub(crate) struct CloudEvent<'a, T> {
    /// Unique across tenants.
    pub(crate) id: &'a str,
    pub(crate) kind: &'a str,
    pub(crate) tenant: &'a str,
    pub(crate) subject: &'a str,
    /// Orders one subject's events, which may arrive in any order.
    pub(crate) version: i32,
    pub(crate) time: Timestamp,
    pub(crate) traceparent: Option<&'a str>,
    pub(crate) data: T,
}

#[derive(Serialize)]
struct Wire<'a, T> {
    specversion: &'static str,
    id: &'a str,
    source: String,
    #[serde(rename = "type")]
    kind: &'a str,
    subject: &'a str,
    time: Timestamp,
    datacontenttype: &'static str,
    tenant: &'a str,
    /// Padded, so that it sorts as text.
    sequence: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<&'a str>,
    data: T,
}

impl<T: Serialize> CloudEvent<'_, T> {
    /// The outbox row that takes it to every stream that wants it.
    pub(crate) fn seal(self, vault: &Vault) -> Event {
        let Self { id, kind, tenant, subject, version, time, traceparent, data } = self;
        let wire = Wire {
            specversion: "1.0",
            id,
            source: format!("/adcp-ledger/{tenant}"),
            kind,
            subject,
            time,
            datacontenttype: "application/json",
            tenant,
            sequence: format!("{version:010}"),
            traceparent,
            data,
        };
        let mut body = Vec::with_capacity(4096);
        serde_json::to_writer(&mut body, &wire).expect("our own types have only string keys");
        Event::sealed(vault, tenant, None, id, kind, subject, &body)
    }
}

#[derive(Serialize)]
struct Data {
    #[serde(flatten)]
    operation: OperationView,
    #[serde(skip_serializing_if = "Option::is_none")]
    evidence: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    summary: Option<String>,
}

impl Snapshot {
    /// One event about the operation as it now stands.
    pub(crate) fn event(
        &self,
        kind: EventKind,
        incoming: &Incoming,
        keep: Keep,
        entries: &[Entry],
        now: Timestamp,
        vault: &Vault,
    ) -> Event {
        let evidence = match kind {
            EventKind::Disputed => Some(self.rival(incoming, keep, entries)),
            EventKind::Revised => Some(json!(self.latest.as_deref())),
            _ => None,
        };
        self.event_with(kind, evidence, now, vault)
    }

    pub(super) fn settlement_event(&self, settled_at: Timestamp, vault: &Vault) -> Event {
        self.event_with(EventKind::Settled, None, settled_at, vault)
    }

    fn event_with(&self, kind: EventKind, evidence: Option<Value>, time: Timestamp, vault: &Vault) -> Event {
        let binding = &self.binding;
        let id = match kind {
            EventKind::Settled => format!("{}/{}", binding.tenant, binding.id),
            _ => format!("{}/{}/{}/{}", binding.tenant, binding.id, kind.as_str(), self.version),
        };
        let summary =
            (kind == EventKind::Overcommitted).then(|| self.op.commitment.describe_excess()).flatten();
        let event = CloudEvent {
            id: &id,
            kind: &format!("adcp.operation.{}", kind.as_str()),
            tenant: &binding.tenant,
            subject: &binding.id,
            version: self.version,
            time,
            traceparent: binding.traceparent.as_deref(),
            data: Data { operation: self.view(), evidence, summary },
        };
        event.seal(vault)
    }

    /// The other outcome. If this very change is the winner, the rival came earlier and its bytes are in the history.
    fn rival(&self, incoming: &Incoming, keep: Keep, entries: &[Entry]) -> Value {
        let notes: Vec<_> =
            entries.iter().filter(|entry| entry.kind == "dispute").map(|entry| &*entry.note).collect();
        let error = match &incoming.input {
            Input::Observed(seen) if keep == Keep::Nothing => match &seen.word {
                Word::Ended { error, .. } => error.as_ref(),
                _ => None,
            },
            _ => None,
        };
        json!({
            "note": notes.join(" "),
            "source": incoming.source(),
            "media_buy_id": self.op.claimed_buys.last(),
            "media_buy_ids": self.op.claimed_buys,
            "result": incoming.result.as_deref().filter(|_| keep == Keep::Nothing),
            "error": error,
        })
    }
}
