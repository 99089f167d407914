//! An HTTP endpoint, signed as Standard Webhooks specifies.

use std::{
    collections::HashMap,
    fmt::Write,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use adcp_ledger_core::{Error, Event};
use adcp_ledger_protocol::{Secret, net::http_client};
use async_trait::async_trait;
use aws_lc_rs::hmac;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::sync::Semaphore;
use url::Url;

use super::{Batch, CLOUD_EVENT, Sink, SinkError};

const TIMEOUT: Duration = Duration::from_secs(15);
const REQUESTS_PER_TENANT: usize = 64;
/// A reply's body is read only to keep its connection, and no further than this.
const MAX_REPLY_BYTES: usize = 64 << 10;

/// Posts each event on its own, many at once. Any 2xx accepts it; a redirect is not followed.
pub struct HttpSink {
    client: reqwest::Client,
    url: Url,
    secrets: Vec<Secret>,
    /// Tenants that share a sink do not share its limit, or one's stalled events would hold up the others.
    slots: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl HttpSink {
    /// Each secret is `whsec_` and base64. Every one signs, so that the receiver can change over at its own pace.
    pub fn new(url: Url, secrets: Vec<Secret>) -> Result<Self, Error> {
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Error::Config("an HTTP sink's url must be http or https".into()));
        }
        if secrets.is_empty() {
            return Err(Error::Config("an HTTP sink needs a secret to sign with".into()));
        }
        let sink = Self { client: http_client(), url, secrets, slots: Mutex::default() };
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

    async fn post(&self, event: &Event, keys: &[hmac::Key]) -> Result<(), SinkError> {
        let (id, timestamp) = (header_safe(&event.id), Timestamp::now().as_second().to_string());
        let sign = |key| {
            let mut mac = hmac::Context::with_key(key);
            [id.as_bytes(), b".", timestamp.as_bytes(), b".", &event.body]
                .iter()
                .for_each(|part| mac.update(part));
            format!("v1,{}", BASE64_STANDARD.encode(mac.sign()))
        };
        let request = self
            .client
            .post(self.url.clone())
            .timeout(TIMEOUT)
            .header("content-type", CLOUD_EVENT)
            .header("webhook-signature", keys.iter().map(sign).collect::<Vec<_>>().join(" "))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .body(event.body.clone());
        let mut reply = request.send().await.map_err(describe)?;
        let mut read = 0;
        while read < MAX_REPLY_BYTES
            && let Ok(Some(chunk)) = reply.chunk().await
        {
            read += chunk.len();
        }
        match reply.status() {
            status if status.is_success() => Ok(()),
            status => Err(SinkError::new(format_args!("the sink answered HTTP {status}"))),
        }
    }
}

#[async_trait]
impl Sink for HttpSink {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        let keys = &match self.keys() {
            Ok(keys) => keys,
            Err(why) => return batch.refuse_all(why),
        };
        let slots = &{
            let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
            slots
                .entry(batch.tenant().into())
                .or_insert_with(|| Arc::new(Semaphore::new(REQUESTS_PER_TENANT)))
                .clone()
        };
        let post = |index: usize| async move {
            let (_slot, event) = (slots.acquire().await, &batch.events()[index]);
            (index, self.post(event, keys).await.inspect(|()| batch.accept(event)))
        };
        let mut results: Vec<_> = stream::iter(0..batch.events().len())
            .map(post)
            .buffer_unordered(REQUESTS_PER_TENANT)
            .collect()
            .await;
        results.sort_unstable_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

/// An id as a header can carry it. Distinct ids stay distinct.
pub(super) fn header_safe(id: &str) -> String {
    id.bytes().fold(String::with_capacity(id.len()), |mut safe, byte| {
        match byte.is_ascii_graphic() && byte != b'%' {
            true => safe.push(byte.into()),
            false => write!(safe, "%{byte:02X}").expect("a string takes any text"),
        }
        safe
    })
}

/// The URL may hold a credential, so only the cause is kept.
fn describe(error: reqwest::Error) -> SinkError {
    if error.is_timeout() {
        return SinkError::new("the sink did not answer in time");
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    SinkError::new(format_args!("the sink was not reached: {}", causes.last().unwrap_or(&error)))
}
