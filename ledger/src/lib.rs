//! Durable AdCP operations on PostgreSQL: staging, dispatch and settlement.
