//! The PostgreSQL schema of adcp-ledger, as numbered plain SQL.
//!
//! Each number's files run once, in order, with `search_path` set to the ledger's schema. A released file
//! never changes, and a new one only adds, so that two adjacent releases can share a database.

/// The migrations in order. The first is version 1.
pub const MIGRATIONS: &[&str] = &[
    include_str!("../0001_tables.sql"),
    include_str!("../0002_operations.sql"),
    concat!(
        include_str!("../0003_outbox.sql"),
        include_str!("../0003_watches.sql"),
        include_str!("../0003_retention.sql")
    ),
    include_str!("../0004_lists.sql"),
    concat!(
        include_str!("../0005_operations.sql"),
        include_str!("../0005_media_buys.sql"),
        include_str!("../0005_lists.sql"),
        include_str!("../0005_retention.sql"),
        include_str!("../0005_money.sql"),
        include_str!("../0005_write.sql")
    ),
];
