//! `list`.

use adcp_ledger_core::{Filter, OperationView, State};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;

use crate::{
    args::Global,
    exit::Exit,
    output::{Cell, Output, Paging, Row, Style, state_style, time},
    session::Session,
};

#[derive(clap::Args)]
pub struct List {
    /// In this state
    #[arg(long, value_parser = state_parser())]
    state: Option<State>,
    /// For this seller
    #[arg(long, value_name = "ID")]
    seller: Option<String>,
    /// Of this AdCP tool
    #[arg(long)]
    tool: Option<String>,
    /// Staged by this principal
    #[arg(long, value_name = "PRINCIPAL")]
    staged_by: Option<String>,
    /// For the account with this id
    #[arg(long, value_name = "ID")]
    account: Option<String>,
    /// Under this natural key
    #[arg(long, value_name = "KEY")]
    natural_key: Option<String>,
    /// That created or change this media buy
    #[arg(long, value_name = "ID")]
    media_buy_id: Option<String>,
    /// Under this purchase order
    #[arg(long, value_name = "REF")]
    purchase_order_ref: Option<String>,
    /// With an open dispute
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    disputed: Option<bool>,
    /// Settled at or after this time; a date is midnight UTC
    #[arg(long, value_name = "TIME", value_parser = moment)]
    settled_from: Option<Timestamp>,
    /// Settled before this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    settled_to: Option<Timestamp>,
    #[command(flatten)]
    paging: Paging,
}

fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.map(State::as_str))
        .try_map(|name| State::parse(&name).ok_or("unknown"))
}

pub fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let midnight = || format!("{text}T00:00:00Z").parse();
    text.parse().or_else(|_| midnight()).map_err(|_| "expected 2030-01-31 or 2030-01-31T17:00:00Z")
}

impl List {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        let session = Session::open(global).await?;
        let tenants = session.tenants()?;
        let mut filter = Filter {
            state: self.state,
            seller: self.seller,
            tool: self.tool,
            staged_by: self.staged_by,
            account: self.account,
            natural_key: self.natural_key,
            media_buy_id: self.media_buy_id,
            purchase_order_ref: self.purchase_order_ref,
            disputed: self.disputed,
            settled_from: self.settled_from,
            settled_to: self.settled_to,
            ..Filter::default()
        };
        let fetch = async |cursor, limit| {
            (filter.cursor, filter.limit) = (cursor, Some(limit));
            let page = session.ledger.queries().list(&tenants, &filter).await?;
            Ok((page.items, page.next_cursor))
        };
        self.paging.print(out, fetch).await?;
        Ok(Exit::Success)
    }
}

impl Row for OperationView {
    const NAME: &str = "operations";
    const HEADINGS: &[&str] =
        &["ID", "STATE", "TENANT", "SELLER", "TOOL", "NATURAL KEY", "MEDIA BUY", "COMMITMENT", "CREATED"];
    #[rustfmt::skip]
    const COLUMNS: &[&str] = &[
        "id", "tenant", "principal", "seller", "account.account_id", "tool", "natural_key", "purchase_order_ref",
        "state", "settled", "disputed", "reason_code", "media_buy_id", "seller_task_id", "attempts", "source",
        "error.code", "error.message", "fingerprint", "created_at", "settled_at",
        "commitment.amount", "commitment.currency", "counted.amount",
    ];

    fn cells(&self) -> Vec<Cell> {
        let state = match self.disputed {
            true => Cell::styled(Style::Yellow, &format!("{}, disputed", self.state)),
            false => Cell::styled(state_style(&self.state), &self.state),
        };
        let names = [&self.tenant, &self.seller, &self.tool, &self.natural_key].map(Cell::from);
        let commitment = Cell::maybe(self.commitment.map(|money| money.to_string())).right();
        let rest = [Cell::maybe(self.media_buy_id.as_ref()), commitment, time(self.created_at).into()];
        [(&self.id).into(), state].into_iter().chain(names).chain(rest).collect()
    }
}
