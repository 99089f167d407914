//! Lists, printed a page at a time as a table, CSV or the API's JSON.

use adcp_ledger_core::{Error, Money};
use serde::{Deserialize, Serialize};

use super::{Cell, Output, Table, note, plain, to_json};

const DEFAULT_LIMIT: usize = 50;
const PAGE: usize = 500;

/// How much of a list to print.
#[derive(clap::Args)]
pub struct Paging {
    /// The most to list [default: 50, or all of them as CSV]
    #[arg(long, value_name = "N")]
    limit: Option<std::num::NonZeroUsize>,
    /// List all of them
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    /// Go on where an earlier list stopped
    #[arg(long)]
    cursor: Option<String>,
    /// Print CSV with every column
    #[arg(long)]
    csv: bool,
}

/// Something that is listed.
pub trait Row: Serialize {
    /// What several are called.
    const NAME: &str;
    /// The table's headings.
    const HEADINGS: &[&str];
    /// The members that CSV has columns for. `a.b` is a member of a member.
    const COLUMNS: &[&str];

    /// The table's cells.
    fn cells(&self) -> Vec<Cell>;
}

impl Paging {
    /// Prints what `fetch` gives for a cursor and a page size, in memory that does not grow with the list.
    pub async fn print<R: Row>(
        self,
        out: &Output,
        mut fetch: impl AsyncFnMut(Option<String>, usize) -> Result<(Vec<R>, Option<String>), Error>,
    ) -> anyhow::Result<()> {
        if self.csv && out.json {
            return Err(Error::Config("choose one of --csv and --json".into()).into());
        }
        let limit =
            self.limit.map_or(if self.all || self.csv { usize::MAX } else { DEFAULT_LIMIT }, Into::into);
        let (mut cursor, mut printed, mut table) = (self.cursor, 0, Table::new(R::HEADINGS));
        let mut opening = match (self.csv, out.json) {
            (true, _) => R::COLUMNS.join(",").replace('.', "_") + "\n",
            (_, true) => r#"{"items":["#.into(),
            _ => String::new(),
        };
        loop {
            let rows;
            (rows, cursor) = fetch(cursor, PAGE.min(limit - printed)).await?;
            out.write(std::mem::take(&mut opening).as_bytes())?;
            if self.csv {
                out.write(&to_csv(&rows)?)?;
            } else if out.json && !rows.is_empty() {
                let items = rows.iter().map(to_json).collect::<Result<Vec<_>, _>>()?.join(",");
                out.write(format!("{}{items}", if printed == 0 { "" } else { "," }).as_bytes())?;
            } else if !rows.is_empty() {
                rows.iter().for_each(|row| table.row(row.cells()));
                table.print(out)?;
            }
            printed += rows.len();
            if cursor.is_none() || printed >= limit || out.is_closed() {
                break;
            }
        }
        match cursor {
            _ if out.json => out.line(format_args!(r#"],"next_cursor":{}}}"#, to_json(&cursor)?))?,
            Some(cursor) if !out.is_closed() => {
                note(format_args!("For more, add --all or --cursor {cursor}"))
            }
            None if printed == 0 && !self.csv => note(format_args!("No {} found.", R::NAME)),
            _ => {}
        }
        Ok(())
    }
}

fn to_csv<R: Row>(rows: &[R]) -> anyhow::Result<Vec<u8>> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    for row in rows {
        let row = serde_json::to_value(row)?;
        csv.write_record(R::COLUMNS.iter().map(|column| {
            let member = |path: &str| path.split('.').fold(&row, |it, name| &it[name]);
            if let Some(Ok(money)) =
                column.strip_suffix(".amount").map(|path| Money::deserialize(member(path)))
            {
                return money.figure();
            }
            match member(column) {
                serde_json::Value::Null => String::new(),
                serde_json::Value::String(text) => inert(text),
                other => plain(&other.to_string()).into(),
            }
        }))?;
    }
    Ok(csv.into_inner()?)
}

/// Text that a spreadsheet does not take for a formula.
pub fn inert(text: &str) -> String {
    adcp_ledger_core::inert(&plain(text))
}
