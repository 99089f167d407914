//! `approve` and `decline`.

use super::actions::conclude;
use crate::{
    args::{Global, Wait},
    exit::Exit,
    output::Output,
    session::Session,
};

#[derive(clap::Args)]
pub struct Approve {
    #[command(flatten)]
    verdict: Verdict,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub struct Verdict {
    /// The operation's id
    id: String,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

impl Approve {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let (session, Verdict { id, note }) = (Session::open_for_calls(global).await?, self.verdict);
        let caller = session.operator()?;
        session.check_credential_for(&caller, &id).await?;
        let operation = session.ledger.approve(&caller, &id, note.as_deref()).await?;
        conclude(out, &session.see_through(&caller, operation, self.wait).await?, self.wait)
    }
}

pub async fn decline(Verdict { id, note }: Verdict, global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let session = Session::open(global).await?;
    out.operation(&session.ledger.decline(&session.operator()?, &id, note.as_deref()).await?)?;
    Ok(Exit::Success)
}
