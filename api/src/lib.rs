//! The HTTP API and console of adcp-ledger, as an axum Router.
