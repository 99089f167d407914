//! The ledger as a seller's MCP endpoint. An agent changes its URL and its token, and nothing else.
//!
//! Reads pass through to the seller. Each keyed write becomes an operation, and one that does not
//! settle during the call becomes a task that the ledger answers polls for. Nothing is kept between
//! requests, so any replica serves any request.
//!
//! ```no_run
//! # use std::sync::Arc;
//! # fn mount(ledger: adcp_ledger_core::Ledger, directory: Arc<adcp_ledger_core::Directory>) {
//! let gateway = adcp_ledger_gateway::Gateway::new(ledger.clone(), directory);
//! let worker = adcp_ledger_worker::Worker::new(ledger).stream(gateway.callbacks());
//! let app: axum::Router = axum::Router::new().merge(gateway.router()); // serves /mcp/{seller}
//! # }
//! ```

mod amendments;
mod answer;
mod callbacks;
mod capabilities;
mod gateway;
mod identity;
mod marker;
mod outcome;
mod reads;
mod refusal;
mod rpc;
mod server;
mod tasks;
mod tools;
mod writes;

pub use self::{gateway::Gateway, writes::operation_id};
