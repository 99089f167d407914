//! What staging fixes for good about an operation.

use adcp_ledger_protocol::{Release, Tool, client::Transport, json};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::{
    Access, Callbacks, Error, Seller, rules::machine::Digest, store::short_digest, store::vault::derive,
};

/// Who may move an operation, where it goes, and what a result must agree with.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Binding {
    pub(crate) tenant: String,
    pub(crate) id: String,
    pub(crate) principal: String,
    pub(crate) seller: String,
    pub(crate) tool: String,
    pub(crate) natural_key: String,
    pub(crate) release: Release,
    /// A digest, since a seller's URL may hold a credential.
    pub(crate) endpoint: Uuid,
    pub(crate) transport: Transport,
    /// The digest of everything that the caller supplied.
    pub(crate) content: Digest,
    /// Every account that the request writes to. The request's own `account` is the first, if it has one.
    pub(crate) accounts: Vec<Value>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) names_account: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) adopted: bool,
    /// The receiver's public URL at staging. Callbacks are verified against it, never against request headers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) public_url: Option<String>,
    pub(crate) callbacks: Callbacks,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) purchase_order_ref: Option<String>,
    /// The media buy that the request changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) media_buy_id: Option<String>,
    /// The proposal that the request accepts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) proposal_id: Option<String>,
    /// The digest of the product ids that the request purchases, in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) products: Option<Uuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) recovery_key: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) traceparent: Option<String>,
}

impl Binding {
    /// The span of one call to its seller, in the trace that it was staged in.
    pub(crate) fn call_span(&self, call: &str) -> tracing::Span {
        let Self { id: operation, tenant, seller, tool, traceparent, .. } = self;
        tracing::info_span!("seller_call", call, operation, tenant, seller, tool, traceparent)
    }

    pub(crate) fn access(&self) -> Access<'_> {
        Access {
            tenant: &self.tenant,
            principal: &self.principal,
            seller: &self.seller,
            accounts: &self.accounts,
        }
    }

    /// The request's own `account`.
    pub(crate) fn account(&self) -> Option<&Value> {
        self.accounts.first().filter(|_| self.names_account)
    }

    /// The id of that account, which lists filter on. It is empty if there is none.
    pub(crate) fn account_id(&self) -> &str {
        let id = self.account().and_then(|account| account["account_id"].as_str());
        id.filter(|id| super::ids::is_plain_text(id)).unwrap_or_default()
    }

    pub(crate) fn account_digest(&self) -> Uuid {
        let account = self.account().map(json::canonical).unwrap_or_default();
        short_digest(&[self.tenant.as_bytes(), self.seller.as_bytes(), &account])
    }

    pub(crate) fn tool(&self) -> Result<&'static Tool, Error> {
        self.release
            .tool(&self.tool)
            .ok_or_else(|| Error::Unreadable("a newer release staged this tool".into()))
    }

    /// Whether the seller is still where the operation was staged for. Replay is scoped by endpoint.
    pub(crate) fn is_at(&self, seller: &Seller) -> bool {
        self.transport == seller.endpoint.transport && self.endpoint == endpoint_digest(seller)
    }

    pub(crate) fn callback_url(&self, key: Uuid) -> Option<String> {
        let base = self.public_url.as_ref().filter(|_| self.callbacks != Callbacks::None)?;
        Some(format!("{base}/adcp/webhook/{}/{}/{}", self.tool, self.seller, CallbackId(key)))
    }

    pub(crate) fn push_url(&self, key: Uuid) -> Option<String> {
        let base = self.public_url.as_ref().filter(|_| self.transport == Transport::A2a)?;
        Some(format!("{base}/a2a/push/{}/{}", self.seller, CallbackId(key)))
    }
}

pub(crate) fn endpoint_digest(seller: &Seller) -> Uuid {
    short_digest(&[seller.endpoint.url.as_str().as_bytes()])
}

pub(crate) fn products_digest<'a>(ids: impl Iterator<Item = &'a Value>) -> Uuid {
    short_digest(&ids.map(|id| id.as_str().unwrap_or_default().as_bytes()).collect::<Vec<_>>())
}

/// The `operation_id` that a seller knows. It is minted here, so it tells nothing of the caller's own id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CallbackId(pub(crate) Uuid);

impl CallbackId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix("cb_").filter(|digits| digits.len() == 32)?;
        Uuid::try_parse(digits).ok().map(Self)
    }
}

impl std::fmt::Display for CallbackId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "cb_{}", self.0.simple())
    }
}

/// An operation's secrets. They are stored sealed, so they survive a change of ledger key.
#[derive(Serialize, Deserialize)]
pub(crate) struct Secrets {
    seed: Digest,
    /// The request's idempotency key, to strike from whatever echoes it. A key that the caller has
    /// also used in the open, as its order number say, is not kept here: striking it would damage results.
    pub(crate) request_key: Option<String>,
    /// The other secrets in the request, such as bank details, to strike in the same way. They are
    /// stored apart, and pruned with the request.
    #[serde(default, skip_serializing)]
    pub(crate) in_request: Vec<String>,
}

impl Secrets {
    pub(crate) fn new(seed: [u8; 32]) -> Self {
        Self { seed: Digest(seed), request_key: None, in_request: Vec::new() }
    }

    /// The credential of a legacy HMAC or bearer callback.
    pub(crate) fn callback(&self) -> String {
        self.token("callback")
    }

    pub(crate) fn push(&self) -> String {
        self.token("push")
    }

    pub(crate) fn resume_token(&self, generation: u32) -> String {
        self.token(&format!("resume {generation}"))
    }

    pub(crate) fn recovery_digest(&self, recovery_key: &str) -> Digest {
        Digest(derive(&self.seed.0, format!("recovery {recovery_key}").as_bytes()))
    }

    fn token(&self, purpose: &str) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(derive(&self.seed.0, purpose.as_bytes()))
    }
}
