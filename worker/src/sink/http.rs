//! An HTTP endpoint, signed as Standard Webhooks specifies.

use adcp_ledger_core::{Error, Event};
use adcp_ledger_protocol::Secret;
use async_trait::async_trait;
use aws_lc_rs::hmac;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use jiff::Timestamp;
use reqwest::RequestBuilder;
use url::Url;

use super::{Batch, CLOUD_EVENT, Sink, SinkError, header_safe, webhook::Webhook};

const REQUESTS_PER_TENANT: usize = 64;

/// Posts each event on its own, many at once. Any 2xx accepts it; a redirect is not followed.
pub struct HttpSink {
    webhook: Webhook,
    secrets: Vec<Secret>,
}

impl HttpSink {
    /// Each secret is `whsec_` and base64. Every one signs, so that the receiver can change over at its own pace.
    pub fn new(url: Url, secrets: Vec<Secret>) -> Result<Self, Error> {
        let webhook = Webhook::new(url, REQUESTS_PER_TENANT)?;
        if secrets.is_empty() {
            return Err(Error::Config("an HTTP sink needs a secret to sign with".into()));
        }
        let sink = Self { webhook, secrets };
        sink.keys().map_err(Error::Config)?;
        Ok(sink)
    }

    fn keys(&self) -> Result<Vec<hmac::Key>, String> {
        let key = |secret: &Secret| {
            let text = secret.reveal().map_err(|error| format!("the sink has no secret: {error}"))?;
            match BASE64_STANDARD_NO_PAD
                .decode(text.strip_prefix("whsec_").unwrap_or(&text).trim_end_matches('='))
            {
                Ok(bytes) if !bytes.is_empty() => Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes)),
                _ => Err(format!("{secret:?} must be `whsec_` followed by base64, to sign a sink's events")),
            }
        };
        self.secrets.iter().map(key).collect()
    }
}

#[async_trait]
impl Sink for HttpSink {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        match self.keys() {
            Ok(keys) => self.webhook.post_each(batch, |request, event| signed(request, event, &keys)).await,
            Err(why) => batch.refuse_all(why),
        }
    }
}

fn signed(request: RequestBuilder, event: &Event, keys: &[hmac::Key]) -> RequestBuilder {
    // Dots separate the signed parts, and callers choose part of the id, so it must hold none.
    let (id, timestamp) = (header_safe(&event.id, b"."), Timestamp::now().as_second().to_string());
    let sign = |key| {
        let mut mac = hmac::Context::with_key(key);
        [id.as_bytes(), b".", timestamp.as_bytes(), b".", &event.body]
            .iter()
            .for_each(|part| mac.update(part));
        format!("v1,{}", BASE64_STANDARD.encode(mac.sign()))
    };
    request
        .header("content-type", CLOUD_EVENT)
        .header("webhook-signature", keys.iter().map(sign).collect::<Vec<_>>().join(" "))
        .header("webhook-id", id)
        .header("webhook-timestamp", timestamp)
        .body(event.body.clone())
}
