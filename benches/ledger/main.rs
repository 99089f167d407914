//! The benchmark: the ledger and its peers on one private PostgreSQL. `make bench ARGS=--help` lists its options.
//!
//! Every figure is made of [`meter::Round`]s. A round times a known number of operations, and fails
//! unless each of them is afterwards found settled and published.

mod buys;
mod callbacks;
mod campaigns;
mod cluster;
mod comparison;
mod deployment;
mod gateway;
mod http;
mod large;
mod lifecycles;
mod meter;
mod pages;
mod payloads;
mod peers;
mod process;
mod report;
mod restate;
mod sinks;
mod soak;
mod sql_limit;
mod tally;
mod wide;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum, builder::RangedU64ValueParser};

use crate::cluster::Cluster;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Scenario {
    /// Stage, submitted, settle and publish through the library, against DBOS and bare SQL
    Lifecycles,
    /// Verified and settled callbacks over HTTP, against the Python SDK's receiver
    Callbacks,
    /// Whole buys through the HTTP API, against Restate, and a process's start-up time
    Buys,
    /// Buys and reads through the gateway, against FastMCP's proxy and the seller alone
    Gateway,
    /// The three rates on a full database, then its pages and its idle cost
    Large,
    /// A long run, a run under a held snapshot, and a run with a slow link to the database
    Soak,
    /// Every other path, each at two sizes
    Wide,
}

#[derive(Parser)]
#[command(name = "make bench ARGS=", about = "Measures the ledger and its peers, and prints Markdown")]
struct Args {
    #[arg(default_values = ["lifecycles", "callbacks", "buys", "gateway"])]
    scenarios: Vec<Scenario>,
    /// Measure the ledger alone
    #[arg(long)]
    no_peers: bool,
    /// Measure only the rows whose name contains this text, in any case
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Concurrent clients
    #[arg(long, default_value_t = 32, value_parser = at_least(2))]
    clients: usize,
    /// Rounds per figure, after the warm-up
    #[arg(long, default_value_t = 3, value_parser = at_least(1))]
    rounds: usize,
    /// About how long a round lasts
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// large: settled operations
    #[arg(long, default_value_t = 1_000_000, value_parser = at_least(100))]
    settled: usize,
    /// large: waiting operations
    #[arg(long, default_value_t = 100_000, value_parser = at_least(1))]
    waiting: usize,
    /// large: live nonces, left by the callbacks of as many more operations
    #[arg(long, default_value_t = 100_000, value_parser = at_least(1))]
    nonces: usize,
    /// large: how long each idle process is watched
    #[arg(long, default_value_t = 30.0)]
    idle_seconds: f64,
    /// soak: how long the long run lasts. The run under a snapshot takes two fifths of that
    #[arg(long, default_value_t = 10.0)]
    minutes: f64,
    /// wide: the smaller size, in operations or in kilobytes. The larger is ten times it
    #[arg(long, default_value_t = 1000, value_parser = at_least(10))]
    size: usize,
    /// A PostgreSQL setting, for every contender
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// Wait for Enter before dropping each of the ledger's schemas, to look at it with psql
    #[arg(long)]
    pause: bool,
    /// The Python that has benches/peers/requirements.txt installed
    #[arg(long, env = "BENCH_PYTHON", default_value = "target/bench-venv/bin/python")]
    python: PathBuf,
    /// Node.js 24 or later, for Restate's workflow
    #[arg(long, env = "BENCH_NODE", default_value = "node")]
    node: PathBuf,
    /// `cargo bench` passes this, and `cargo test --all-targets` does not
    #[arg(long, hide = true)]
    bench: bool,
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..)
}

/// What every scenario works with.
struct Bench {
    args: Args,
    cluster: Cluster,
}

impl Bench {
    fn runs(&self, scenario: Scenario) -> bool {
        self.args.scenarios.contains(&scenario)
    }

    fn wants(&self, row: &str) -> bool {
        self.args.only.as_ref().is_none_or(|text| row.to_lowercase().contains(&text.to_lowercase()))
    }

    async fn run(&self) -> Result<()> {
        report::setting(self).await?;
        comparison::run(self).await?;
        if self.runs(Scenario::Wide) {
            wide::run(self).await?;
        }
        if self.runs(Scenario::Large) {
            large::run(self).await?;
        }
        if self.runs(Scenario::Soak) {
            soak::run(self).await?;
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    if !std::env::args().any(|arg| arg == "--bench") {
        return Ok(());
    }
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(std::io::stderr).init();
    let args = Args::parse();
    let bench = Bench { cluster: Cluster::start(&args.set).await?, args };
    // Returning, unlike dying of the signal, stops the child processes and removes the cluster.
    tokio::select! {
        outcome = Box::pin(bench.run()) => outcome,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
    }
}
