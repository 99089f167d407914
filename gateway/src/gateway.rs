//! The gateway's settings, and what one request works with.

use std::{sync::Arc, time::Duration};

use adcp_ledger_core::{Caller, Directory, Ledger, MAX_REQUEST_BYTES, Principal, Relay};
use adcp_ledger_http::{Intake, MAX_CONNECTIONS};
use tokio_util::sync::CancellationToken;
use url::Url;

/// The largest request body: the largest AdCP request, and room for the JSON-RPC around it.
const MAX_BODY_BYTES: usize = MAX_REQUEST_BYTES + (64 << 10);

/// The official Python SDK gives up on a call after 30 seconds, and MCP's own clients after 60.
const PATIENCE: Duration = Duration::from_secs(20);

/// Serves each configured seller at `/mcp/{seller}`.
#[derive(Clone)]
pub struct Gateway {
    pub(crate) ledger: Ledger,
    pub(crate) directory: Arc<Directory>,
    pub(crate) public_url: Option<Url>,
    pub(crate) patience: Duration,
    pub(crate) shutdown: CancellationToken,
    pub(crate) intake: Intake,
}

impl Gateway {
    /// A gateway for the principals of `directory`.
    pub fn new(ledger: Ledger, directory: Arc<Directory>) -> Self {
        Self {
            ledger,
            directory,
            public_url: None,
            patience: PATIENCE,
            shutdown: CancellationToken::new(),
            intake: Intake::new(MAX_BODY_BYTES, MAX_CONNECTIONS, 2 * MAX_BODY_BYTES),
        }
    }

    /// Where agents reach the router. It is the one `Origin` that may call, and where agents find the key that
    /// signs their callbacks.
    pub fn public_url(self, public_url: Option<Url>) -> Self {
        Self { public_url, ..self }
    }

    /// The longest that a write waits for its outcome before it answers `submitted`. The default is 20 seconds.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Once this is cancelled, a waiting write answers with what is known.
    pub fn shutdown(self, shutdown: CancellationToken) -> Self {
        Self { shutdown, ..self }
    }
}

/// An authenticated agent, calling one seller.
pub(crate) struct Agent<'a> {
    pub(crate) gateway: &'a Gateway,
    pub(crate) principal: &'a Principal,
    pub(crate) caller: &'a Caller,
    pub(crate) relay: Relay<'a>,
    pub(crate) traceparent: Option<&'a str>,
}
