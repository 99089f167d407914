//! `limits` and `report`.

use adcp_ledger_core::{Allowance, Error, LimitUsage, Money, ReportItem};
use jiff::Timestamp;
use serde_json::json;

use super::listing::moment;
use crate::{
    args::Global,
    exit::Exit,
    output::{Cell, Output, Style, Table, inert, note, time},
    session::Session,
};

#[derive(clap::Args)]
pub struct Report {
    /// The period's start; a date is midnight UTC [default: the start of this month]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    from: Option<Timestamp>,
    /// The period ends just before this [default: now]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    to: Option<Timestamp>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub async fn limits(global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let session = Session::open(global).await?;
    let items = session.ledger.money().limits(&session.tenants()?).await?;
    if out.json {
        out.json(&json!({ "items": items }))?;
    } else if items.is_empty() {
        note("No limits apply, so any amount can be committed. Add [[limits]] to the configuration.");
    } else {
        let mut table =
            Table::new(&["TENANT", "ONLY", "KIND", "CURRENCY", "LIMIT", "USED", "LEFT", "RESETS"]);
        items.iter().for_each(|limit| add_rows(&mut table, limit));
        table.print(out)?;
    }
    Ok(Exit::Success)
}

fn add_rows(table: &mut Table, limit: &LimitUsage) {
    let narrowed = [("principal", &limit.principal), ("seller", &limit.seller), ("account", &limit.account)];
    let only = narrowed.iter().filter_map(|(kind, name)| Some(format!("{kind} {}", name.as_ref()?)));
    let only = only.reduce(|first, next| format!("{first}, {next}"));
    let start = |kind: &str| {
        [(&limit.tenant).into(), Cell::maybe(only.as_ref()), kind.into(), limit.currency.as_str().into()]
    };
    let figure = |style, amount| Cell::styled(style, &Money::new(amount, limit.currency).grouped()).right();
    for (kind, allowance) in [("per day", limit.per_day), ("per month", limit.per_month)] {
        let Some(Allowance { limit, used, left, resets_at, .. }) = allowance else { continue };
        let style = if left.is_zero() { Style::Red } else { Style::Plain };
        let rest = [
            figure(Style::Plain, limit),
            figure(Style::Plain, used),
            figure(style, left),
            time(resets_at).into(),
        ];
        table.row(start(kind).into_iter().chain(rest));
    }
    if let Some(above) = limit.approve_above {
        table.row(start("approve above").into_iter().chain([figure(Style::Plain, above)]));
    }
}

impl Report {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        if self.csv && out.json {
            return Err(Error::Config("choose one of --csv and --json".into()).into());
        }
        let session = Session::open(global).await?;
        let report = session.ledger.money().report(&session.tenants()?, self.from, self.to).await?;
        let amounts = |item: &ReportItem| {
            [item.committed, item.open, item.spent].map(|it| Money::new(it, item.currency))
        };
        if out.json {
            out.json(&report)?;
        } else if self.csv {
            let mut csv = csv::Writer::from_writer(Vec::new());
            csv.write_record(["tenant", "seller", "account", "currency", "committed", "open", "spent"])?;
            for item in &report.items {
                let account = item.account.as_deref().unwrap_or_default();
                let names = [&item.tenant, &item.seller, account, item.currency.as_str()].map(inert);
                csv.write_record(names.into_iter().chain(amounts(item).map(|it| it.figure())))?;
            }
            out.write(&csv.into_inner()?)?;
        } else {
            let period = format!("from {} until {}", time(report.from), time(report.to));
            if report.items.is_empty() {
                note(format_args!("Nothing was committed or spent {period}."));
                return Ok(Exit::Success);
            }
            let mut table =
                Table::new(&["TENANT", "SELLER", "ACCOUNT", "CURRENCY", "COMMITTED", "OPEN", "SPENT"]);
            for item in &report.items {
                let account = Cell::maybe(item.account.as_ref());
                let names =
                    [(&item.tenant).into(), (&item.seller).into(), account, item.currency.as_str().into()];
                table.row(names.into_iter().chain(amounts(item).map(|it| Cell::from(it.grouped()).right())));
            }
            table.print(out)?;
            note("");
            note(format_args!("Totals {period}. SPENT is what sellers reported, and is no invoice."));
        }
        Ok(Exit::Success)
    }
}
