//! The parties to a write: who asks for it, and the seller that it goes to.

use std::time::Duration;

use adcp_ledger_protocol::{
    Secret,
    client::{Credential, Endpoint},
};
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

use super::{
    ids::Digest,
    ids::short_digest,
    machine::{CredentialMark, Policy},
    money::Currency,
};
use crate::Error;

pub(crate) const NAME_RULE: &str = "must be 1 to 100 letters, digits, '-', '_', '.' or '~'";

/// Whether a tenant or seller id can stand in a URL's path as it is.
pub(crate) fn is_name(name: &str) -> bool {
    let is_unreserved = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    (1..=100).contains(&name.len()) && name.bytes().all(is_unreserved) && !matches!(name, "." | "..")
}

/// What a principal may do. Each role includes the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Reads.
    Viewer,
    /// Also writes.
    Buyer,
    /// Also resolves operations and retries dead events.
    Operator,
}

/// A principal that the host has authenticated, acting for one tenant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    /// Its stable id. The principal that stages an operation owns its pauses.
    pub principal: String,
    /// Whose operations it sees.
    pub tenant: String,
    /// What it may do.
    pub role: Role,
}

impl Caller {
    /// A caller.
    pub fn new(principal: impl Into<String>, tenant: impl Into<String>, role: Role) -> Self {
        Self { principal: principal.into(), tenant: tenant.into(), role }
    }

    /// Refuses a caller below `role`.
    pub fn require(&self, role: Role) -> Result<(), Error> {
        if self.role >= role {
            return Ok(());
        }
        Err(Error::Forbidden(format!("this needs the {} role", format!("{role:?}").to_lowercase())))
    }
}

/// How a seller authenticates its callbacks. An operation keeps the mode that it was staged with.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Callbacks {
    /// RFC 9421 signatures.
    #[default]
    Rfc9421,
    /// Legacy HMAC-SHA256, with a secret per operation.
    Hmac,
    /// A legacy bearer token per operation.
    Bearer,
    /// None are asked for, and the ledger polls.
    None,
}

/// One seller, as one tenant reaches it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Seller {
    /// Its URL-safe id.
    pub id: String,
    /// Where it is and how to speak to it.
    pub endpoint: Endpoint,
    /// The only account ids that may be written to. The [`Directory`](crate::Directory) enforces it.
    pub accounts: Option<Vec<String>>,
    /// How it authenticates its callbacks.
    pub callbacks: Callbacks,
    /// Where its callback keys are, if they are not to be discovered.
    pub jwks_url: Option<Url>,
    /// The publishers whose `adagents.json` may pin those keys. Empty means the ones that it declares.
    pub publishers: Vec<Url>,
    /// Whether its terminal A2A pushes can be taken at their word.
    pub serializes_terminal_writes: bool,
    /// The first wait for a poll or readback.
    pub poll_interval: Duration,
    /// Shortens the replay window that it declares. Zero sends once.
    pub resend_window: Option<Duration>,
    /// How long doubt lasts before a person is asked.
    pub review_after: Duration,
    /// How long a pause can be resumed.
    pub pause_ttl: Duration,
    /// Whether a purchase in doubt is resent where no readback can be had.
    pub trust_replay: bool,
    /// Whether several tenants buy through this entry, and so see one set of books. The
    /// [`Directory`](crate::Directory) sets it.
    pub is_shared: bool,
    /// How many calls to it one process keeps in flight.
    pub concurrency: usize,
    /// The most calls a second that one process makes to it, for all tenants that share its credential.
    pub rate: Option<f64>,
    /// Tools outside AdCP's reads that the gateway may relay. No limit or record covers them.
    pub pass_through: Vec<String>,
    /// The currency of budgets that name none.
    pub currency: Option<Currency>,
}

impl Seller {
    /// An MCP seller on AdCP 3.2, with no credential and the default timings.
    pub fn new(id: impl Into<String>, url: Url) -> Self {
        Self {
            id: id.into(),
            endpoint: Endpoint::new(url),
            accounts: None,
            callbacks: Callbacks::default(),
            jwks_url: None,
            publishers: Vec::new(),
            serializes_terminal_writes: false,
            poll_interval: Duration::from_secs(30),
            resend_window: None,
            review_after: Duration::from_secs(3600),
            pause_ttl: Duration::from_secs(7 * 86400),
            trust_replay: false,
            is_shared: false,
            concurrency: 32,
            rate: None,
            pass_through: Vec::new(),
            currency: None,
        }
    }

    /// The same, with a bearer token.
    pub fn with_token(mut self, token: impl Into<Secret>) -> Self {
        self.endpoint.credential = Credential::Token(token.into());
        self
    }

    /// Its address, as a digest, since a URL may hold a credential.
    pub(crate) fn endpoint_digest(&self) -> Uuid {
        short_digest(&[self.endpoint.url.as_str().as_bytes()])
    }

    /// Whether what another tenant bought at `endpoint` is in the books that this entry shows.
    pub(crate) fn shares_books_with(&self, endpoint: Uuid) -> bool {
        self.is_shared && endpoint == self.endpoint_digest()
    }

    pub(crate) fn policy(&self, lease: Duration) -> Policy {
        let secrets = self.endpoint.secrets().filter_map(|secret| secret.reveal().ok());
        let fingerprint = secrets.fold(0_u32, |earlier, secret| {
            let [a, b, c, ..] = Digest::of(&[&earlier.to_be_bytes(), secret.as_bytes()]).0;
            u32::from_be_bytes([0, a, b, c])
        });
        Policy {
            lease,
            timeout: self.endpoint.timeout,
            poll_interval: self.poll_interval,
            resend_window: self.resend_window,
            review_after: self.review_after,
            pause_ttl: self.pause_ttl,
            serializes_terminal_writes: self.serializes_terminal_writes,
            trust_replay: self.trust_replay,
            credential: CredentialMark {
                fingerprint,
                is_renewed: matches!(self.endpoint.credential, Credential::OAuth(_)),
            },
        }
    }
}
