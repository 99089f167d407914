//! Reaching PostgreSQL, and running one. Nothing here knows about AdCP.
//!
//! | Part | What it is |
//! | --- | --- |
//! | [`Connector`] | Opens connections from a connection string, with TLS as libpq would |
//! | [`Postgres`] | A private server, run from the installed binaries, that needs no setup |
//!
//! ```
//! use adcp_ledger_postgres::{Connector, Postgres};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let server = Postgres::temporary().await?;
//! let (client, connection) = Connector::new(&server.url())?.connect().await?;
//! tokio::spawn(connection);
//! assert_eq!(client.query_one("show fsync", &[]).await?.get::<_, &str>(0), "on");
//! # Ok(()) }
//! ```

mod connect;
mod server;
mod tls;

pub use self::{
    connect::{Connector, UrlError},
    server::{Postgres, PostgresBuilder, PostgresError, check_owner},
};
