//! The options that several commands share.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};

use crate::config;

#[derive(Args)]
pub struct Global {
    /// The configuration file
    #[arg(long, global = true, value_name = "PATH", env = "ADCP_LEDGER_CONFIG", default_value = config::DEFAULT_PATH)]
    pub config: PathBuf,
    /// The principal to act as, if there are several
    #[arg(long, global = true, value_name = "ID", env = "ADCP_LEDGER_PRINCIPAL")]
    pub principal: Option<String>,
    /// The tenant to act for, if the principal has several
    #[arg(long, global = true, value_name = "NAME", env = "ADCP_LEDGER_TENANT")]
    pub tenant: Option<String>,
    /// Print what the API would
    #[arg(long, global = true)]
    pub json: bool,
    /// off, error, warn, info, debug or trace [default: RUST_LOG, else info for serve]
    #[arg(long, global = true, value_name = "LEVEL", env = "ADCP_LEDGER_LOG")]
    pub log_level: Option<String>,
    /// The form of the logs on standard error
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "ADCP_LEDGER_LOG_FORMAT",
        default_value = "text"
    )]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// How long a command stays for an outcome.
#[derive(Args, Clone, Copy)]
pub struct Wait {
    /// Stay up to this long for the operation to be settled, paused or in review
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    wait: Option<Duration>,
}

impl Wait {
    /// No stay.
    pub const NONE: Self = Self { wait: None };

    /// This stay, or if none was asked for, `default`.
    pub fn or(self, default: Duration) -> Self {
        Self { wait: self.wait.or(Some(default)) }
    }

    /// The time to stay, unless that is none.
    pub fn patience(self) -> Option<Duration> {
        self.wait.filter(|patience| !patience.is_zero())
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = config::parse_duration(text).or_else(|| config::parse_duration(&format!("{text}s")));
    duration
        .filter(|duration| duration.as_secs() <= 30 * 86400)
        .ok_or("expected seconds, or a duration such as 5m, of at most 30d")
}
