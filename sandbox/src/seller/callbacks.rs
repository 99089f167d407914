//! Builds, authenticates and delivers AdCP callbacks and native A2A pushes.

use std::time::Duration;

use adcp_ledger_protocol::{TaskStatus, net::http_client, webhook::hmac_headers};
use axum::http::{HeaderMap, HeaderValue, header};
use jiff::Timestamp;
use serde_json::{Value, json};
use url::{Host, Url};

use super::{
    A2aVersion, SellerError, SellerOptions, Shared,
    book::{Answer, Book, TASK, Write},
};
use crate::goods::object;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A callback or native push that a test may edit before [`Seller::send`](super::Seller::send) signs it.
#[derive(Debug, Clone)]
pub struct Callback {
    /// Where it goes.
    pub url: String,
    /// What it says.
    pub body: Value,
    pub(super) order: usize,
    /// The registration's `authentication`, or null.
    pub(super) authentication: Value,
    /// For a native push, its version and the registration's `token`.
    native: Option<(A2aVersion, Value)>,
    pub(super) missigned: bool,
    pub(super) rekeyed: bool,
}

impl Callback {
    fn new(order: usize, route: &Value, body: Value) -> Option<Self> {
        let (url, authentication) = (route["url"].as_str()?.into(), route["authentication"].clone());
        Some(Self { url, body, order, authentication, native: None, missigned: false, rekeyed: false })
    }
}

pub(super) fn delivery_key() -> Value {
    format!("whk_{}", uuid::Uuid::new_v4().simple()).into()
}

impl Book {
    /// The callback that tells a task's present state, if its request registered for one.
    pub(super) fn task_callback(&self, task: usize, request: &Value) -> Option<Callback> {
        let record = &self.tasks[task];
        self.callback(&record.write, request, &record.answer, self.id(TASK, task), record.updated)
    }

    pub(super) fn callback(
        &self,
        write: &Write,
        request: &Value,
        answer: &Answer,
        task_id: String,
        at: Timestamp,
    ) -> Option<Callback> {
        let route = request.get("push_notification_config")?;
        let has_result = !matches!(answer, Answer::Bare(status) if *status != TaskStatus::InputRequired);
        let body = object([
            ("idempotency_key", delivery_key()),
            ("operation_id", route["operation_id"].clone()),
            ("token", route["token"].clone()),
            ("task_id", task_id.into()),
            ("task_type", write.tool.name().into()),
            ("status", json!(answer.status())),
            ("timestamp", json!(at)),
            ("result", has_result.then(|| self.render(write, request, answer)).into()),
        ]);
        Callback::new(write.order, route, body)
    }

    /// A snapshot of an A2A Task, if its caller registered for native push.
    pub(super) fn push(&self, task: usize, options: &SellerOptions) -> Option<Callback> {
        let record = &self.tasks[task];
        let native = record.native.as_ref()?;
        let route = native.push.as_ref()?;
        let body = native.version.envelope(self.native_task(task, None, options));
        let push = Callback::new(record.write.order, route, body)?;
        Some(Callback { native: Some((native.version, route["token"].clone())), ..push })
    }
}

impl Shared {
    pub(super) fn may_call(&self, url: &str) -> bool {
        Url::parse(url).is_ok_and(|url| match url.host() {
            _ if self.options.allow_remote_callbacks => true,
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        })
    }

    /// The headers that authenticate `body` in the way that was registered.
    pub(super) fn headers(&self, callback: &Callback, body: &[u8]) -> Result<HeaderMap, SellerError> {
        let authentication = &callback.authentication;
        let scheme = authentication["schemes"][0].as_str().or(authentication["scheme"].as_str());
        let secret = authentication["credentials"].as_str().unwrap_or_default();
        let text = |text: &str| {
            HeaderValue::from_str(text)
                .map_err(|_| SellerError::Invalid("a header cannot carry that secret".into()))
        };
        let mut headers = match scheme {
            Some("HMAC-SHA256") => hmac_headers(secret, body, Timestamp::now()),
            Some(scheme) => {
                HeaderMap::from_iter([(header::AUTHORIZATION, text(&format!("{scheme} {secret}"))?)])
            }
            None if callback.native.is_none() && self.options.signed_callbacks => {
                self.sign(&callback.url, body)?
            }
            None => HeaderMap::new(),
        };
        if let Some((_, Value::String(token))) = &callback.native {
            headers.insert("x-a2a-notification-token", text(token)?);
        }
        let a2a = matches!(callback.native, Some((A2aVersion::V1_0, _)));
        headers.insert(
            header::CONTENT_TYPE,
            text(if a2a { "application/a2a+json" } else { "application/json" })?,
        );
        Ok(headers)
    }

    pub(super) async fn post(
        &self,
        url: &str,
        headers: HeaderMap,
        body: Vec<u8>,
    ) -> Result<u16, SellerError> {
        if !self.may_call(url) {
            return Err(SellerError::Invalid(
                "callbacks go only to loopback without `allow_remote_callbacks`".into(),
            ));
        }
        let sent = http_client().post(url).headers(headers).body(body).timeout(TIMEOUT).send().await;
        let mut response = sent.map_err(|cause| SellerError::Unanswered(cause.without_url()))?;
        // Reading to the end lets the connection be used again.
        while let Ok(Some(_)) = response.chunk().await {}
        Ok(response.status().as_u16())
    }

    /// One attempt, recorded in the audit.
    pub(super) async fn send(&self, callback: &Callback) -> Result<u16, SellerError> {
        let _turn = self.deliveries.acquire().await;
        let mut reworded = self.options.is_prebid().then(|| callback.clone());
        let (headers, mut body) = match &mut reworded {
            Some(callback) => self.word_as_prebid(callback)?,
            None => {
                let body = serde_json::to_vec(&callback.body).expect("a JSON value serializes");
                (self.headers(callback, &body)?, body)
            }
        };
        let callback = reworded.as_ref().unwrap_or(callback);
        if callback.missigned {
            body.push(b'\n');
        }
        let status = self.post(&callback.url, headers, body).await;
        let mut book = self.book();
        book.totals.callbacks += 1;
        if let Some(order) = book.orders.get_mut(callback.order) {
            order.deliveries.push((status.as_ref().ok().copied(), callback.native.is_some()));
        }
        status
    }

    /// Tries until the buyer gives an answer that the protocol calls final.
    pub(super) async fn deliver(&self, mut callback: Callback) {
        for attempt in 0..self.options.callback_attempts {
            if attempt > 0 {
                tokio::time::sleep(Duration::from_millis(self.options.callback_retry_ms)).await;
            }
            if callback.rekeyed {
                callback.body["idempotency_key"] = delivery_key();
            }
            self.callbacks.pass().await;
            if !matches!(
                self.send(&callback).await,
                Ok(408 | 425 | 429 | 500..) | Err(SellerError::Unanswered(_))
            ) {
                return;
            }
        }
    }
}
