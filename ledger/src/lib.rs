//! Durable AdCP writes on PostgreSQL: each is made at most once and gets one true outcome.
//!
//! A [`Ledger`] is a handle on one schema. A caller stages and dispatches through it, the
//! `adcp-ledger-receiver` crate feeds it callbacks, and `adcp-ledger-worker` does whatever is left.
//! The rules themselves are one pure function, [`machine::decide`].
//!
//! ```no_run
//! use std::{sync::Arc, time::Duration};
//!
//! use adcp_ledger_core::{Caller, Directory, Ledger, LedgerKey, NewOperation, Options, Principal, Role, Seller, Tenants};
//!
//! # async fn buy(request: serde_json::Value, key: LedgerKey) -> Result<(), Box<dyn std::error::Error>> {
//! let seller = Seller::new("daily-news", "https://sales.example/mcp".parse()?).with_token("secret");
//! let agent = Principal::new("buying-agent", Tenants::one("acme"), Role::Buyer);
//! let directory = Arc::new(Directory::new(vec![agent], vec![(Tenants::one("acme"), seller)])?);
//! let ledger = Ledger::new(Options::new("postgres://localhost/buyer", key), directory)?;
//! ledger.migrate().await?;
//!
//! let caller = Caller::new("buying-agent", "acme", Role::Buyer);
//! ledger.stage(&caller, "op-1", NewOperation::new("daily-news", "order-1", request)).await?;
//! ledger.dispatch(&caller, "op-1", None).await?;
//! let operation = ledger.wait(&caller, "op-1", Duration::from_secs(30)).await?;
//! println!("{} is {}", operation.id, operation.state);
//! # Ok(()) }
//! ```

#[doc(hidden)]
pub mod failpoint;
pub mod machine;
#[doc(hidden)]
pub mod restraint;

mod access;
mod actions;
mod advance;
mod apply;
mod binding;
mod callbacks;
mod carried;
mod directory;
mod dispatch;
mod doctor;
mod error;
mod events;
mod freeze;
mod history;
mod ledger;
mod list;
mod metrics;
mod outbox;
mod overview;
mod peers;
mod prune;
mod readback;
mod reading;
mod recent;
mod redact;
mod reseal;
mod snapshot;
mod stage;
mod store;
mod vault;
mod view;
mod waiting;
mod watches;

pub use adcp_ledger_protocol as protocol;
pub use async_trait::async_trait;
pub use tokio_postgres;

pub use self::{
    access::{Access, AccessError, Authorizer, Callbacks, Caller, Role, Seller},
    actions::{CurrentPause, Outcome},
    advance::Due,
    callbacks::{Receipt, Route},
    directory::{Directory, Principal, Tenants},
    dispatch::Permit,
    doctor::{Finding, Health},
    error::Error,
    freeze::{Adopt, MARKER, MAX_REQUEST_BYTES, NewOperation},
    history::HistoryItem,
    ledger::{CallbackLimits, Ledger, Options},
    list::{Filter, Page},
    machine::{Reason, Source, State},
    outbox::{Claim, DEFAULT_MAX_EVENT_ATTEMPTS, Event, EventLease, EventQueue, EventTable, OutboxItem},
    overview::{HourlySettlements, KeyMove, OutboxSummary, Overview, Queue, SellerHealth},
    prune::Chore,
    stage::Staged,
    store::{Connector, Wake},
    vault::LedgerKey,
    view::{OperationView, PauseView, RefusedCallbacks},
    watches::{MediaBuy, MediaBuyPage, WatchBatch},
};
