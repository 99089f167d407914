//! One function for each command.

pub mod actions;
pub mod demo;
pub mod doctor;
pub mod listing;
pub mod sandbox;
pub mod serve;
pub mod submit;

mod admin;
mod bulk;
mod init;

use clap::CommandFactory;

use crate::{
    args::{Cli, Command, Global, KeysCommand},
    exit::Exit,
    output::Output,
};

/// Runs one.
pub async fn run(command: Command, global: &Global, out: &Output) -> anyhow::Result<Exit> {
    match command {
        Command::Demo(demo) => demo.run(out).await,
        Command::Init => init::run(global, out),
        Command::Migrate => admin::migrate(global, out).await,
        Command::Serve(serve) => serve.run(global).await,
        Command::Submit(submit) => submit.run(global, out).await,
        Command::List(list) => list.run(global, out).await,
        Command::Show(show) => show.run(global, out).await,
        Command::History(history) => history.run(global, out).await,
        Command::Dispatch(dispatch) => dispatch.run(global, out).await,
        Command::Check(check) => check.run(global, out).await,
        Command::Pause(pause) => pause.run(global, out).await,
        Command::Resume(resume) => resume.run(global, out).await,
        Command::Resolve(resolve) => resolve.run(global, out).await,
        Command::Cancel(cancel) => cancel.run(global, out).await,
        Command::Outbox(outbox) => outbox.run(global, out).await,
        Command::MediaBuys(media_buys) => media_buys.run(global, out).await,
        Command::Doctor(doctor) => doctor.run(global, out).await,
        Command::Keys(KeysCommand::Jwks) => admin::jwks(global, out),
        Command::Keys(KeysCommand::Reseal) => admin::reseal(global, out).await,
        Command::Restored => admin::restored(global, out).await,
        Command::Sandbox(sandbox) => sandbox.run(out).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "adcp-ledger", &mut script);
            out.write(&script)?;
            Ok(Exit::Success)
        }
    }
}
