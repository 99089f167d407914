//! The command line. A command is a variant of [`Command`], an arm of [`run`] and a function in a file here.

mod actions;
mod admin;
mod approvals;
mod bulk;
mod demo;
mod doctor;
mod freezes;
mod init;
mod listing;
mod media_buys;
mod money;
mod outbox;
mod reconcile;
mod sandbox;
mod serve;
mod submit;

use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    args::Global,
    exit::{self, Exit},
    output::Output,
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
    /// Let a write go that waits for approval
    Approve(approvals::Approve),
    /// Cancel a write that waits for approval
    Decline(approvals::Verdict),
    /// Waiting and dead events
    #[command(subcommand)]
    Outbox(outbox::Outbox),
    /// List media buys, or show one with its writes
    MediaBuys(media_buys::MediaBuys),
    /// List the limits, with what is used and what is left
    Limits,
    /// Report what was committed and spent, by tenant, seller, account and currency
    Report(money::Report),
    /// Pause or cancel a media buy, ahead of every queue, limit and freeze
    Stop(media_buys::Stop),
    /// Hold back a tenant's writes on every replica. Stops still go
    Freeze(freezes::Freeze),
    /// Let them go again
    Thaw(freezes::Thaw),
    /// Compare each seller's media buys with the ledger's
    Reconcile(reconcile::Reconcile),
    /// Check the configuration, the database, each seller and the ledger's invariants
    Doctor(doctor::Doctor),
    /// Our public signing keys, and ledger key rotation
    #[command(subcommand)]
    Keys(KeysCommand),
    /// After a restore from backup, and before anything else runs: freeze, and adopt what was bought since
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
    /// Give up on a lost ledger key, and drop what is sealed under it
    Forget {
        /// Do it. Without this, it only says which keys are missing
        #[arg(long)]
        yes: bool,
    },
}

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
        Command::Approve(approve) => approve.run(global, out).await,
        Command::Decline(verdict) => approvals::decline(verdict, global, out).await,
        Command::Outbox(outbox) => outbox.run(global, out).await,
        Command::MediaBuys(media_buys) => media_buys.run(global, out).await,
        Command::Limits => money::limits(global, out).await,
        Command::Report(report) => report.run(global, out).await,
        Command::Stop(stop) => stop.run(global, out).await,
        Command::Freeze(freeze) => freeze.run(global, out).await,
        Command::Thaw(thaw) => thaw.run(global, out).await,
        Command::Reconcile(reconcile) => reconcile.run(global, out).await,
        Command::Doctor(doctor) => doctor.run(global, out).await,
        Command::Keys(KeysCommand::Jwks) => admin::jwks(global, out),
        Command::Keys(KeysCommand::Reseal) => admin::reseal(global, out).await,
        Command::Keys(KeysCommand::Forget { yes }) => admin::forget(global, out, yes).await,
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
