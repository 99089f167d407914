//! From what a caller supplies to the frozen request that every attempt repeats.

use std::time::Duration;

use adcp_ledger_protocol::{Tool, Version, Violation, json};
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::{
    binding::{Binding, Secrets, account_digest, products_digest},
    ids::{CallbackId, Digest, OperationKey, is_plain_text, short_digest},
    intent,
    machine::{Holds, Intent, Open, Operation},
    money::{Budget, Commitment},
    natural_key::{self, Grounds},
    new_operation::{Adopt, MARKER, NewOperation},
    parties::{Callbacks, Caller, Seller},
    snapshot::Snapshot,
};
use crate::Error;

/// The largest request that can be staged.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;

const MAX_ANSWER_BYTES: usize = 1 << 20;

/// What the answer to a pause must repeat exactly.
const FIXED_MEMBERS: [&str; 5] =
    ["account", "idempotency_key", "push_notification_config", "adcp_version", "media_buy_id"];

pub(crate) const DEFAULT_SEND_WITHIN: Duration = Duration::from_secs(86400);

impl NewOperation {
    fn content(&self, request: &[u8]) -> Digest {
        if let Some(members) = self.request.as_object().filter(|_| self.replays_as_a_seller) {
            let members = members.iter().map(|(name, member)| (name.as_str(), member));
            let hashed = members.filter(|(name, _)| !matches!(*name, "context" | "governance_context"));
            return Digest::of(&[
                self.seller.as_bytes(),
                self.tool_name().as_bytes(),
                &json::canonical_object(hashed),
            ]);
        }
        let mut rest = json!([
            self.seller,
            self.natural_key,
            self.tool_name(),
            self.after,
            self.send_before,
            self.hold,
            self.adopt
        ]);
        rest.as_array_mut()
            .into_iter()
            .for_each(|rest| rest.extend(self.media_buy_id.clone().map(Value::from)));
        Digest::of(&[&json::canonical(&rest), request])
    }

    /// The tool, in the lower of the seller's release and any that the request pins.
    fn resolve_tool(&self, seller: &Seller) -> Result<&'static Tool, Error> {
        let release = match self.request.get("adcp_version") {
            None => seller.endpoint.release,
            Some(pin) => match pin.as_str().unwrap_or_default().parse::<Version>() {
                Ok(pin) => pin.release.min(seller.endpoint.release),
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
    pub(crate) snapshot: Snapshot,
    /// None if no caller can learn the idempotency key, and so none can bring it again.
    pub(crate) request_key_digest: Option<Uuid>,
    pub(crate) grounds: Grounds,
    pub(super) recovery_key: Option<String>,
}

impl Frozen {
    /// Whether the caller supplied the same for an operation that is stored under its id.
    pub(crate) fn is_same_as(&self, stored: &Snapshot) -> bool {
        let recovery_key = self.recovery_key.as_deref().map(|key| stored.secrets.recovery_digest(key));
        let is_same = stored.binding.content == self.snapshot.binding.content;
        (is_same && stored.binding.recovery_key == recovery_key)
            || super::adoption::is_repeat(&self.snapshot, stored)
    }
}

/// What the ledger adds to what the caller supplied.
pub(crate) struct Setting<'a> {
    pub(crate) key: OperationKey,
    pub(crate) seed: [u8; 32],
    /// The idempotency key, unless the request has its own.
    pub(crate) request_key: Uuid,
    pub(crate) caller: &'a Caller,
    pub(crate) id: &'a str,
    pub(crate) seller: &'a Seller,
    pub(crate) accounts: Vec<Value>,
    /// The account that the buy which it changes was bought under, and the packages that it is known to have.
    pub(crate) buys_account: Option<Value>,
    pub(crate) packages: Option<Vec<String>>,
    pub(crate) public_url: Option<&'a str>,
    pub(crate) now: Timestamp,
}

pub(crate) fn freeze(mut new: NewOperation, setting: Setting<'_>) -> Result<Frozen, Error> {
    let Setting { key, caller, seller, now, .. } = setting;
    let tool = new.resolve_tool(seller)?;
    new.natural_key = natural_key::normal(&new.natural_key);
    let supplied = json::canonical(&new.request);
    if supplied.len() > MAX_REQUEST_BYTES {
        return Err(Error::invalid("/request", format!("is larger than {} MiB", MAX_REQUEST_BYTES >> 20)));
    }
    let mut secrets = Secrets::new(setting.seed);
    let text = |member: &str| new.request[member].as_str().map(str::to_owned);
    let intent = intent::of_request(tool, &new.request, new.changed_buy().is_some());
    let token = new.request["governance_context"].as_str().map(intent::governance_token);
    // A governance token covers all of the request but its `context`, so nothing else can be added to it.
    let takes_callbacks = tool.takes("push_notification_config") && token.is_none();
    let is_followed = seller.callbacks != Callbacks::None && new.adopt.is_none();
    let line = |(kind, name): (&str, &str)| {
        let account = account_digest(&caller.tenant, &seller.id, new.request.get("account"));
        short_digest(&[account.as_bytes(), kind.as_bytes(), name.as_bytes()])
    };
    let mut overwrites: Vec<_> =
        intent::overwritten(tool.name(), &new.request).into_iter().map(line).collect();
    overwrites.sort_unstable();
    overwrites.dedup();
    let binding = Binding {
        tenant: caller.tenant.clone(),
        id: setting.id.into(),
        principal: caller.principal.clone(),
        seller: seller.id.clone(),
        tool: tool.name().into(),
        natural_key: new.natural_key.as_str().into(),
        release: tool.release(),
        endpoint: seller.endpoint_digest(),
        transport: seller.endpoint.transport,
        content: new.content(&supplied),
        accounts: setting.accounts,
        names_account: new.request.get("account").is_some(),
        adopted: new.adopt.is_some(),
        public_url: setting.public_url.filter(|_| is_followed).map(Into::into),
        callbacks: if takes_callbacks { seller.callbacks } else { Callbacks::None },
        purchase_order_ref: text("purchase_order_ref")
            .or(text("po_number"))
            .filter(|order| is_plain_text(order)),
        media_buy_id: new.changed_buy().map(Into::into),
        stops: intent::stop_in(&new.request).filter(|_| intent.changes_a_buy()),
        buys_account: setting.buys_account.filter(|account| *account != new.request["account"]),
        packages: setting.packages.filter(|known| new.adds_packages() && !known.is_empty()),
        overwrites,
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
    secrets.agents_callback = new.callback.take();
    let caller_knows_key = own_key.is_some() || new.hold;
    let request_key = own_key.unwrap_or_else(|| setting.request_key.to_string());
    if let Some(members) = new.request.as_object_mut() {
        members.entry("idempotency_key").or_insert_with(|| request_key.as_str().into());
        if token.is_none() {
            pin_version(members, tool, seller);
        }
        if !binding.adopted {
            add_route(members, tool, &binding, &secrets, key);
        }
    }
    tool.check_request(&new.request).map_err(|violations| within("/request", violations))?;

    let request_key_digest = caller_knows_key
        .then(|| short_digest(&[caller.tenant.as_bytes(), seller.id.as_bytes(), request_key.as_bytes()]));
    secrets.request_key = (!is_public).then_some(request_key);
    let mut op = match new.adopt {
        None => {
            let holds = Holds { dispatch: new.hold, ..Holds::default() };
            let open = Open { holds, governed_until: token.and_then(|it| it.expires_at), ..Open::default() };
            Operation::new(intent, open, new.send_before.unwrap_or(now + DEFAULT_SEND_WITHIN), now)
        }
        Some(Adopt::SellerTaskId(task)) => Operation::adopted(intent, Some(task.into()), None, now),
        Some(Adopt::MediaBuyId(buy)) if intent == Intent::Purchase => {
            Operation::adopted(intent, None, Some(buy.into()), now)
        }
        Some(Adopt::MediaBuyId(_)) => {
            return Err(Error::invalid("/adopt/media_buy_id", "can identify only a purchase"));
        }
    };
    // A change is priced again, against its buy, in the commit that stages it.
    op.commitment = Commitment::of(tool, intent, &new.request, &Budget::default(), seller.currency);
    let grounds = match new.after {
        Some(after) => Grounds::After(after.into()),
        None if new.key_ends_with_buy => Grounds::FreeOrCanceled,
        None => Grounds::Free,
    };
    let snapshot = Snapshot::new(key, binding, secrets, op, json::canonical(&new.request).into());
    Ok(Frozen { snapshot, request_key_digest, grounds, recovery_key: new.recovery_key })
}

fn pin_version(request: &mut Map<String, Value>, tool: &Tool, seller: &Seller) {
    if tool.takes("adcp_version") {
        // A prerelease matches only itself, so the request's or the seller's is kept.
        let asked = request.get("adcp_version").and_then(|pin| pin.as_str()?.parse().ok());
        let pins =
            [seller.endpoint.version()].into_iter().chain(asked).filter(|pin| pin.release == tool.release());
        let version = Version {
            release: tool.release(),
            prerelease: pins.filter_map(|pin| pin.prerelease).next_back(),
        };
        request.insert("adcp_version".into(), version.to_string().into());
    } else {
        request.remove("adcp_version");
    }
    if tool.takes("adcp_major_version") {
        request.entry("adcp_major_version").or_insert(3.into());
    }
}

/// Adds the marker and the callback route.
fn add_route(
    request: &mut Map<String, Value>,
    tool: &Tool,
    binding: &Binding,
    secrets: &Secrets,
    key: OperationKey,
) {
    if tool.takes("context") {
        let Binding { id, natural_key, tenant, .. } = binding;
        let marker = json!({"id": id, "natural_key": natural_key, "operation": key, "tenant": tenant});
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
pub(crate) fn marked_operation(context: &Value) -> Option<OperationKey> {
    Uuid::try_parse(context[MARKER]["operation"].as_str()?).ok().map(OperationKey)
}

/// A frozen request with some members put in place.
pub(crate) fn with_members(mut request: Value, members: &Value) -> Value {
    for (name, value) in members.as_object().into_iter().flatten() {
        match (name.as_str(), value.as_object(), request[name].as_object_mut()) {
            // The marker lives in the context, so that is added to and never replaced.
            ("context", Some(added), Some(context)) => context.extend(added.clone()),
            _ => request[name] = value.clone(),
        }
    }
    request
}

/// The request with a governance token. That is outside the seller's idempotency hash, so it may differ between attempts.
pub(crate) fn governed(snapshot: &Snapshot, token: &str) -> Result<Bytes, Error> {
    let request = with_members(snapshot.parsed_request(), &json!({ "governance_context": token }));
    snapshot.binding.tool()?.check_request(&request).map_err(|violations| within("", violations))?;
    Ok(json::canonical(&request).into())
}

/// The ledger's own stop for another revision. It is another request, so it gets a key of its own, which
/// begins with the first so that it is struck from evidence with that.
pub(crate) fn at_revision(snapshot: &Snapshot, revision: u64) -> Bytes {
    let key =
        format!("{}.{}", snapshot.secrets.request_key.as_deref().unwrap_or_default(), snapshot.op.attempts);
    let members = json!({"revision": revision, "idempotency_key": key});
    json::canonical(&with_members(snapshot.parsed_request(), &members)).into()
}

/// Whether the frozen request is still a valid one for the same write once `input` is put in place.
pub(crate) fn check_answer(snapshot: &Snapshot, input: &Value) -> Result<(), Error> {
    if !input.is_object() || json::canonical(input).len() > MAX_ANSWER_BYTES {
        return Err(Error::invalid("/input", "must be an object of at most 1 MiB"));
    }
    if let Some(pointer) = json::find_unsafe_integer(input) {
        return Err(Error::invalid(
            &format!("/input{pointer}"),
            "is beyond 2^53, so the seller would round it",
        ));
    }
    let before = snapshot.parsed_request();
    let (after, marker) = (with_members(before.clone(), input), format!("context/{MARKER}"));
    for path in FIXED_MEMBERS.into_iter().chain([marker.as_str()]).map(|path| format!("/{path}")) {
        if before.pointer(&path) != after.pointer(&path) {
            return Err(Error::invalid(&format!("/input{path}"), "cannot be changed by a resume"));
        }
    }
    // A stop passes every limit and every queue, which it may do only for as long as it is nothing else.
    let tool = snapshot.binding.tool()?;
    if snapshot.op.intent.is_stop() && !intent::of_request(tool, &after, true).is_stop() {
        return Err(Error::invalid("/input", "cannot turn a pause or a cancellation into another change"));
    }
    tool.check_request(&after).map_err(|violations| within("/input", violations))
}

fn within(prefix: &str, violations: Vec<Violation>) -> Error {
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
