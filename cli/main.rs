//! The `adcp-ledger` binary: configuration, commands and wiring.

mod allocator;
mod args;
mod commands;
mod config;
mod exit;
mod files;
mod input;
mod migrate;
mod output;
mod session;
mod signals;
mod telemetry;

use std::process::ExitCode;

use adcp_ledger_core::Error;
use clap::Parser;
use tracing::level_filters::LevelFilter;

use crate::{
    commands::{Cli, Command},
    exit::Exit,
    output::{Output, note},
    telemetry::Telemetry,
};

fn main() -> ExitCode {
    let cli = Cli::parse();
    let out = Output::new(cli.global.json);
    let exit = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let exit = runtime.block_on(run(cli, &out));
        // A blocked read of standard input or a slow name lookup must not hold up the exit.
        runtime.shutdown_background();
        exit
    });
    ExitCode::from(exit.unwrap_or_else(|error| report(&error, &out)) as u8)
}

async fn run(Cli { command, global }: Cli, out: &Output) -> anyhow::Result<Exit> {
    let level = if matches!(command, Command::Serve(_)) { LevelFilter::INFO } else { LevelFilter::ERROR };
    let telemetry = Telemetry::start(&global, level)?;
    tokio::spawn(allocator::keep_lean());
    let exit = commands::run(command, &global, out).await;
    telemetry.finish().await;
    exit
}

fn report(error: &anyhow::Error, out: &Output) -> Exit {
    let known = error.downcast_ref::<Error>();
    if let Some(error) = known.filter(|_| out.json) {
        drop(out.json(&output::problem(error)));
    }
    match known {
        Some(Error::Invalid(violations)) if violations.len() > 1 => {
            note("error: the input is invalid, and nothing was stored:");
            violations.iter().for_each(|violation| note(format_args!("  {violation}")));
        }
        Some(error) => note(format_args!("error: {}", output::describe(error))),
        None => note(format_args!("error: {error:#}")),
    }
    known.map_or(Exit::Failure, Exit::of_error)
}
