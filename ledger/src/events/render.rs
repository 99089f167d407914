//! An operation's events, as CloudEvents 1.0. Each is rendered once, in the decision that causes it.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    OperationView,
    operations::commit::Change,
    rules::machine::{Entry, EventKind, Input, Keep, Word},
    store::snapshot::Snapshot,
};

#[derive(Serialize)]
pub(crate) struct CloudEvent<'a, T> {
    specversion: &'static str,
    pub(crate) id: &'a str,
    source: String,
    #[serde(rename = "type")]
    kind: &'a str,
    subject: &'a str,
    time: Timestamp,
    datacontenttype: &'static str,
    tenant: &'a str,
    /// Orders one subject's events, which may arrive in any order. It is padded so that it sorts as text.
    sequence: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<&'a str>,
    data: T,
}

/// What an event is about.
pub(crate) struct Subject<'a> {
    pub(crate) tenant: &'a str,
    pub(crate) name: &'a str,
    pub(crate) version: i32,
    pub(crate) traceparent: Option<&'a str>,
}

pub(crate) fn render(
    id: &str,
    kind: &str,
    subject: &Subject<'_>,
    time: Timestamp,
    data: impl Serialize,
) -> Vec<u8> {
    let event = CloudEvent {
        specversion: "1.0",
        id,
        source: format!("/adcp-ledger/{}", subject.tenant),
        kind,
        subject: subject.name,
        time,
        datacontenttype: "application/json",
        tenant: subject.tenant,
        sequence: format!("{:010}", subject.version),
        traceparent: subject.traceparent,
        data,
    };
    let mut body = Vec::with_capacity(4096);
    serde_json::to_writer(&mut body, &event).expect("our own types have only string keys");
    body
}

#[derive(Serialize)]
struct Data {
    #[serde(flatten)]
    operation: OperationView,
    #[serde(skip_serializing_if = "Option::is_none")]
    evidence: Option<Value>,
}

impl Snapshot {
    /// The id, type and body of one event about the operation as it now stands.
    pub(crate) fn event(
        &self,
        kind: EventKind,
        change: &Change,
        keep: Keep,
        entries: &[Entry],
        now: Timestamp,
    ) -> (String, String, Vec<u8>) {
        let binding = &self.binding;
        let id = match kind {
            EventKind::Settled => format!("{}/{}", binding.tenant, binding.id),
            _ => format!("{}/{}/{}/{}", binding.tenant, binding.id, kind.as_str(), self.version),
        };
        let evidence = match kind {
            EventKind::Disputed => Some(self.rival(change, keep, entries)),
            EventKind::Revised => Some(json!(self.latest.as_deref())),
            _ => None,
        };
        let subject = Subject {
            tenant: &binding.tenant,
            name: &binding.id,
            version: self.version,
            traceparent: binding.traceparent.as_deref(),
        };
        let kind = format!("adcp.operation.{}", kind.as_str());
        let body = render(&id, &kind, &subject, now, Data { operation: self.view(), evidence });
        (id, kind, body)
    }

    /// The other outcome. If this very change is the winner, the rival came earlier and its bytes are in the history.
    fn rival(&self, change: &Change, keep: Keep, entries: &[Entry]) -> Value {
        let notes: Vec<_> =
            entries.iter().filter(|entry| entry.kind == "dispute").map(|entry| &*entry.note).collect();
        let error = match &change.input {
            Input::Observed(seen) if keep == Keep::Nothing => match &seen.word {
                Word::Ended { error, .. } => error.as_ref(),
                _ => None,
            },
            _ => None,
        };
        json!({
            "note": notes.join(" "),
            "source": change.source(),
            "media_buy_id": self.op.claimed_buys.last(),
            "media_buy_ids": self.op.claimed_buys,
            "result": change.result.as_deref().filter(|_| keep == Keep::Nothing),
            "error": error,
        })
    }
}
