//! Posting events to one URL, a request each: what the HTTP and Slack sinks share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use adcp_ledger_core::{Error, Event, Retry};
use adcp_ledger_protocol::{client::retry_after, net::http_client};
use futures_util::{StreamExt, stream};
use reqwest::{RequestBuilder, StatusCode};
use tokio::{sync::Semaphore, time::Instant};
use url::Url;

use super::{Batch, SinkError};

const TIMEOUT: Duration = Duration::from_secs(15);
/// A reply's body is read only to keep its connection, and no further than this.
const MAX_REPLY_BYTES: usize = 64 << 10;

pub(super) struct Webhook {
    client: reqwest::Client,
    url: Url,
    requests_per_tenant: usize,
    /// Tenants that share a sink do not share its limits, or one's stalled events would hold up the others.
    tenants: Mutex<HashMap<String, Arc<Limits>>>,
}

struct Limits {
    slots: Semaphore,
    /// The endpoint has asked to be left alone until then.
    not_before: Mutex<Instant>,
}

impl Webhook {
    pub(super) fn new(url: Url, requests_per_tenant: usize) -> Result<Self, Error> {
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Error::Config("a sink's url must be http or https".into()));
        }
        Ok(Self { client: http_client(), url, requests_per_tenant, tenants: Mutex::default() })
    }

    /// Posts each event as `fill` makes it into a request. Any 2xx accepts it; a redirect is not followed.
    pub(super) async fn post_each(
        &self,
        batch: &Batch,
        fill: impl Fn(RequestBuilder, &Event) -> RequestBuilder + Sync,
    ) -> Vec<Result<(), SinkError>> {
        let fresh = || {
            let slots = Semaphore::new(self.requests_per_tenant);
            Arc::new(Limits { slots, not_before: Mutex::new(Instant::now()) })
        };
        let limits = lock(&self.tenants).entry(batch.tenant().into()).or_insert_with(fresh).clone();
        let (limits, fill) = (&limits, &fill);
        let post = |index: usize| async move {
            let (_slot, event) = (limits.slots.acquire().await, &batch.events()[index]);
            let request = fill(self.client.post(self.url.clone()).timeout(TIMEOUT), event);
            (index, limits.send(request).await.inspect(|()| batch.accept(event)))
        };
        let posts = stream::iter(0..batch.events().len()).map(post);
        let mut results: Vec<_> = posts.buffer_unordered(self.requests_per_tenant).collect().await;
        results.sort_unstable_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

impl Limits {
    async fn send(&self, request: RequestBuilder) -> Result<(), SinkError> {
        let left = lock(&self.not_before).saturating_duration_since(Instant::now());
        if !left.is_zero() {
            let why = "the sink has asked for a wait, with Retry-After".into();
            return Err(SinkError { why, retry: Retry::Untried(left) });
        }
        let mut reply = request.send().await.map_err(describe)?;
        let (status, wait) = (reply.status(), retry_after(reply.headers()).unwrap_or_default());
        // These two speak of the endpoint. With any other status the wait is for this event alone.
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            let mut not_before = lock(&self.not_before);
            *not_before = (Instant::now() + wait).max(*not_before);
        }
        let mut read = 0;
        while read < MAX_REPLY_BYTES
            && let Ok(Some(chunk)) = reply.chunk().await
        {
            read += chunk.len();
        }
        match status.is_success() {
            true => Ok(()),
            false => Err(SinkError::new(format_args!("the sink answered HTTP {status}")).retry_after(wait)),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
