//! `media-buys` and `stop`.

use std::time::Duration;

use adcp_ledger_core::{Decimal, Error, MediaBuy, Money, Totals};

use super::actions::conclude;
use crate::{
    args::{Global, Wait},
    exit::Exit,
    output::{Cell, Output, Paging, Row, Style, Table, note, state_style, time},
    session::Session,
};

#[derive(clap::Args)]
pub struct MediaBuys {
    /// One media buy
    #[arg(requires = "seller")]
    media_buy_id: Option<String>,
    /// For this seller
    #[arg(long, value_name = "ID")]
    seller: Option<String>,
    /// With this AdCP status, such as active
    #[arg(long, conflicts_with = "media_buy_id")]
    status: Option<String>,
    #[command(flatten)]
    paging: Paging,
}

/// How long `stop` stays unless it is told. A stop that meets a newer revision needs a second try.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Stop {
    /// The media buy, or the operation that is buying it
    id: String,
    /// Its seller
    #[arg(long, value_name = "ID")]
    seller: String,
    /// Cancel it for good, instead of pausing it
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Stop {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        use adcp_ledger_core::Stop::{Cancel, Pause};

        let session = Session::open_for_calls(global).await?;
        let (caller, ledger) = (session.caller()?, &session.ledger);
        session.config.check_credential_of(&caller.tenant, &self.seller)?;
        let stop = if self.cancel { Cancel } else { Pause };
        let operation = match ledger.stop(&caller, &self.seller, &self.id, stop, Duration::ZERO).await {
            Err(Error::NotFound) if !out.json => {
                note("error: no such media buy or purchase at that seller");
                return Ok(Exit::Denied);
            }
            stopped => stopped?,
        };
        if operation.id == self.id {
            out.operation(&operation)?;
            if !operation.settled && !out.json {
                note("");
                note(
                    "The purchase is still open. `adcp-ledger serve` stops its buy as soon as there is one.",
                );
            }
            return Ok(Exit::Success);
        }
        ledger.drain().await;
        let (operation, wait) = (ledger.get(&caller, &operation.id).await?, self.wait.or(STOP_PATIENCE));
        conclude(out, &session.see_through(&caller, operation, wait).await?, wait)
    }
}

impl MediaBuys {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open(global).await?;
        let (seller, status) = (self.seller.as_deref(), self.status.as_deref());
        let Some((seller, id)) = seller.zip(self.media_buy_id.as_deref()) else {
            let tenants = session.tenants()?;
            let fetch = async |cursor: Option<String>, limit| {
                let page =
                    session.ledger.media_buys(&tenants, seller, status, cursor.as_deref(), limit).await?;
                Ok((page.items, page.next_cursor))
            };
            self.paging.print(out, fetch).await?;
            return Ok(Exit::Success);
        };
        let buy = match session.ledger.media_buy(&session.caller()?, seller, id).await {
            Err(Error::NotFound) if !out.json => {
                note("error: no such media buy");
                return Ok(Exit::Denied);
            }
            found => found?,
        };
        if out.json {
            out.json(&buy)?;
        } else {
            print_record(out, &buy)?;
        }
        Ok(Exit::Success)
    }
}

fn print_record(out: &Output, buy: &MediaBuy) -> std::io::Result<()> {
    let mut table = Table::default();
    for (heading, cell) in MediaBuy::HEADINGS.iter().zip(buy.cells()) {
        table.field(&heading.to_lowercase(), Some(cell));
    }
    for package in &buy.packages {
        table.field("package", Some(format!("{}  {}", package.package_id, amount(buy, package.budget))));
    }
    table.field("starts", buy.start_time.map(time));
    table.field("ends", buy.end_time.map(time));
    table.field("revision", buy.revision.map(|revision| revision.to_string()));
    table.field("next check", buy.next_due_at.map(time));
    table.field("last error", buy.last_error.as_ref());
    table.print(out)?;

    out.line("")?;
    let mut table = Table::new(&["WRITE", "STATE", "ASKS FOR", "STAGED BY", "STAGED"]);
    for write in &buy.writes {
        table.row([
            (&write.id).into(),
            Cell::styled(state_style(&write.state), &write.state),
            write.summary.as_ref().unwrap_or(&write.tool).into(),
            (&write.principal).into(),
            time(write.created_at).into(),
        ]);
    }
    table.print(out)?;
    if buy.has_earlier_writes {
        note("Earlier changes are left out. `adcp-ledger list --media-buy-id ID --all` has them.");
    }
    Ok(())
}

fn amount(buy: &MediaBuy, amount: Decimal) -> String {
    let currency = buy.currency.as_ref().and_then(|code| code.parse().ok());
    currency.map_or_else(|| amount.to_string(), |currency| Money::new(amount, currency).to_string())
}

impl Row for MediaBuy {
    const NAME: &str = "media buys";
    const HEADINGS: &[&str] =
        &["MEDIA BUY", "SELLER", "STATUS", "BUDGET", "SPEND", "IMPRESSIONS", "OPERATION", "CHECKED"];
    #[rustfmt::skip]
    const COLUMNS: &[&str] = &[
        "media_buy_id", "tenant", "seller", "account.account_id", "operation_id", "status", "spend", "currency",
        "impressions", "ended", "checked_at", "last_error", "budget", "totals", "health", "revision", "start_time",
        "end_time",
    ];

    fn cells(&self) -> Vec<Cell> {
        let status = match (&self.status, self.health.as_deref()) {
            (Some(status), Some("impaired")) => Cell::styled(Style::Yellow, &format!("{status}, impaired")),
            (status, _) => Cell::maybe(status.as_ref()),
        };
        let remark = match self.totals {
            Some(Totals::Partial) => " or more",
            Some(Totals::Final) => ", final",
            Some(Totals::Provisional) | None => "",
        };
        let spend = self.spend.and_then(|spend| Decimal::try_from(spend).ok());
        vec![
            (&self.media_buy_id).into(),
            (&self.seller).into(),
            status,
            Cell::maybe(self.budget.map(|budget| amount(self, budget))),
            Cell::maybe(spend.map(|spend| amount(self, spend) + remark)),
            Cell::maybe(self.impressions.map(|impressions| impressions.to_string())),
            (&self.operation_id).into(),
            Cell::maybe(self.checked_at.map(time)),
        ]
    }
}
