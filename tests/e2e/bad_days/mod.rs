//! Mistakes and failures around the ledger, met by the real binary.

#[cfg(target_os = "linux")]
mod memory;
mod private_database;
mod seller_outage;
mod statistics;
mod tenants;
