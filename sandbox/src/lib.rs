//! A private PostgreSQL and a scriptable AdCP seller, for demos and tests.

mod postgres;

pub use postgres::{Postgres, PostgresBuilder, PostgresError};
