//! The PostgreSQL schema of adcp-ledger.
