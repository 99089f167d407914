//! The PostgreSQL schema of adcp-ledger, as numbered plain SQL.
//!
//! Each number's files run once, in order, with `search_path` set to the ledger's schema. A released file
//! never changes. Migration 5 sets earlier operations aside, and `adcp-ledger migrate` then converts them.

/// The oldest schema version that a process may be built for, once every migration has run.
pub const OLDEST_COMPATIBLE: usize = 5;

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
        include_str!("../0005_events.sql"),
        include_str!("../0005_media_buys.sql"),
        include_str!("../0005_order.sql"),
        include_str!("../0005_keys.sql"),
        include_str!("../0005_money.sql"),
        include_str!("../0005_upgrade.sql"),
        include_str!("../0005_lists.sql"),
        include_str!("../0005_console.sql"),
        include_str!("../0005_search.sql"),
        include_str!("../0005_clock.sql"),
        include_str!("../0005_retention.sql"),
        include_str!("../0005_outages.sql"),
        include_str!("../0005_write.sql")
    ),
];
