//! Keeping secrets out of whatever is shown or published.

use std::sync::Arc;

use adcp_ledger_protocol::{
    client::Transport,
    echo::{self, REDACTED},
};
use bytes::Bytes;
use memchr::memmem;
use serde_json::Value;

use super::{
    parties::{Callbacks, Seller},
    snapshot::Snapshot,
};

/// How many of a request's own secrets are kept to look for, and how long each may be.
const MAX_REQUEST_SECRETS: usize = 16;
const MAX_SECRET_BYTES: usize = 4096;

/// Members by which a seller hands our secrets back in a result. Other names may be the seller's to give.
const ECHOED_MEMBERS: [&str; 3] = ["bank", "credentials", "governance_context"];

/// A seller may build these from the idempotency key, and a result is wrong without them.
const IDS: [&str; 5] = ["media_buy_id", "package_id", "proposal_id", "creative_id", "task_id"];

/// Members that hold a secret wherever they appear in a request, or in evidence that echoes one.
fn is_secret_name(name: &str) -> bool {
    const WORDS: [&str; 8] =
        ["token", "secret", "credential", "credentials", "password", "authorization", "api_key", "adcp-auth"];
    let ends_with = |word: &&str| {
        name.split_at_checked(name.len().saturating_sub(word.len())).is_some_and(|(rest, end)| {
            end.eq_ignore_ascii_case(word) && (rest.is_empty() || rest.ends_with(['_', '-']))
        })
    };
    matches!(name, "idempotency_key" | "governance_context" | "bank") || WORDS.iter().any(ends_with)
}

/// The secrets that a caller has put in a request, apart from its idempotency key. The `context` is
/// the caller's to get back.
pub(crate) fn secrets_in(request: &Value) -> Vec<String> {
    fn collect(value: &Value, is_secret: bool, found: &mut Vec<String>) {
        match value {
            _ if found.len() == MAX_REQUEST_SECRETS => {}
            Value::String(text) if is_secret && text.len() <= MAX_SECRET_BYTES => found.push(text.clone()),
            Value::Array(items) => items.iter().for_each(|item| collect(item, is_secret, found)),
            Value::Object(members) => members
                .iter()
                .filter(|(name, _)| {
                    !matches!(name.as_str(), "idempotency_key" | "context" | "account_holder")
                })
                .for_each(|(name, member)| collect(member, is_secret || is_secret_name(name), found)),
            _ => {}
        }
    }
    let mut found = Vec::new();
    collect(request, false, &mut found);
    found
}

/// Strikes out secret members by name, also inside strings that hold JSON, as MCP's text content does,
/// and tokens by their shape.
pub(crate) fn by_name(value: &mut Value) {
    match value {
        Value::Object(members) => members.iter_mut().for_each(|(name, member)| match is_secret_name(name) {
            true => *member = REDACTED.into(),
            false => by_name(member),
        }),
        Value::Array(items) => items.iter_mut().for_each(by_name),
        Value::String(text) => match text.starts_with('{').then(|| serde_json::from_str::<Value>(text)) {
            Some(Ok(parsed)) => {
                let mut inner = parsed.clone();
                by_name(&mut inner);
                if inner != parsed {
                    *text = inner.to_string();
                }
            }
            _ => by_shape(text),
        },
        _ => {}
    }
}

/// Strikes out a JWS, and the word after `Bearer`. The process that reads a callback does not know
/// the OAuth token that another process sent.
fn by_shape(text: &mut String) {
    if !(text.contains("eyJ") || text.contains("earer ")) {
        return;
    }
    let ends_word = |c: char| !(c.is_ascii_alphanumeric() || "-_.~+/".contains(c));
    let mut previous = "";
    let pieces = text.split_inclusive(ends_word).flat_map(|piece| {
        let word = piece.trim_end_matches(ends_word);
        let is_jws = word.starts_with("eyJ") && word.matches('.').count() >= 2;
        let is_bearer = word.len() >= 16 && previous.eq_ignore_ascii_case("bearer ");
        previous = piece;
        [if is_jws || is_bearer { REDACTED } else { word }, &piece[word.len()..]]
    });
    *text = pieces.collect();
}

/// Strikes out known secret values, wherever a seller has echoed them.
#[derive(Default)]
pub(crate) struct Scrubber {
    secrets: Vec<Arc<str>>,
    has_echoed_members: bool,
}

impl Scrubber {
    /// Only the secrets that occur in `raw`, which is nearly always none.
    pub(crate) fn for_message(snapshot: &Snapshot, seller: Option<&Seller>, raw: &[u8]) -> Self {
        let (binding, secrets) = (&snapshot.binding, &snapshot.secrets);
        let credentials: Vec<_> = seller.into_iter().flat_map(credentials).collect();
        let (callback, push) = (
            matches!(binding.callbacks, Callbacks::Hmac | Callbacks::Bearer).then(|| secrets.callback()),
            (binding.transport == Transport::A2a).then(|| secrets.push()),
        );
        let known = [
            secrets.request_key.as_deref(),
            callback.as_deref(),
            push.as_deref(),
            snapshot.request.as_deref().and_then(governance_token),
        ];
        let candidates = known
            .into_iter()
            .flatten()
            .chain(secrets.in_request.iter().map(String::as_str))
            .chain(credentials.iter().map(|it| &**it));
        Self {
            secrets: candidates.filter(|secret| echo::find(raw, secret).is_some()).map(Arc::from).collect(),
            has_echoed_members: ECHOED_MEMBERS
                .iter()
                .any(|name| memmem::find(raw, name.as_bytes()).is_some()),
        }
    }

    /// For words meant for a person.
    pub(crate) fn text(&self, text: &mut String) {
        self.strike(text);
        by_shape(text);
    }

    pub(crate) fn value(&self, value: &mut Value) {
        if let Some(Value::String(message)) = value.get_mut("message") {
            by_shape(message);
        }
        if !self.secrets.is_empty() || self.has_echoed_members {
            self.walk(value);
        }
    }

    fn walk(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.strike(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.walk(item)),
            Value::Object(members) => {
                for (mut name, mut member) in std::mem::take(members) {
                    match name.as_str() {
                        "bank" if member.is_object() => continue,
                        "credentials" | "governance_context" if member.is_string() => {
                            member = REDACTED.into()
                        }
                        name if IDS.contains(&name) && member.is_string() => {}
                        _ => self.walk(&mut member),
                    }
                    self.strike(&mut name);
                    members.insert(name, member);
                }
            }
            _ => {}
        }
    }

    fn strike(&self, text: &mut String) {
        for secret in &self.secrets {
            if let Some(struck) = echo::strike(text.as_bytes(), secret) {
                *text = String::from_utf8_lossy(&struck).into();
            }
        }
    }
}

/// A frozen request is canonical JSON and the token is printable ASCII, so it is found without parsing.
fn governance_token(request: &[u8]) -> Option<&str> {
    const MEMBER: &[u8] = br#""governance_context":""#;
    let value = &request[memmem::find(request, MEMBER)? + MEMBER.len()..];
    str::from_utf8(&value[..memchr::memchr2(b'"', b'\\', value)?]).ok()
}

fn credentials(seller: &Seller) -> impl Iterator<Item = Arc<str>> {
    seller.endpoint.secrets().filter_map(|secret| secret.reveal().ok())
}

/// Evidence is kept byte for byte, sealed, with one exception: a seller's credential is never stored.
pub(crate) fn evidence(raw: Bytes, seller: &Seller) -> Bytes {
    credentials(seller).fold(raw, |raw, secret| echo::strike(&raw, &secret).unwrap_or(raw))
}

/// Whether a message may echo a governance token, a JWS that only the frozen request can identify.
pub(crate) fn may_hold_a_token(raw: &[u8]) -> bool {
    memmem::find(raw, b"eyJ").is_some()
}

impl Snapshot {
    /// A stored request or piece of evidence as it may be shown: JSON if it is JSON, else text.
    pub(crate) fn redacted(&self, raw: &[u8]) -> Value {
        let mut value =
            serde_json::from_slice(raw).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(raw)));
        by_name(&mut value);
        Scrubber::for_message(self, None, raw).value(&mut value);
        value
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tokens_are_struck_by_shape_and_words_are_not() {
        let mut text =
            "Bearer 0123456789abcdef0 and jws=eyJhbGciOi.e30.c2ln, but Bearer token eyJpage".to_owned();
        by_shape(&mut text);
        assert_eq!(text, "Bearer [redacted] and jws=[redacted], but Bearer token eyJpage");
    }

    #[test]
    fn an_id_built_from_the_idempotency_key_survives() {
        let scrubber = Scrubber { secrets: vec!["key-0001".into()], has_echoed_members: false };
        let mut result = json!({"media_buy_id": "mb_key-0001", "ext": {"key-0001": "for key-0001"}});
        scrubber.value(&mut result);
        assert_eq!(result, json!({"media_buy_id": "mb_key-0001", "ext": {"[redacted]": "for [redacted]"}}));
    }

    #[test]
    fn secret_members_are_struck_at_any_depth_and_inside_text_content() {
        let mut value = json!({
            "reporting_webhook": {"authentication": {"credentials": "s1"}, "url": "https://a.example"},
            "content": [{"text": r#"{"invoice_recipient":{"bank":{"iban":"s2"}},"Access_Token":"s3"}"#}],
            "max_tokens": 5,
        });
        by_name(&mut value);
        assert!(["s1", "s2", "s3"].iter().all(|secret| !value.to_string().contains(secret)), "{value}");
        assert_eq!(
            (&value["reporting_webhook"]["url"], &value["max_tokens"]),
            (&json!("https://a.example"), &json!(5))
        );
    }
}
