//! `submit`: the caller process.

use std::path::PathBuf;

use adcp_ledger_core::{Adopt, Error, NewOperation};
use jiff::Timestamp;

use super::{actions::conclude, bulk};
use crate::{
    args::{Global, Wait},
    exit::Exit,
    input,
    output::{Output, note},
    session::Session,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("one").multiple(true).requires("natural_key"))]
pub struct Submit {
    /// An AdCP request; without --natural-key, JSON Lines of operations, each with its `id`. `-` is standard input
    file: PathBuf,
    /// The seller's id; for JSON Lines, of lines that name none
    #[arg(long, value_name = "ID")]
    seller: Option<String>,
    /// The business intent, such as an order number. Only one purchase can hold it
    #[arg(long, value_name = "KEY", requires = "seller")]
    natural_key: Option<String>,
    /// The operation's id. With one, the command is safe to repeat [default: a new one]
    #[arg(long, group = "one")]
    id: Option<String>,
    /// The AdCP tool; for JSON Lines, of lines that name none [default: buy_products]
    #[arg(long)]
    tool: Option<String>,
    #[command(flatten)]
    wait: Wait,
    /// Stage only, and print the frozen request; `dispatch` sends it
    #[arg(long, group = "one")]
    hold: bool,
    /// The completed purchase that holds the natural key, to buy again under it on purpose
    #[arg(long, value_name = "ID", group = "one")]
    after: Option<String>,
    /// The media buy that an accept_proposal amends or cancels
    #[arg(long, value_name = "ID", group = "one")]
    media_buy_id: Option<String>,
    /// Send nothing after this time, such as 2030-01-31T17:00:00Z [default: a day on]
    #[arg(long, value_name = "TIME", group = "one")]
    send_before: Option<Timestamp>,
    /// A file with a secret that must be shown to fetch a pause
    #[arg(long, value_name = "PATH", group = "one")]
    recovery_key_file: Option<PathBuf>,
    /// Follow this task, which another system started, and send nothing
    #[arg(long, value_name = "SELLER_TASK_ID", group = "one", conflicts_with = "adopt_media_buy")]
    adopt_task: Option<String>,
    /// Confirm this buy, which another system made, and send nothing
    #[arg(long, value_name = "MEDIA_BUY_ID", group = "one")]
    adopt_media_buy: Option<String>,
}

impl Submit {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let (Some(seller), Some(natural_key)) = (&self.seller, &self.natural_key) else {
            let Self { file, seller, tool, wait, .. } = self;
            return bulk::run(bulk::Lines { file, seller, tool, wait }, global, out).await;
        };
        let mut new = NewOperation::new(seller, natural_key, input::document(&self.file)?);
        new.tool = self.tool;
        new.hold = self.hold;
        new.after = self.after;
        new.media_buy_id = self.media_buy_id;
        new.send_before = self.send_before;
        new.recovery_key = input::secret(self.recovery_key_file.as_deref())?;
        new.adopt = self.adopt_task.map(Adopt::SellerTaskId).or(self.adopt_media_buy.map(Adopt::MediaBuyId));
        new.traceparent = std::env::var("TRACEPARENT").ok();

        let session = Session::open_for_calls(global).await?;
        let caller = session.caller()?;
        let is_minted = self.id.is_none();
        let id = self.id.unwrap_or_else(|| format!("op-{}", uuid::Uuid::now_v7().simple()));
        let placed = session.place(&caller, &id, new, self.wait).await;
        if is_minted && placed.as_ref().is_err_and(Error::is_transient) {
            note(format_args!(
                "The operation may have been stored. To find out, repeat the command with --id {id}"
            ));
        }
        let (created, operation) = placed?;
        if !created && !out.json {
            note("This operation was submitted before.");
        }
        conclude(out, &operation, if self.hold { Wait::NONE } else { self.wait })
    }
}
