//! How much one request may ask of the API.

use std::time::Duration;

use adcp_ledger_core::MAX_REQUEST_BYTES;

/// The largest request body: the largest AdCP request, and room for the members around it.
pub const MAX_BODY_BYTES: usize = MAX_REQUEST_BYTES + (64 << 10);

/// The longest `wait`. A longer one is cut to this.
pub const MAX_WAIT: Duration = Duration::from_secs(300);
