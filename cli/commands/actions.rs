//! Commands on one operation.

use std::path::{Path, PathBuf};

use adcp_ledger_core::{Error, OperationView, Outcome, Reason, State};
use serde_json::{Value, json};

use crate::{
    args::{Global, Wait},
    exit::Exit,
    input,
    output::{Output, Table, note, time},
    session::Session,
};

#[derive(clap::Args)]
pub struct Show {
    /// The operation's id
    id: String,
    #[command(flatten)]
    wait: Wait,
    /// Print its history too
    #[arg(long)]
    history: bool,
}

#[derive(clap::Args)]
pub struct History {
    /// The operation's id
    id: String,
    /// Print the seller's messages too
    #[arg(long)]
    evidence: bool,
}

#[derive(clap::Args)]
pub struct Dispatch {
    /// The operation's id
    id: String,
    /// A file with the governance token to put in the request
    #[arg(long, value_name = "PATH")]
    governance_context_file: Option<PathBuf>,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub struct Check {
    /// The operation's id
    id: String,
}

#[derive(clap::Args)]
pub struct Pause {
    /// The operation's id
    id: String,
    /// A file with the recovery key, if one was staged
    #[arg(long, value_name = "PATH")]
    recovery_key_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Resume {
    #[command(flatten)]
    pause: Pause,
    /// The members to put in the request: a JSON object, or a file with one [default: none]
    #[arg(long, value_name = "JSON|PATH")]
    input: Option<String>,
    /// The token from `pause`, to answer that pause and no later one [default: the current pause's]
    #[arg(long, env = "ADCP_LEDGER_RESUME_TOKEN", hide_env_values = true, allow_hyphen_values = true)]
    token: Option<String>,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
pub struct Resolve {
    /// The operation's id
    id: String,
    /// What you found out
    #[arg(long)]
    outcome: Finding,
    /// The media buy of a completed purchase, or with `reviewed` a buy that stands
    #[arg(long, value_name = "ID")]
    media_buy_id: Option<String>,
    /// How you know, for the history
    #[arg(long, value_name = "TEXT")]
    note: String,
    /// With `reviewed`, the dispute's evidence as `show` printed it. It is refused if the seller has said more since
    #[arg(long, value_name = "ID")]
    evidence: Option<String>,
    /// Free the natural key of a purchase without effect, although the seller has named a buy for it
    #[arg(long)]
    free_natural_key: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Finding {
    /// The write happened
    Completed,
    /// The write did not happen; a purchase gives up its natural key, unless the seller has named a buy
    Failed,
    /// The dispute has been dealt with
    Reviewed,
}

#[derive(clap::Args)]
pub struct Cancel {
    /// The operation's id
    id: String,
}

impl Show {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open(global).await?;
        let (caller, patience) = (session.caller()?, self.wait.patience());
        let operation = session.ledger.wait(&caller, &self.id, patience.unwrap_or_default()).await?;
        out.operation(&operation)?;
        if self.history {
            let items = session.ledger.queries().history(&caller, &self.id).await?;
            if !out.json {
                out.line("")?;
            }
            out.history(&items, false)?;
        }
        Ok(patience.map_or(Exit::Success, |_| Exit::of_outcome(&operation, true)))
    }
}

impl History {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open(global).await?;
        out.history(&session.ledger.queries().history(&session.caller()?, &self.id).await?, self.evidence)?;
        Ok(Exit::Success)
    }
}

impl Dispatch {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let token = input::secret(self.governance_context_file.as_deref())?;
        let session = Session::open_for_calls(global).await?;
        let caller = session.decider(&self.id).await?;
        session.check_credential_for(&caller, &self.id).await?;
        let operation = session.ledger.dispatch(&caller, &self.id, token.as_deref()).await?;
        conclude(out, &session.see_through(&caller, operation, self.wait).await?, self.wait)
    }
}

impl Check {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open_for_calls(global).await?;
        let caller = session.caller()?;
        session.check_credential_for(&caller, &self.id).await?;
        out.operation(&session.ledger.check(&caller, &self.id).await?)?;
        Ok(Exit::Success)
    }
}

impl Pause {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let key = input::secret(self.recovery_key_file.as_deref())?;
        let session = Session::open(global).await?;
        let current = session.ledger.pause(&session.caller()?, &self.id, key.as_deref()).await?;
        if out.json {
            out.json(&current)?;
        } else {
            let mut table = Table::default();
            table.field("generation", Some(current.pause.generation.to_string()));
            table.field("question", current.pause.question);
            table.field("details", current.pause.details.as_ref().map(Value::to_string));
            table.field("expires", Some(time(current.pause.expires_at)));
            table.field("token", Some(current.token));
            table.print(out)?;
        }
        Ok(Exit::Success)
    }
}

impl Resume {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let answer = match self.input.as_deref() {
            None => json!({}),
            Some(text) if text.trim_start().starts_with('{') => {
                input::parse(text.as_bytes()).map_err(|why| Error::invalid("/input", why))?
            }
            Some(path) => input::document(Path::new(path))?,
        };
        let (id, key) = (&self.pause.id, input::secret(self.pause.recovery_key_file.as_deref())?);
        let session = Session::start(global, self.wait.patience().is_some()).await?;
        let caller = session.caller()?;
        let token = match self.token {
            Some(token) => token,
            None => session.ledger.pause(&caller, id, key.as_deref()).await?.token,
        };
        if self.wait.patience().is_some() {
            session.check_credential_for(&caller, id).await?;
        }
        let operation = session.ledger.resume(&caller, id, &token, answer).await?;
        conclude(out, &session.see_through(&caller, operation, self.wait).await?, self.wait)
    }
}

impl Resolve {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let outcome = match self.outcome {
            Finding::Completed => Outcome::Completed,
            Finding::Failed => Outcome::Failed,
            Finding::Reviewed => Outcome::Reviewed,
        };
        let session = Session::open(global).await?;
        let (caller, buy) = (session.operator()?, self.media_buy_id.as_deref());
        let mut review = adcp_ledger_core::Review::new(outcome, &self.note);
        review.media_buy_id = buy.map(Into::into);
        (review.evidence, review.free_natural_key) = (self.evidence, Some(self.free_natural_key));
        out.operation(&session.ledger.resolve(&caller, &self.id, review).await?)?;
        Ok(Exit::Success)
    }
}

impl Cancel {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open(global).await?;
        out.operation(&session.ledger.cancel(&session.decider(&self.id).await?, &self.id).await?)?;
        Ok(Exit::Success)
    }
}

/// Prints where a write has got to, and the command that takes it further.
pub fn conclude(out: &Output, operation: &OperationView, wait: Wait) -> anyhow::Result<Exit> {
    out.operation(operation)?;
    if !operation.settled && !out.json {
        let id = &operation.id;
        note("");
        note(if operation.reason_code == Some(adcp_ledger_core::Reason::AwaitingApproval) {
            format!("Another operator can let it go with `adcp-ledger approve {id}`.")
        } else if operation.frozen_request.is_some() {
            format!("It is held. Send it with `adcp-ledger dispatch {id}`.")
        } else if operation.pause.as_ref().is_some_and(|pause| pause.resumable) {
            format!("Answer with `adcp-ledger resume {id} --input JSON`.")
        } else if operation.reason_code == Some(Reason::Restored) {
            format!("An operator can `adcp-ledger dispatch {id}`, or `adcp-ledger cancel {id}`.")
        } else if operation.is(State::NeedsReview) {
            format!("Read `adcp-ledger history {id}`, then settle it with `adcp-ledger resolve {id}`.")
        } else {
            format!(
                "It is stored, and `adcp-ledger serve` sees it through. Follow it with `adcp-ledger show {id} --wait 60`."
            )
        });
    }
    Ok(Exit::of_outcome(operation, wait.patience().is_some()))
}
