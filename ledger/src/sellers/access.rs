//! Who is asking, and what they may reach.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use crate::{Error, rules::money::Limit, rules::parties::Seller};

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
    /// Whether it is for learning the outcome of a write already made, or for a stop. Allow those to a
    /// principal that may still read, or taking its role away would hide what it has bought.
    pub is_follow_up: bool,
    /// Whether it is only for reading the status and delivery of the tenant's media buys. Allow that even
    /// if the principal is gone: its buys go on spending.
    pub is_watch: bool,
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

impl From<AccessError> for Error {
    fn from(error: AccessError) -> Self {
        match error {
            AccessError::Unavailable(why) => Self::Unavailable(why),
            denial => Self::Forbidden(denial.to_string()),
        }
    }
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

    /// The seller without regard to any principal. Only its settings are used, for operations whose access is denied.
    fn timings(&self, _tenant: &str, _seller: &str) -> Option<Arc<Seller>> {
        None
    }

    /// The configured tenant whose name is this one, letter case aside. Staging refuses another spelling of it.
    fn spelling(&self, _tenant: &str) -> Option<String> {
        None
    }

    /// Whether this deployment serves a tenant at all. A sink for all tenants gets only the events of those that it does.
    fn serves(&self, _tenant: &str) -> bool {
        true
    }
}
