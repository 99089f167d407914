//! Who is asking, and what they may reach.

use std::{sync::Arc, time::Duration};

use adcp_ledger_protocol::{
    Secret,
    client::{Credential, Endpoint},
};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use crate::{Currency, Error, Limit, rules::machine::Policy};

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
    /// How many calls to it one process keeps in flight.
    pub concurrency: usize,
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
            serializes_terminal_writes: false,
            poll_interval: Duration::from_secs(30),
            resend_window: None,
            review_after: Duration::from_secs(3600),
            pause_ttl: Duration::from_secs(7 * 86400),
            concurrency: 32,
            pass_through: Vec::new(),
            currency: None,
        }
    }

    /// The same, with a bearer token.
    pub fn with_token(mut self, token: impl Into<Secret>) -> Self {
        self.endpoint.credential = Credential::Token(token.into());
        self
    }

    pub(crate) fn policy(&self, lease: Duration) -> Policy {
        Policy {
            lease,
            timeout: self.endpoint.timeout,
            poll_interval: self.poll_interval,
            resend_window: self.resend_window,
            review_after: self.review_after,
            pause_ttl: self.pause_ttl,
            serializes_terminal_writes: self.serializes_terminal_writes,
        }
    }
}

/// A question for the [`Authorizer`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Access<'a> {
    /// The operation's tenant.
    pub tenant: &'a str,
    /// The principal that staged it.
    pub principal: &'a str,
    /// The seller's id.
    pub seller: &'a str,
    /// Every AdCP account reference that the request writes to. `null` is the seller's default account.
    pub accounts: &'a [Value],
}

/// Why access was not granted. A denial is a fact about the caller; an outage is not.
#[derive(Debug, Clone, thiserror::Error)]
pub enum AccessError {
    /// The tenant has no seller of this id.
    #[error("no seller of this id is configured for the tenant")]
    UnknownSeller,
    /// No, for this reason.
    #[error("{0}")]
    Denied(String),
    /// The answer is not known right now.
    #[error("{0}")]
    Unavailable(String),
}

/// Decides who may write to which seller's accounts, and supplies the seller's credential.
///
/// It is asked afresh before every staging, dispatch, callback, poll, readback and resume, and its
/// answer is never stored. Return the same `Arc` while nothing changes: that keeps the seller's
/// session and capabilities cached at no cost.
#[async_trait]
pub trait Authorizer: Send + Sync + 'static {
    /// The seller, if this principal may reach these accounts there now.
    async fn authorize(&self, access: Access<'_>) -> Result<Arc<Seller>, AccessError>;

    /// The tenant's limits. It is asked whenever a write may commit money, and an error refuses that write.
    async fn limits(&self, _tenant: &str) -> Result<Vec<Limit>, AccessError> {
        Ok(Vec::new())
    }

    /// Tenants that are known to have limits, so that a list of all limits has them before their first write.
    fn limited_tenants(&self) -> Vec<String> {
        Vec::new()
    }

    /// The seller without regard to any principal. Only its timings are used, for operations whose access is denied.
    fn timings(&self, _tenant: &str, _seller: &str) -> Option<Arc<Seller>> {
        None
    }

    /// Whether this deployment serves a tenant at all. A sink for all tenants gets only the events of those that it does.
    fn serves(&self, _tenant: &str) -> bool {
        true
    }
}
