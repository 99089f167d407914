//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::{
    commands::{actions, demo, doctor, listing, sandbox, serve, submit},
    config, exit,
};

/// A durable ledger for AdCP writes: each buy is made at most once, and gets one true outcome.
///
/// Start with `adcp-ledger demo`, then `adcp-ledger init`.
#[derive(Parser)]
#[command(name = "adcp-ledger", version, after_long_help = exit::HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten, next_help_heading = "Global options")]
    pub global: Global,
}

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

#[derive(Subcommand)]
pub enum Command {
    /// Show the whole job, with nothing set up
    Demo(demo::Demo),
    /// Write a commented configuration, its secrets and a sample request
    Init,
    /// Create or upgrade the schema; safe to run twice or at once
    Migrate,
    /// Run the API, the callback receiver and the worker
    Serve(serve::Serve),
    /// Stage and dispatch a request, or JSON Lines of operations
    Submit(submit::Submit),
    /// List operations
    List(listing::List),
    /// Show one operation
    Show(actions::Show),
    /// Show an operation's attempts, observations and actions
    History(actions::History),
    /// Release a held operation, or send a staged one now
    Dispatch(actions::Dispatch),
    /// Poll or read back now
    Check(actions::Check),
    /// Show the seller's current question and its resume token
    Pause(actions::Pause),
    /// Answer the seller's current question
    Resume(actions::Resume),
    /// Settle an operation by hand, or close its dispute
    Resolve(actions::Resolve),
    /// Call off an operation that provably never ran
    Cancel(actions::Cancel),
    /// Waiting and dead events
    #[command(subcommand)]
    Outbox(listing::Outbox),
    /// List delivery watches, or show one
    MediaBuys(listing::MediaBuys),
    /// Check the configuration, the database, each seller and the ledger's invariants
    Doctor(doctor::Doctor),
    /// Our public signing keys, and ledger key rotation
    #[command(subcommand)]
    Keys(KeysCommand),
    /// After a restore from backup, and before anything else runs: doubt every unsent operation
    Restored,
    /// Run a scriptable seller that acts out faults by name
    Sandbox(sandbox::Sandbox),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub enum KeysCommand {
    /// Print our public request-signing keys as a JWKS
    Jwks,
    /// Move all sealed data to the first ledger key
    Reseal,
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
