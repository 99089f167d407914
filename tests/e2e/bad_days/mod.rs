//! Mistakes and failures around the ledger, met by the real binary.

mod private_database;
mod tenants;
