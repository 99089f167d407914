//! Verified AdCP callbacks for adcp-ledger, as an axum Router.
