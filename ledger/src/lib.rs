//! Durable AdCP writes on PostgreSQL: each is made at most once and gets one true outcome.
//!
//! A [`Ledger`] is a handle on one schema. A caller stages and dispatches through it, the
//! `adcp-ledger-receiver` crate feeds it callbacks, and `adcp-ledger-worker` does whatever is left.
//! The rules themselves are one pure function, `decide`.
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
#[doc(hidden)]
pub mod pacing;

#[doc(hidden)]
pub mod rules;

mod admin;
mod events;
mod ledger;
mod media_buys;
mod metrics;
mod money;
mod operations;
mod queries;
mod sellers;
mod store;

pub use adcp_ledger_protocol as protocol;
pub use async_trait::async_trait;
pub use rust_decimal::Decimal;
pub use tokio_postgres;

pub use self::{
    admin::Admin,
    admin::doctor::{Finding, Health},
    admin::findings::{Adoption, Difference, Reconcile, Reconciled, UnreadAccount},
    admin::prune::Chore,
    admin::upgrade::Progress,
    events::callbacks::{CALLBACK_STREAM, OwedCallback},
    events::{
        Claim, DEFAULT_MAX_EVENT_ATTEMPTS, DEFAULT_STREAM, EVENT_TYPES, Event, EventLease, EventTable,
        Events, OutboxFilter, OutboxItem, Subscription,
    },
    ledger::{CallbackLimits, Ledger, Options},
    media_buys::{MediaBuy, MediaBuyPage, MediaBuyWrite, PackageBudget},
    money::{Allowance, Finances, LimitUsage, Report, ReportItem},
    operations::actions::{Outcome, Review},
    operations::callbacks::{Receipt, Route},
    operations::pauses::CurrentPause,
    operations::permit::Permit,
    operations::relay::Relay,
    operations::stage::Staged,
    queries::Queries,
    queries::console::{Choices, Wait},
    queries::history::HistoryItem,
    queries::list::{Filter, Page},
    queries::overview::{HourlySettlements, KeyMove, OutboxSummary, Overview, Queue, SellerHealth},
    queries::view::{OperationView, PauseView},
    rules::derived_key::derived_key,
    rules::error::{Error, Existing},
    rules::machine::{Reason, Source, State, Stop},
    rules::money::{Currency, Exceeded, Limit, Money, NotACurrency, Period},
    rules::new_operation::{Adopt, MARKER, NewOperation},
    rules::parties::{Callbacks, Caller, Role, Seller},
    rules::request::MAX_REQUEST_BYTES,
    rules::snapshot::RefusedCallbacks,
    rules::watch::Totals,
    sellers::access::{Access, AccessError, Authorizer},
    sellers::directory::{Directory, Principal, Tenants},
    store::Wake,
    store::freezes::Freeze,
    store::outages::Outage,
    store::outbox::Retry,
    store::vault::LedgerKey,
};
#[doc(hidden)]
pub use self::{
    events::EventQueue,
    media_buys::WatchBatch,
    operations::work::{Due, Plumbing},
    queries::spreadsheet::inert,
    store::outbox::QueueName,
};
