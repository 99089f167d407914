//! What staging fixes for good about an operation.

use adcp_ledger_protocol::{Release, Tool, client::Transport, json};
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{
    ids::{CallbackId, Digest, MediaBuyId, NaturalKey, OperationId, OperationKey, short_digest},
    machine::Stop,
    parties::{Callbacks, Seller},
};
use crate::Error;

/// Who may move an operation, where it goes, and what a result must agree with.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Binding {
    pub(crate) tenant: String,
    pub(crate) id: OperationId,
    pub(crate) principal: String,
    pub(crate) seller: String,
    pub(crate) tool: String,
    pub(crate) natural_key: NaturalKey,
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
    pub(crate) media_buy_id: Option<MediaBuyId>,
    /// Whether the request pauses or cancels that buy, whatever else it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stops: Option<Stop>,
    /// For a request that adds packages, those that the buy was known to have at staging.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) packages: Option<Vec<String>>,
    /// The account that the changed buy was bought under, if the request names another or none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) buys_account: Option<Value>,
    /// The lines of the things other than media buys that the request overwrites.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) overwrites: Vec<Uuid>,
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
        tracing::info_span!(
            "seller_call",
            call,
            operation = operation.as_str(),
            tenant,
            seller,
            tool,
            traceparent
        )
    }

    /// The request's own `account`.
    pub(crate) fn account(&self) -> Option<&Value> {
        self.accounts.first().filter(|_| self.names_account)
    }

    /// The account that its commitment counts under.
    pub(crate) fn paying_account(&self) -> Option<&Value> {
        self.buys_account.as_ref().or(self.account())
    }

    /// The id of the request's account, which lists filter on. It is empty if there is none.
    pub(crate) fn account_id(&self) -> &str {
        let id = self.account().and_then(|account| account["account_id"].as_str());
        id.filter(|id| super::ids::is_plain_text(id)).unwrap_or_default()
    }

    pub(crate) fn account_digest(&self) -> Uuid {
        account_digest(&self.tenant, &self.seller, self.account())
    }

    /// The line of each thing that it writes to, in a fixed order.
    pub(crate) fn lines(&self) -> Vec<Uuid> {
        match &self.media_buy_id {
            Some(buy) => {
                vec![short_digest(&[self.tenant.as_bytes(), self.seller.as_bytes(), buy.as_bytes()])]
            }
            None => self.overwrites.clone(),
        }
    }

    pub(crate) fn tool(&self) -> Result<&'static Tool, Error> {
        self.release
            .tool(&self.tool)
            .ok_or_else(|| Error::Unreadable("a newer release staged this tool".into()))
    }

    /// Whether the seller is still where the operation was staged for. Replay is scoped by endpoint.
    pub(crate) fn is_at(&self, seller: &Seller) -> bool {
        self.transport == seller.endpoint.transport && self.endpoint == seller.endpoint_digest()
    }

    pub(crate) fn callback_url(&self, key: OperationKey) -> Option<String> {
        let base = self.public_url.as_ref().filter(|_| self.callbacks != Callbacks::None)?;
        Some(format!("{base}/adcp/webhook/{}/{}/{}", self.tool, self.seller, CallbackId(key)))
    }

    pub(crate) fn push_url(&self, key: OperationKey) -> Option<String> {
        let base = self.public_url.as_ref().filter(|_| self.transport == Transport::A2a)?;
        Some(format!("{base}/a2a/push/{}/{}", self.seller, CallbackId(key)))
    }
}

pub(crate) fn account_digest(tenant: &str, seller: &str, account: Option<&Value>) -> Uuid {
    short_digest(&[tenant.as_bytes(), seller.as_bytes(), &account.map(json::canonical).unwrap_or_default()])
}

pub(crate) fn products_digest<'a>(ids: impl Iterator<Item = &'a Value>) -> Uuid {
    short_digest(&ids.map(|id| id.as_str().unwrap_or_default().as_bytes()).collect::<Vec<_>>())
}

/// A secret for one purpose, from which the parent cannot be recovered.
pub(crate) fn derive(parent: &[u8], purpose: &[u8]) -> [u8; 32] {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, parent), purpose);
    std::array::from_fn(|index| tag.as_ref()[index])
}

/// An operation's secrets. They come from a random seed, so no ledger key, old or new, can make them.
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
    /// The callback that an agent registered with the gateway, which may hold its credentials.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) agents_callback: Option<Value>,
}

impl Secrets {
    pub(crate) fn new(seed: [u8; 32]) -> Self {
        Self { seed: Digest(seed), request_key: None, in_request: Vec::new(), agents_callback: None }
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
