//! Keeping secrets out of whatever is shown or published.

use std::sync::Arc;

use adcp_ledger_protocol::client::{Credential, Transport};
use bytes::Bytes;
use memchr::memmem;
use serde_json::Value;

use crate::{Callbacks, Seller, snapshot::Snapshot};

const REDACTED: &str = "[redacted]";

/// A shorter secret would strike out ordinary words.
const MIN_SECRET_LEN: usize = 8;

/// Members that hold a secret wherever they appear in a request, or in evidence that echoes one.
fn is_secret_name(name: &str) -> bool {
    const WORDS: [&str; 7] =
        ["token", "secret", "credential", "credentials", "password", "authorization", "api_key"];
    let ends_with = |word: &&str| {
        name.strip_suffix(*word).is_some_and(|rest| rest.is_empty() || rest.ends_with(['_', '-']))
    };
    matches!(name, "idempotency_key" | "governance_context" | "bank") || WORDS.iter().any(ends_with)
}

/// Strikes out secret members by name, also inside strings that hold JSON, as MCP's text content does.
pub(crate) fn by_name(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.iter_mut().for_each(|(name, member)| match is_secret_name(&name.to_ascii_lowercase()) {
                true => *member = REDACTED.into(),
                false => by_name(member),
            })
        }
        Value::Array(items) => items.iter_mut().for_each(by_name),
        Value::String(text) if text.starts_with('{') => {
            if let Ok(parsed) = serde_json::from_str::<Value>(text) {
                let mut inner = parsed.clone();
                by_name(&mut inner);
                if inner != parsed {
                    *text = inner.to_string();
                }
            }
        }
        _ => {}
    }
}

/// Strikes out known secret values, wherever a seller has echoed them.
#[derive(Default)]
pub(crate) struct Scrubber {
    secrets: Vec<Arc<str>>,
    strikes_bank_details: bool,
}

impl Scrubber {
    /// Only the secrets that occur in `raw`, which is nearly always none.
    pub(crate) fn for_message(snapshot: &Snapshot, seller: Option<&Seller>, raw: &[u8]) -> Self {
        let (binding, secrets) = (&snapshot.binding, &snapshot.secrets);
        let candidates = [
            secrets.request_key.as_deref().map(Arc::from),
            matches!(binding.callbacks, Callbacks::Hmac | Callbacks::Bearer)
                .then(|| secrets.callback().into()),
            (binding.transport == Transport::A2a).then(|| secrets.push().into()),
            seller.and_then(credential),
        ];
        let occurs = |secret: &Arc<str>| {
            secret.len() >= MIN_SECRET_LEN && memmem::find(raw, secret.as_bytes()).is_some()
        };
        let strikes_bank_details = memmem::find(raw, b"\"bank\"").is_some();
        Self { secrets: candidates.into_iter().flatten().filter(occurs).collect(), strikes_bank_details }
    }

    pub(crate) fn text(&self, text: &mut String) {
        for secret in &self.secrets {
            if text.contains(&**secret) {
                *text = text.replace(&**secret, REDACTED);
            }
        }
    }

    pub(crate) fn value(&self, value: &mut Value) {
        if self.secrets.is_empty() && !self.strikes_bank_details {
            return;
        }
        match value {
            Value::String(text) => self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item)),
            Value::Object(members) => {
                members.retain(|name, member| name != "bank" || !member.is_object());
                members.values_mut().for_each(|member| self.value(member));
            }
            _ => {}
        }
    }
}

fn credential(seller: &Seller) -> Option<Arc<str>> {
    match &seller.endpoint.credential {
        Credential::Token(token) => token.reveal().ok(),
        _ => None,
    }
}

/// Evidence is kept byte for byte, sealed, with one exception: a seller's credential is never stored.
pub(crate) fn evidence(raw: Bytes, seller: &Seller) -> Bytes {
    match credential(seller).filter(|token| token.len() >= MIN_SECRET_LEN) {
        Some(token) if memmem::find(&raw, token.as_bytes()).is_some() => {
            String::from_utf8_lossy(&raw).replace(&*token, REDACTED).into()
        }
        _ => raw,
    }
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
