//! From what a caller supplies to the frozen request that every attempt repeats.

use std::time::Duration;

use adcp_ledger_protocol::{Release, Tool, Violation, json};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    Callbacks, Caller, Error, Seller,
    rules::binding::{Binding, CallbackId, Secrets, endpoint_digest, products_digest},
    rules::machine::{Digest, Kind, Operation},
    sellers::directory::{NAME_RULE, is_name},
    store::short_digest,
};

/// The member of a request's `context` that holds the ledger's marker.
pub const MARKER: &str = "adcp_ledger";

/// The largest request that can be staged.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;

pub(crate) use super::{ids::is_plain_text, natural_key::normal as normal_key};

const DEFAULT_SEND_WITHIN: Duration = Duration::from_secs(86400);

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
            traceparent: None,
        }
    }

    pub(crate) fn tool_name(&self) -> &str {
        self.tool.as_deref().unwrap_or("buy_products")
    }

    /// The checks that need no seller.
    pub(crate) fn check(&self, caller: &Caller, id: &str) -> Result<(), Error> {
        let is_id_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:~@+=".contains(&byte);
        let is_id = |id: &str| {
            (1..=255).contains(&id.len()) && id.bytes().all(is_id_byte) && !matches!(id, "." | "..")
        };
        let id_rule = "must be 1 to 255 letters, digits or any of -_.:~@+=";
        let text_rule = "must be 1 to 512 bytes, with no control character";
        let adopted = self.adopt.as_ref().map(|(Adopt::SellerTaskId(id) | Adopt::MediaBuyId(id))| id);
        let unsafe_integer =
            json::find_unsafe_integer(&self.request).map(|pointer| format!("/request{pointer}"));
        let context = &self.request["context"];
        let is_ours = self.adopt.is_none();
        let rules = [
            (!is_id(id), "/id", id_rule),
            (!is_name(&caller.tenant), "/tenant", NAME_RULE),
            (!is_name(&self.seller), "/seller", NAME_RULE),
            (!is_plain_text(&normal_key(&self.natural_key)), "/natural_key", text_rule),
            (self.after.as_deref().is_some_and(|after| !is_id(after)), "/after", id_rule),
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

    fn content(&self, request: &[u8]) -> Digest {
        let rest = json!([
            self.seller,
            self.natural_key,
            self.tool_name(),
            self.after,
            self.send_before,
            self.hold,
            self.adopt
        ]);
        Digest::of(&[&json::canonical(&rest), request])
    }

    /// The tool, in the lower of the seller's release and any that the request pins.
    fn resolve_tool(&self, seller: &Seller) -> Result<&'static Tool, Error> {
        let release = match self.request.get("adcp_version") {
            None => seller.endpoint.release,
            Some(pin) => match pin.as_str().unwrap_or_default().parse::<Release>() {
                Ok(pin) => pin.min(seller.endpoint.release),
                Err(error) => return Err(Error::invalid("/request/adcp_version", error.to_string())),
            },
        };
        release
            .tool(self.tool_name())
            .ok_or_else(|| Error::invalid("/tool", format!("is not a write tool of AdCP {release}")))
    }
}

/// An operation that is ready to be stored.
pub(crate) struct Frozen {
    pub(crate) binding: Binding,
    pub(crate) secrets: Secrets,
    pub(crate) request: Bytes,
    /// None if no caller can learn the idempotency key, and so none can bring it again.
    pub(crate) request_key_digest: Option<Uuid>,
    pub(crate) op: Operation,
}

/// What the ledger adds to what the caller supplied.
pub(crate) struct Setting<'a> {
    pub(crate) key: Uuid,
    pub(crate) seed: [u8; 32],
    pub(crate) caller: &'a Caller,
    pub(crate) id: &'a str,
    pub(crate) seller: &'a Seller,
    pub(crate) accounts: Vec<Value>,
    pub(crate) public_url: Option<&'a str>,
    pub(crate) now: Timestamp,
}

pub(crate) fn freeze(mut new: NewOperation, setting: Setting<'_>) -> Result<Frozen, Error> {
    let Setting { key, caller, seller, now, .. } = setting;
    let tool = new.resolve_tool(seller)?;
    new.natural_key = normal_key(&new.natural_key);
    let supplied = json::canonical(&new.request);
    if supplied.len() > MAX_REQUEST_BYTES {
        return Err(Error::invalid("/request", format!("is larger than {} MiB", MAX_REQUEST_BYTES >> 20)));
    }
    let mut secrets = Secrets::new(setting.seed);
    let text = |member: &str| new.request[member].as_str().map(str::to_owned);
    let media_buy_id = text("media_buy_id").filter(|_| tool.returns("media_buy_id") && !tool.is_purchase());
    if media_buy_id.as_deref().is_some_and(|id| !is_plain_text(id)) {
        return Err(Error::invalid(
            "/request/media_buy_id",
            "must be 1 to 512 bytes, with no control character",
        ));
    }
    let is_followed = seller.callbacks != Callbacks::None && new.adopt.is_none();
    let binding = Binding {
        tenant: caller.tenant.clone(),
        id: setting.id.into(),
        principal: caller.principal.clone(),
        seller: seller.id.clone(),
        tool: tool.name().into(),
        natural_key: new.natural_key.clone(),
        release: tool.release(),
        endpoint: endpoint_digest(seller),
        transport: seller.endpoint.transport,
        content: new.content(&supplied),
        accounts: setting.accounts,
        names_account: new.request.get("account").is_some(),
        adopted: new.adopt.is_some(),
        public_url: setting.public_url.filter(|_| is_followed).map(Into::into),
        callbacks: if tool.takes("push_notification_config") { seller.callbacks } else { Callbacks::None },
        purchase_order_ref: text("purchase_order_ref")
            .or(text("po_number"))
            .filter(|order| is_plain_text(order)),
        media_buy_id,
        proposal_id: text("proposal_id").filter(|_| tool.is_purchase()),
        products: new.request["purchases"]
            .as_array()
            .map(|all| products_digest(all.iter().map(|it| &it["product_id"]))),
        recovery_key: new.recovery_key.as_deref().map(|key| secrets.recovery_digest(key)),
        traceparent: new.traceparent.take().filter(|header| is_traceparent(header)),
    };

    let own_key = new.request["idempotency_key"].as_str().map(str::to_owned);
    let is_public = own_key.as_ref().is_some_and(|own| {
        let repeated = memchr::memmem::find_iter(&supplied, own).nth(1).is_some();
        repeated || binding.id.contains(own) || binding.natural_key.contains(own)
    });
    drop(supplied);
    secrets.in_request = crate::rules::redact::secrets_in(&new.request);
    let caller_knows_key = own_key.is_some() || new.hold;
    let request_key = own_key.unwrap_or_else(|| Uuid::new_v4().to_string());
    if let Some(members) = new.request.as_object_mut() {
        members.entry("idempotency_key").or_insert_with(|| request_key.as_str().into());
        complete(members, tool, &binding, &secrets, key);
    }
    tool.check_request(&new.request).map_err(|violations| within("/request", violations))?;

    let request_key_digest = caller_knows_key
        .then(|| short_digest(&[caller.tenant.as_bytes(), seller.id.as_bytes(), request_key.as_bytes()]));
    secrets.request_key = (!is_public).then_some(request_key);
    let kind = match binding.media_buy_id {
        _ if tool.is_purchase() => Kind::Purchase,
        Some(_) => Kind::Change,
        None => Kind::Other,
    };
    let op = match new.adopt {
        None => Operation::staged(kind, new.hold, new.send_before.unwrap_or(now + DEFAULT_SEND_WITHIN), now),
        Some(Adopt::SellerTaskId(task)) => Operation::adopted(kind, Some(task), None, now),
        Some(Adopt::MediaBuyId(buy)) if kind == Kind::Purchase => {
            Operation::adopted(kind, None, Some(buy), now)
        }
        Some(Adopt::MediaBuyId(_)) => {
            return Err(Error::invalid("/adopt/media_buy_id", "can identify only a purchase"));
        }
    };
    Ok(Frozen { binding, secrets, request: json::canonical(&new.request).into(), request_key_digest, op })
}

/// Adds the version pin, the marker and the callback route.
fn complete(request: &mut Map<String, Value>, tool: &Tool, binding: &Binding, secrets: &Secrets, key: Uuid) {
    if tool.takes("adcp_version") {
        request.insert("adcp_version".into(), tool.release().as_str().into());
    } else {
        request.remove("adcp_version");
    }
    if tool.takes("adcp_major_version") {
        request.entry("adcp_major_version").or_insert(3.into());
    }
    if binding.adopted {
        return;
    }
    if tool.takes("context") {
        let marker = json!({"natural_key": binding.natural_key, "operation": key});
        request.entry("context").or_insert_with(|| json!({}))[MARKER] = marker;
    }
    if let Some(url) = binding.callback_url(key) {
        let mut config = json!({"url": url, "operation_id": CallbackId(key).to_string()});
        let scheme = match binding.callbacks {
            Callbacks::Hmac => Some("HMAC-SHA256"),
            Callbacks::Bearer => Some("Bearer"),
            Callbacks::Rfc9421 | Callbacks::None => None,
        };
        if let Some(scheme) = scheme {
            config["authentication"] = json!({"schemes": [scheme], "credentials": secrets.callback()});
        }
        request.insert("push_notification_config".into(), config);
    }
}

/// The operation whose marker is in this `context`.
pub(crate) fn marked_operation(context: &Value) -> Option<Uuid> {
    Uuid::try_parse(context[MARKER]["operation"].as_str()?).ok()
}

pub(crate) fn within(prefix: &str, violations: Vec<Violation>) -> Error {
    Error::Invalid(
        violations
            .into_iter()
            .map(|it| Violation::new(format!("{prefix}{}", it.pointer), it.message))
            .collect(),
    )
}

fn is_traceparent(header: &str) -> bool {
    let is_hex = |part: &str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    header.split('-').map(str::len).eq([2, 32, 16, 2]) && header.split('-').all(is_hex)
}
