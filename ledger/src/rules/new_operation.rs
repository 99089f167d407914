//! What a caller supplies to stage a write, and the checks that need no seller.

use adcp_ledger_protocol::{Release, Tool, Violation, json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{
    ids::is_plain_text,
    listing::items,
    natural_key,
    parties::{Caller, NAME_RULE, is_name},
};
use crate::Error;

/// The member of a request's `context` that holds the ledger's marker.
pub const MARKER: &str = "adcp_ledger";

/// A write to stage.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewOperation {
    /// The seller's id.
    pub seller: String,
    /// The business intent, such as an order number. Only one purchase can hold it.
    #[schema(min_length = 1, max_length = 512)]
    pub natural_key: String,
    /// The AdCP request, without `push_notification_config`. The ledger mints `idempotency_key` unless it has one.
    #[schema(value_type = Object)]
    pub request: Value,
    /// The AdCP tool. The default is `buy_products`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    /// The completed purchase that holds the natural key, to buy again under it on purpose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
    /// Nothing is sent after this. The default is a day on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub send_before: Option<Timestamp>,
    /// A secret that the owner must show to fetch a pause. Only its digest is stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery_key: Option<String>,
    /// Waits for an explicit dispatch, so that a governance token can be got for the frozen request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hold: bool,
    /// Follows a write that another system has sent. It is never sent from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopt: Option<Adopt>,
    /// The media buy that an `accept_proposal` amends or cancels, which makes it a change and not a purchase.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub media_buy_id: Option<String>,
    /// Lets a purchase take a natural key whose buy the seller has shown as canceled. It is not part of the content.
    #[serde(skip)]
    pub key_ends_with_buy: bool,
    /// Judges a repeat as a seller does: by the request without its `context` and `governance_context`.
    #[serde(skip)]
    pub replays_as_a_seller: bool,
    /// Where the gateway is to tell its agent of the outcome. It is stored sealed, and is not part of the content.
    #[serde(skip)]
    pub callback: Option<Value>,
    /// A W3C `traceparent`, carried to the seller and the events. It is not part of the content.
    #[serde(skip)]
    pub traceparent: Option<String>,
}

/// How to find a write that another system has sent.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Adopt {
    /// By the seller's task, which is polled.
    SellerTaskId(String),
    /// By the media buy, which a readback confirms.
    MediaBuyId(String),
}

pub(crate) fn is_operation_id(id: &str) -> bool {
    let is_id_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:~@+=".contains(&byte);
    (1..=255).contains(&id.len()) && id.bytes().all(is_id_byte) && !matches!(id, "." | "..")
}

impl NewOperation {
    /// A `buy_products` with the defaults.
    pub fn new(seller: impl Into<String>, natural_key: impl Into<String>, request: Value) -> Self {
        Self {
            seller: seller.into(),
            natural_key: natural_key.into(),
            request,
            tool: None,
            after: None,
            send_before: None,
            recovery_key: None,
            hold: false,
            adopt: None,
            media_buy_id: None,
            key_ends_with_buy: false,
            replays_as_a_seller: false,
            callback: None,
            traceparent: None,
        }
    }

    pub(crate) fn tool_name(&self) -> &str {
        self.tool.as_deref().unwrap_or("buy_products")
    }

    /// The media buy that it changes.
    pub(crate) fn changed_buy(&self) -> Option<&str> {
        let tool = Release::default().tool(self.tool_name())?;
        match tool.is_purchase() {
            true => self.media_buy_id.as_deref(),
            false => self.request["media_buy_id"].as_str().filter(|_| tool.returns("media_buy_id")),
        }
    }

    pub(crate) fn adds_packages(&self) -> bool {
        !items(&self.request["new_packages"]).is_empty()
    }

    pub(crate) fn check(&self, caller: &Caller, id: &str) -> Result<(), Error> {
        let id_rule = "must be 1 to 255 letters, digits or any of -_.:~@+=";
        let text_rule = "must be 1 to 512 bytes, with no control character";
        let adopted = self.adopt.as_ref().map(|(Adopt::SellerTaskId(id) | Adopt::MediaBuyId(id))| id);
        let unsafe_integer =
            json::find_unsafe_integer(&self.request).map(|pointer| format!("/request{pointer}"));
        let context = &self.request["context"];
        let is_ours = self.adopt.is_none();
        let is_purchase = Tool::PURCHASES.contains(&self.tool_name()) && self.media_buy_id.is_none();
        let may_name_a_buy = self.tool_name() == "accept_proposal"
            || (!Tool::PURCHASES.contains(&self.tool_name())
                && self.media_buy_id.as_deref() == self.changed_buy());
        let key = &self.natural_key;
        let rules = [
            (!is_operation_id(id), "/id", id_rule),
            (!is_name(&caller.tenant), "/tenant", NAME_RULE),
            (!is_name(&self.seller), "/seller", NAME_RULE),
            (
                !is_plain_text(&natural_key::normal(key)) || natural_key::fold(key).is_empty(),
                "/natural_key",
                text_rule,
            ),
            (self.after.is_some() && !is_purchase, "/after", "means something only for a purchase"),
            (
                self.media_buy_id.is_some() && !may_name_a_buy,
                "/media_buy_id",
                "can go only with accept_proposal",
            ),
            (
                self.changed_buy().is_some_and(|id| !is_plain_text(id)),
                if self.media_buy_id.is_some() { "/media_buy_id" } else { "/request/media_buy_id" },
                text_rule,
            ),
            (self.after.as_deref().is_some_and(|after| !is_operation_id(after)), "/after", id_rule),
            (self.recovery_key.as_deref().is_some_and(|key| !is_plain_text(key)), "/recovery_key", text_rule),
            (adopted.is_some_and(|id| !is_plain_text(id)), "/adopt", text_rule),
            (adopted.is_some() && self.hold, "/hold", "cannot go with adopt, which is never sent"),
            (
                self.send_before.is_some_and(|at| at < Timestamp::UNIX_EPOCH),
                "/send_before",
                "must not be before 1970",
            ),
            (!self.request.is_object(), "/request", "must be an object"),
            (
                self.request.get("context").is_some() && !context.is_object(),
                "/request/context",
                "must be an object",
            ),
            (
                is_ours && context.get(MARKER).is_some(),
                "/request/context/adcp_ledger",
                "is the ledger's to set",
            ),
            (
                is_ours && self.request.get("push_notification_config").is_some(),
                "/request/push_notification_config",
                "is the ledger's to set: leave it out, and take the outcome from the ledger's events",
            ),
            (
                unsafe_integer.is_some(),
                unsafe_integer.as_deref().unwrap_or_default(),
                "is beyond 2^53, so sellers would round it: send it as a string",
            ),
        ];
        let broken = rules.into_iter().filter(|(is_broken, ..)| *is_broken);
        let violations: Vec<_> =
            broken.map(|(_, pointer, message)| Violation::new(pointer, message)).collect();
        if violations.is_empty() { Ok(()) } else { Err(Error::Invalid(violations)) }
    }

    /// Every account that the request writes to, for the authorizer.
    pub(crate) fn accounts(&self) -> Vec<Value> {
        let listed = ["accounts", "usage"].iter().filter_map(|list| self.request[list].as_array()).flatten();
        // An entry of `sync_accounts` is itself the reference. Only its identity is kept, not its billing details.
        let reference = |item: &Value| match item.get("account") {
            Some(account) => account.clone(),
            None => json!({"brand": item["brand"], "operator": item["operator"]}),
        };
        let mut accounts: Vec<_> = self.request.get("account").cloned().into_iter().collect();
        let mut seen = std::collections::HashSet::new();
        accounts.extend(listed.map(reference).filter(|account| seen.insert(account.clone())));
        let takes_account =
            Release::default().tool(self.tool_name()).is_some_and(|tool| tool.takes("account"));
        if accounts.is_empty() && takes_account {
            accounts.push(Value::Null);
        }
        accounts
    }

    pub(crate) fn must_name_account(&self) -> bool {
        let checked = Release::default().tool(self.tool_name()).map(|tool| tool.check_request(&json!({})));
        checked.is_some_and(|checked| checked.is_err_and(|all| all.iter().any(|it| it.pointer == "/account")))
    }
}
