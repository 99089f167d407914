//! Outbound HTTP, with a guard on every URL that a seller supplies.

mod address;
mod clients;

use std::{error::Error, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{StatusCode, header};
use url::{Host, Origin, Url};

pub use address::is_reserved;
pub use clients::http_client;

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a fetch failed. The text holds neither the URL nor anything from the body.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FetchError {
    /// A seller-supplied URL of another scheme.
    #[error("a URL that the seller supplies must use HTTPS")]
    NotHttps,
    /// A seller-supplied URL that leads inside a network.
    #[error("the host has no public address")]
    ReservedAddress,
    /// HTTP 404 or 410; or 401 or 403, which is how authenticated APIs and object stores answer for an unknown path.
    #[error("not found, or not public")]
    NotFound,
    /// A redirect, with where it leads.
    #[error("the server redirects, and redirects are not followed")]
    Redirect(Box<Url>),
    /// Any other status but success.
    #[error("the server answered HTTP {0}")]
    Status(u16),
    /// A body past this many bytes.
    #[error("the response is larger than {0} bytes")]
    TooLarge(usize),
    /// No whole answer in time.
    #[error("timed out")]
    Timeout,
    /// The connection failed, with the cause.
    #[error("{0}")]
    Transport(String),
}

impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            return Self::Timeout;
        }
        let error = error.without_url();
        let mut root: &(dyn Error + 'static) = &error;
        while let Some(source) = root.source() {
            root = source;
        }
        root.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::Transport(root.to_string()))
    }
}

/// Fetches on behalf of one seller. The origin that the operator configured is trusted; any other must be
/// HTTPS on a public address.
#[derive(Debug, Clone)]
pub struct Fetcher {
    trusted: Arc<Origin>,
}

impl Fetcher {
    /// A fetcher that trusts the origin of `trusted`.
    pub fn new(trusted: &Url) -> Self {
        Self { trusted: Arc::new(trusted.origin()) }
    }

    /// The client to use for `url`, and for that URL only.
    pub fn client_for(&self, url: &Url) -> Result<reqwest::Client, FetchError> {
        if url.origin() == *self.trusted {
            return Ok(http_client());
        }
        match url.host() {
            _ if url.scheme() != "https" => Err(FetchError::NotHttps),
            Some(Host::Ipv4(address)) if is_reserved(address.into()) => Err(FetchError::ReservedAddress),
            Some(Host::Ipv6(address)) if is_reserved(address.into()) => Err(FetchError::ReservedAddress),
            _ => Ok(clients::guarded_client()),
        }
    }

    /// The body at `url`, within 10 seconds and `max_bytes`, following no redirect.
    pub async fn get(&self, url: &Url, max_bytes: usize) -> Result<Bytes, FetchError> {
        let response = self.client_for(url)?.get(url.clone()).timeout(FETCH_TIMEOUT).send().await?;
        let location = || url.join(response.headers().get(header::LOCATION)?.to_str().ok()?).ok();
        match response.status() {
            status if status.is_success() => read_capped(response, max_bytes).await,
            StatusCode::NOT_FOUND | StatusCode::GONE | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(FetchError::NotFound)
            }
            status => Err(match location().filter(|_| status.is_redirection()) {
                Some(target) => FetchError::Redirect(Box::new(target)),
                None => FetchError::Status(status.as_u16()),
            }),
        }
    }
}

/// Reads a body, giving up as soon as it is known to pass `max_bytes`.
pub async fn read_capped(mut response: reqwest::Response, max_bytes: usize) -> Result<Bytes, FetchError> {
    let declared = response.content_length();
    if declared.is_some_and(|length| length > max_bytes as u64) {
        return Err(FetchError::TooLarge(max_bytes));
    }
    if declared.is_some() {
        // The length is enforced by the connection, and a body that arrives in one piece is not copied.
        return Ok(response.bytes().await?);
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if chunk.len() > max_bytes - body.len() {
            return Err(FetchError::TooLarge(max_bytes));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.into())
}
