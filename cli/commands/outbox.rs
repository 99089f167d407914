//! `outbox`: the events that wait, and sending events again.

use adcp_ledger_core::{Error, OutboxFilter, OutboxItem};
use jiff::Timestamp;
use serde_json::json;

use super::listing::moment;
use crate::{
    args::Global,
    config::{Config, Keys},
    exit::Exit,
    output::{Cell, Output, Paging, Row, Style, count, time},
    session::{Database, Session},
};

#[derive(clap::Subcommand)]
pub enum Outbox {
    /// List the events that no consumer has acknowledged
    List {
        /// Only those that wait for a person to retry them
        #[arg(long)]
        dead: bool,
        /// Only in the stream of this name
        #[arg(long, value_name = "NAME")]
        sink: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Deliver dead events again
    Retry {
        /// One event, dead or waiting [default: every dead one]
        event_id: Option<String>,
        /// Only in the stream of this name
        #[arg(long, value_name = "NAME")]
        sink: Option<String>,
    },
    /// Publish settlement events again, with their ids
    Replay {
        /// Of operations settled at or after this time; a date is midnight UTC
        #[arg(long, value_name = "TIME", value_parser = moment)]
        settled_from: Timestamp,
        /// Only to the stream of this name [default: every stream that takes settlements]
        #[arg(long, value_name = "NAME")]
        sink: Option<String>,
    },
    /// End a named stream that has left the configuration, and delete its events, for every tenant
    Drop {
        /// The stream's name
        name: String,
    },
}

impl Outbox {
    pub async fn run(self, global: &Global, out: &Output) -> anyhow::Result<Exit> {
        match self {
            Self::List { dead, sink, paging } => list(global, out, dead, sink, paging).await?,
            Self::Retry { event_id, sink } => {
                let session = Session::open(global).await?;
                let events = session.ledger.events();
                let retried =
                    events.retry(&session.operator()?, sink.as_deref(), event_id.as_deref()).await?;
                let sentence = format!("{} will be delivered again.", count(retried, "event"));
                out.either(&json!({ "retried": retried }), sentence)?;
                if retried == 0 && event_id.is_some() {
                    return Ok(Exit::Denied);
                }
            }
            Self::Replay { settled_from, sink } => {
                let session = Session::open(global).await?;
                let (events, caller) = (session.ledger.events(), session.operator()?);
                events.subscribe_if_new(&session.config.subscriptions()).await?;
                let replayed = events.replay(&caller, settled_from, sink.as_deref()).await?;
                let sentence = format!("{} will be published again.", count(replayed, "settlement"));
                out.either(&json!({ "replayed": replayed }), sentence)?;
            }
            Self::Drop { name } => {
                let config = Config::load(&global.config)?;
                if config.subscriptions().iter().any(|stream| stream.name == name) {
                    let why = format!("remove the [[sinks]] named {name:?} first, and reload every process");
                    return Err(Error::Config(why).into());
                }
                let database = Database::open(&config, Keys::Needed, None).await?;
                let dropped = database.ledger.events().drop_stream(&name).await?;
                let sentence = format!("Ended the stream, and deleted {}.", count(dropped, "event"));
                out.either(&json!({ "dropped": dropped }), sentence)?;
            }
        }
        Ok(Exit::Success)
    }
}

async fn list(
    global: &Global,
    out: &Output,
    dead: bool,
    stream: Option<String>,
    paging: Paging,
) -> anyhow::Result<()> {
    let session = Session::open(global).await?;
    let tenants = session.tenants()?;
    let mut filter = OutboxFilter { dead: dead.then_some(true), stream, after_seq: None };
    let fetch = async |cursor: Option<String>, limit| {
        let after = cursor.map(|cursor| cursor.parse()).transpose();
        filter.after_seq = after.map_err(|_| Error::invalid("/cursor", "is not a cursor of this list"))?;
        let mut items = session.ledger.events().list(&tenants, &filter, limit + 1).await?;
        let next = (items.len() > limit).then(|| items[limit - 1].seq.to_string());
        items.truncate(limit);
        Ok((items, next))
    };
    paging.print(out, fetch).await
}

impl Row for OutboxItem {
    const NAME: &str = "waiting or dead events";
    const HEADINGS: &[&str] = &["EVENT", "STREAM", "TYPE", "CREATED", "ATTEMPTS", "DUE", "LAST ERROR"];
    const COLUMNS: &[&str] = &[
        "id",
        "tenant",
        "type",
        "subject",
        "attempts",
        "dead",
        "created_at",
        "due_at",
        "last_error",
        "stream",
    ];

    fn cells(&self) -> Vec<Cell> {
        vec![
            (&self.id).into(),
            (&self.stream).into(),
            (&self.kind).into(),
            time(self.created_at).into(),
            self.attempts.to_string().into(),
            self.due_at.map_or(Cell::styled(Style::Red, "dead"), |at| time(at).into()),
            Cell::maybe(self.last_error.as_ref()),
        ]
    }
}
