//! The buyer's side of the Ad Context Protocol. Nothing here touches a database.
//!
//! ```
//! use adcp_ledger_protocol::{Release, json};
//!
//! let request = json::parse(br#"{"account": {"account_id": "acct-1"}}"#)?;
//! let tool = Release::V3_2.tool("buy_products").expect("3.2 has it");
//! let violations = tool.check_request(&request).unwrap_err();
//! assert!(violations.iter().any(|violation| violation.pointer == "/purchases"));
//! # Ok::<(), json::JsonError>(())
//! ```

pub mod budget;
pub mod client;
pub mod dialect;
pub mod echo;
pub mod json;
pub mod keys;
pub mod net;
pub mod signing;
pub mod webhook;

mod capabilities;
mod error;
mod release;
mod reply;
mod sample;
mod schema;
mod secret;
mod status;
mod tool;
mod weight;

pub use capabilities::{Capabilities, Replay};
pub use error::{AdcpError, ErrorClass, Recovery};
pub use release::{Release, UnknownRelease, Version};
pub use reply::{Failure, NativeTask, Reply};
pub use schema::Violation;
pub use secret::{Secret, SecretError};
pub use status::TaskStatus;
pub use tool::Tool;
