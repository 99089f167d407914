//! All of one operation, as it was read or last committed.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use utoipa::ToSchema;

use super::{
    binding::{Binding, Secrets},
    ids::{MediaBuyId, OperationKey},
    machine::{Intent, Operation},
    natural_key,
    newer::Newer,
};

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) key: OperationKey,
    pub(crate) binding: Arc<Binding>,
    pub(crate) secrets: Arc<Secrets>,
    /// 0 until it has been stored.
    pub(crate) version: i32,
    pub(crate) op: Arc<Operation>,
    /// The due time in the queue, which a claim moves past the operation's own.
    pub(crate) queued_at: Option<Timestamp>,
    pub(crate) result: Option<Arc<RawValue>>,
    pub(crate) latest: Option<Arc<RawValue>>,
    /// The frozen request, if it was asked for and has not been pruned.
    pub(crate) request: Option<Bytes>,
    pub(crate) refusals: Vec<RefusedCallbacks>,
    /// The stored state's name, if a newer release wrote something that this one must leave alone.
    pub(crate) newer_state: Option<String>,
    pub(crate) newer: Newer,
}

/// How many callbacks were refused for one reason.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RefusedCallbacks {
    /// The verifier's code.
    pub reason: String,
    /// How many.
    pub count: u64,
    /// When the last came.
    #[schema(value_type = String, format = DateTime)]
    pub last_at: Timestamp,
}

impl Snapshot {
    /// An operation that has yet to be stored.
    pub(crate) fn new(
        key: OperationKey,
        binding: Binding,
        secrets: Secrets,
        op: Operation,
        request: Bytes,
    ) -> Self {
        Self {
            key,
            binding: Arc::new(binding),
            secrets: Arc::new(secrets),
            version: 0,
            op: Arc::new(op),
            queued_at: None,
            result: None,
            latest: None,
            request: Some(request),
            refusals: Vec::new(),
            newer_state: None,
            newer: Newer::default(),
        }
    }

    /// The media buy that it created or changes.
    pub(crate) fn media_buy_id(&self) -> Option<&MediaBuyId> {
        self.op.media_buy_id().or(self.binding.media_buy_id.as_ref())
    }

    /// A purchase's natural key, as it is compared.
    pub(crate) fn held_key(&self) -> Option<String> {
        (self.op.intent == Intent::Purchase).then(|| natural_key::fold(&self.binding.natural_key))
    }

    /// The frozen request as a value. It is null if that is not at hand.
    pub(crate) fn parsed_request(&self) -> Value {
        self.request.as_ref().and_then(|request| serde_json::from_slice(request).ok()).unwrap_or_default()
    }
}
