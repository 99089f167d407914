//! From a connection URL to connections.

use std::time::Duration;

use tokio_postgres::{Config, NoTls, config::TargetSessionAttrs};

use crate::Error;

pub(super) type Tls = NoTls;

/// Reads a URL or a `key=value` string. No error repeats it, since it may hold a password.
pub(super) fn parse(url: &str) -> Result<(Config, Tls), Error> {
    let mut config: Config =
        url.parse().map_err(|_| Error::Config("the database URL is not valid".into()))?;
    // With several hosts, only the primary will do.
    if config.get_hosts().len() > 1 {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(Duration::from_secs(3));
    }
    if config.get_application_name().is_none() {
        config.application_name("adcp-ledger");
    }
    Ok((config, NoTls))
}
