//! The callbacks that the gateway's agents are owed. Each joins the outbox in the commit that settles its operation.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    OperationView,
    rules::json::to_json,
    rules::{machine::EventKind, snapshot::Snapshot},
    store::{Event, vault::Vault},
};

/// The stream of [`OwedCallback`]s. No configuration can name it.
pub const CALLBACK_STREAM: &str = "gateway:callbacks";

/// The body of an event in [`CALLBACK_STREAM`].
#[derive(Serialize, Deserialize)]
pub struct OwedCallback {
    /// The operation's [`callback`](crate::NewOperation::callback), secrets and all.
    pub callback: Value,
    /// The operation as it settled.
    pub operation: OperationView,
}

impl Snapshot {
    /// The callback that a commit with these events owes.
    pub(crate) fn owed_callback(&self, events: &[EventKind], vault: &Vault) -> Option<Event> {
        let callback =
            self.secrets.agents_callback.as_ref().filter(|_| events.contains(&EventKind::Settled))?;
        let body = to_json(&OwedCallback { callback: callback.clone(), operation: self.view() });
        let (tenant, subject) = (&self.binding.tenant, &self.binding.id);
        let (id, kind) = (format!("{tenant}/{subject}/callback"), "adcp.gateway.callback");
        Some(Event::sealed(vault, tenant, Some(CALLBACK_STREAM), &id, kind, subject, body.as_bytes()))
    }
}
