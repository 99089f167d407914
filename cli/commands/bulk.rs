//! `submit` of JSON Lines: many operations in flight, in bounded memory, each on its own merits.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, BufRead, Read},
    path::PathBuf,
    sync::Arc,
};

use adcp_ledger_core::{Caller, Error, NewOperation, OperationView, Role};
use futures_util::{StreamExt, stream::FuturesOrdered};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::{
    args::{Global, Wait},
    exit::Exit,
    input,
    output::{Output, count, describe, note, problem, state_style},
    session::Session,
    signals::Stop,
};

const MAX_LINES_IN_FLIGHT: usize = 128;
/// No line is started while this much is in flight, so one long line can exceed it.
const MAX_BYTES_IN_FLIGHT: usize = 4 << 20;

/// A file of operations, and what its lines take if they name none of their own.
pub struct Lines {
    pub file: PathBuf,
    pub seller: Option<String>,
    pub tool: Option<String>,
    pub wait: Wait,
}

struct Line {
    number: u64,
    /// Cut just past the limit, if it is longer.
    bytes: Vec<u8>,
    /// Where the next line starts in the file.
    end: u64,
}

/// What lines must take in turn.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Claim {
    Id(String),
    NaturalKey { seller: String, key: String },
}

struct Done {
    number: u64,
    size: usize,
    end: u64,
    claims: Vec<Claim>,
    outcome: Result<(bool, OperationView), Error>,
}

#[derive(Default)]
struct Tally {
    states: BTreeMap<String, u64>,
    repeated: u64,
    refused: u64,
    exit: Exit,
}

pub async fn run(args: Lines, global: &Global, out: &Output) -> anyhow::Result<Exit> {
    let (reader, size) = input::open(&args.file)?;
    let session = Arc::new(Session::open_for_calls(global).await?);
    let caller = session.caller()?;
    caller.require(Role::Buyer)?;
    session.ledger.ready().await?;

    let (sender, mut lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        if let Err(error) = read_lines(reader, &sender) {
            drop(sender.blocking_send(Err(error)));
        }
    });
    let (bar, mut stop) = (progress_bar(size), Stop::catch()?);
    let (mut in_flight, mut bytes, mut turns) = (FuturesOrdered::new(), 0, HashMap::new());
    let (mut tally, mut is_first, mut is_reading, mut cut_short) = (Tally::default(), true, true, None);
    while is_reading || !in_flight.is_empty() {
        let has_room = in_flight.len() < MAX_LINES_IN_FLIGHT && bytes < MAX_BYTES_IN_FLIGHT;
        tokio::select! {
            line = lines.recv(), if is_reading && has_room => match line {
                Some(Ok(line)) => {
                    if std::mem::take(&mut is_first) {
                        check_form(&line.bytes)?;
                    }
                    bytes += line.bytes.len();
                    let parsed = parse(&line.bytes, &args);
                    in_flight.push_back(tokio::spawn(start(&session, &caller, line, parsed, args.wait, &mut turns)));
                }
                Some(Err(error)) => {
                    bar.suspend(|| note(format_args!("error: {}", input::unreadable(&args.file, error))));
                    (is_reading, cut_short) = (false, Some(Exit::Usage));
                }
                None => is_reading = false,
            },
            Some(done) = in_flight.next() => {
                let done: Done = done?;
                bytes -= done.size;
                for claim in &done.claims {
                    if turns.get(claim).is_some_and(CancellationToken::is_cancelled) {
                        turns.remove(claim);
                    }
                }
                // Without the database, every later line would fail too.
                if is_reading && done.outcome.as_ref().is_err_and(Error::is_transient) && session.ledger.ready().await.is_err() {
                    (is_reading, cut_short) = (false, Some(Exit::Unavailable));
                }
                tally.add(&done, args.wait);
                report(&done, out, &bar)?;
                bar.set_position(done.end);
                bar.set_message(format!("line {}", done.number));
            }
            () = stop.requested() => {
                if cut_short.replace(Exit::Interrupted) == Some(Exit::Interrupted) {
                    break;
                }
                is_reading = false;
                bar.suspend(|| note("Finishing the lines in flight. Interrupt again to leave them to a worker."));
            }
        }
    }
    bar.finish_and_clear();
    if is_first && cut_short.is_none() {
        return Err(Error::invalid("", format!("{} has no operations", args.file.display())).into());
    }
    if !out.json {
        out.line(tally.summary())?;
    }
    if cut_short.is_some() {
        note("Stopped before the end of the file. Run the same command again: nothing is bought twice.");
    }
    Ok(cut_short.unwrap_or(tally.exit))
}

fn read_lines(mut reader: Box<dyn BufRead + Send>, lines: &mpsc::Sender<io::Result<Line>>) -> io::Result<()> {
    let mut end = 0;
    for number in 1.. {
        let mut bytes = Vec::new();
        let mut length = reader.by_ref().take(input::MAX_BYTES as u64 + 1).read_until(b'\n', &mut bytes)?;
        if length > input::MAX_BYTES && !bytes.ends_with(b"\n") {
            length += reader.skip_until(b'\n')?;
        }
        end += length as u64;
        let is_blank = length <= input::MAX_BYTES && input::without_mark(&bytes).trim_ascii().is_empty();
        if length == 0 || (!is_blank && lines.blocking_send(Ok(Line { number, bytes, end })).is_err()) {
            break;
        }
    }
    Ok(())
}

/// Refuses a file that is one JSON document, rather than each of its lines in turn.
fn check_form(first_line: &[u8]) -> Result<(), Error> {
    let why = match input::without_mark(first_line).trim_ascii() {
        b"{" => "this is one request, not JSON Lines of operations: add --seller and --natural-key",
        b"[" => "this is an array, not JSON Lines: put one operation on each line, as `jq -c '.[]'` does",
        _ => return Ok(()),
    };
    Err(Error::Config(why.into()))
}

/// A line is the body of the API's PUT, with its `id`.
fn parse(line: &[u8], args: &Lines) -> Result<(String, NewOperation), Error> {
    let parsed = input::parse(line.trim_ascii_end())
        .map_err(|why| Error::invalid("", format!("the line {}", why.replace("line 1 column", "column"))))?;
    let Value::Object(mut members) = parsed else {
        return Err(Error::invalid("", "the line must be an object"));
    };
    let Some(Value::String(id)) = members.remove("id") else {
        let hint =
            if members.contains_key("request") { "" } else { "; for a bare request, add --natural-key" };
        return Err(Error::invalid(
            "/id",
            format!("must be a string, so that the file can be run again{hint}"),
        ));
    };
    for (name, default) in [("seller", &args.seller), ("tool", &args.tool)] {
        if let Some(default) = default {
            members.entry(name).or_insert_with(|| default.as_str().into());
        }
    }
    Ok((id, adcp_ledger_api::operation_from_value(members.into())?))
}

/// The work of one line, which begins once the earlier lines with its id or natural key are done.
fn start(
    session: &Arc<Session>,
    caller: &Caller,
    line: Line,
    parsed: Result<(String, NewOperation), Error>,
    wait: Wait,
    turns: &mut HashMap<Claim, CancellationToken>,
) -> impl Future<Output = Done> + use<> {
    let claims = parsed.as_ref().map_or(Vec::new(), |(id, new)| {
        vec![
            Claim::Id(id.clone()),
            Claim::NaturalKey { seller: new.seller.clone(), key: new.natural_key.clone() },
        ]
    });
    let turn = CancellationToken::new();
    let earlier: Vec<_> =
        claims.iter().filter_map(|claim| turns.insert(claim.clone(), turn.clone())).collect();
    let (session, caller, number, size, end) =
        (session.clone(), caller.clone(), line.number, line.bytes.len(), line.end);
    async move {
        let _turn = turn.drop_guard();
        for turn in earlier {
            turn.cancelled().await;
        }
        let outcome = match parsed {
            Ok((id, new)) => session.place(&caller, &id, new, wait).await,
            Err(error) => Err(error),
        };
        Done { number, size, end, claims, outcome }
    }
}

fn report(done: &Done, out: &Output, bar: &ProgressBar) -> anyhow::Result<()> {
    let number = done.number;
    match &done.outcome {
        Err(error) => {
            bar.suspend(|| note(format_args!("line {number}: {}", describe(error))));
            if out.json {
                bar.suspend(|| out.json(&json!({ "line": number, "problem": problem(error) })))?;
            }
        }
        Ok((_, operation)) if out.json => bar.suspend(|| out.json(operation))?,
        Ok((_, operation)) if Exit::of_outcome(operation, false) != Exit::Success => {
            let state = out.paint(state_style(&operation.state), &operation.state);
            let dispute = if operation.disputed { ", and disputed" } else { "" };
            bar.suspend(|| out.line(format_args!("line {number}: {} is {state}{dispute}", operation.id)))?;
        }
        Ok(_) => {}
    }
    Ok(())
}

/// It draws only on a terminal.
fn progress_bar(size: Option<u64>) -> ProgressBar {
    let (bar, template) = match size {
        Some(size) => (ProgressBar::new(size), "{wide_bar} {percent}%  {msg}  {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {msg}  {elapsed}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
}

impl Tally {
    /// A refused line decides the exit code before any outcome does.
    fn add(&mut self, done: &Done, wait: Wait) {
        match &done.outcome {
            Ok((created, operation)) => {
                *self.states.entry(operation.state.clone()).or_default() += 1;
                self.repeated += u64::from(!created);
                if self.exit == Exit::Success {
                    let waited = wait.patience().is_some() && operation.frozen_request.is_none();
                    self.exit = Exit::of_outcome(operation, waited);
                }
            }
            Err(error) => {
                self.refused += 1;
                if self.refused == 1 {
                    self.exit = Exit::of_error(error);
                }
            }
        }
    }

    fn summary(&self) -> String {
        let total = self.refused + self.states.values().sum::<u64>();
        let mut parts: Vec<_> = self.states.iter().map(|(state, n)| format!("{n} {state}")).collect();
        parts.extend((self.refused > 0).then(|| format!("{} not accepted", self.refused)));
        let repeated = (self.repeated > 0).then(|| format!(" {} had been submitted before.", self.repeated));
        let colon = if parts.is_empty() { "" } else { ": " };
        format!("{}{colon}{}.{}", count(total, "line"), parts.join(", "), repeated.unwrap_or_default())
    }
}
