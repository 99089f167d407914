//! Judges a run from the outside: by the callers' notes, the sellers' books, the sink's log and the API.
//! It uses none of the ledger's code or tables.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    sync::{Arc, Mutex},
};

use adcp_ledger_sandbox::{OrderAudit, Received};
use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde_json::Value;

use crate::{
    caller::Told,
    cluster::Cluster,
    support::{eventually, process::Api},
};

const DUPLICATE: &str = "duplicate purchases";
const TWICE: &str = "inputs sent twice";
const LOST: &str = "lost acknowledged writes";
const FALSE: &str = "false outcomes";
const SECOND_EVENT: &str = "second settlement events";
const NO_EVENT: &str = "missing events";
const STRANDED: &str = "stranded operations";
const BREACHES: [&str; 7] = [DUPLICATE, TWICE, LOST, FALSE, SECOND_EVENT, NO_EVENT, STRANDED];
const EXAMPLES: usize = 3;

#[derive(Default)]
pub struct Report {
    counts: BTreeMap<String, usize>,
    breaches: BTreeMap<&'static str, Vec<String>>,
}

/// Everything that is known of one order.
struct Case<'a> {
    told: Told,
    operation: Value,
    history: Vec<Value>,
    /// The seller's record under each idempotency key that named the order.
    books: Vec<OrderAudit>,
    events: &'a [Received],
}

pub async fn check(cluster: &Cluster, told: &[Arc<Mutex<Told>>]) -> Report {
    // Each source is read before those that it could run ahead of: a settlement follows its booking, and precedes its event.
    let told: Vec<_> = told.iter().map(|told| told.lock().unwrap().clone()).collect();
    let mut events = HashMap::<String, Vec<Received>>::new();
    for event in cluster.sink.events() {
        events
            .entry(event.json["data"]["natural_key"].as_str().unwrap_or_default().into())
            .or_default()
            .push(event);
    }
    let audit = || cluster.sellers.iter().flat_map(|seller| seller.audit().into_values());
    let called_back: BTreeSet<_> = audit()
        .filter(|book| book.webhooks.iter().any(|delivery| delivery.status == Some(200)))
        .filter_map(|book| book.order_ref)
        .collect();
    let fetched = stream::iter(told).map(async |told| {
        let path = format!("/v1/operations/{}", told.id.as_ref().unwrap_or(&told.order.name));
        let operation = get(&cluster.api, &path).await;
        let Value::Array(mut history) = get(&cluster.api, &(path + "/history")).await["items"].take() else {
            return (told, operation, Vec::new());
        };
        history.iter_mut().for_each(|item| item["evidence"] = Value::Null);
        (told, operation, history)
    });
    let fetched: Vec<_> = fetched.buffer_unordered(64).collect().await;
    let mut books = HashMap::<String, Vec<OrderAudit>>::new();
    audit().for_each(|book| books.entry(book.order_ref.clone().unwrap_or_default()).or_default().push(book));

    let mut report = Report::default();
    for (told, operation, history) in fetched {
        let name = told.order.name.clone();
        let (books, events) = (books.remove(&name).unwrap_or_default(), events.get(&name));
        let case = Case { told, operation, history, books, events: events.map_or(&[], Vec::as_slice) };
        case.count(&mut report);
        let lost_callback =
            called_back.contains(&name) && !case.history.iter().any(|it| it["source"] == "callback");
        let lost_callback = lost_callback.then(|| (LOST, "a callback got 200 and left no trace".into()));
        for (breach, why) in case.breaches().into_iter().chain(lost_callback) {
            report.breaches.entry(breach).or_default().push(format!("{name}: {why}\n{}", case.story()));
        }
    }
    for name in books.into_keys() {
        report.breaches.entry(DUPLICATE).or_default().push(format!("{name}: nobody ordered it"));
    }
    report
}

async fn get(api: &Api, path: &str) -> Value {
    eventually(path, async || api.call(Method::GET, path, None).await.ok().filter(|it| it.0 != 503)).await.1
}

/// What must be the same wherever a settlement is seen.
fn outcome(operation: &Value) -> [&Value; 5] {
    ["id", "state", "media_buy_id", "fingerprint", "settled_at"].map(|member| &operation[member])
}

impl Case<'_> {
    fn buys(&self) -> Vec<&str> {
        self.books.iter().flat_map(|book| &book.media_buy_ids).map(String::as_str).collect()
    }

    /// The generation of each resume input that reached the seller.
    fn inputs(&self) -> Vec<u64> {
        let resumes = self.books.iter().flat_map(|book| &book.resumes);
        resumes.map(|request| request["ext"]["approval"].as_f64().unwrap() as u64).collect()
    }

    fn events(&self, kind: &str) -> Vec<&Received> {
        self.events.iter().filter(|event| event.json["type"] == format!("adcp.operation.{kind}")).collect()
    }

    fn breaches(&self) -> Vec<(&'static str, String)> {
        let (Told { order, id, settlements, answered, surprises }, operation) = (&self.told, &self.operation);
        let (buys, inputs, events) = (self.buys(), self.inputs(), self.events("settled"));
        let mut breaches: Vec<_> = surprises.iter().map(|surprise| (LOST, surprise.clone())).collect();
        let mut require =
            |holds: bool, breach, why: &str| breaches.extend((!holds).then(|| (breach, why.into())));

        require(buys.len() <= 1, DUPLICATE, "the seller booked it more than once");
        let requests: usize = self.books.iter().map(|book| book.bodies.len()).sum();
        require(requests <= 1, DUPLICATE, "it was sent under two keys, or with other bytes");
        require(inputs.is_sorted_by(|a, b| a < b), TWICE, "the seller got one input twice");
        require(id.is_some(), STRANDED, "it was never acknowledged");
        require(id.is_none() || operation["id"].is_string(), LOST, "it was acknowledged and is gone");
        let seen = settlements.iter().chain(events.iter().map(|event| &event.json["data"]));
        for earlier in seen {
            require(
                outcome(earlier) == outcome(operation),
                FALSE,
                "a caller or the sink was told another outcome",
            );
        }
        let distinct: BTreeSet<_> = events.iter().map(|event| &event.body).collect();
        require(distinct.len() <= 1, SECOND_EVENT, "the sink got two different settlement events");
        require(operation["disputed"] != true, FALSE, "it is disputed, and the seller was consistent");

        if operation["settled"] == true {
            require(operation["state"] == order.outcome, FALSE, "the seller gave it another outcome");
            let claimed =
                operation["result"]["media_buy_id"].as_str().filter(|_| operation["state"] == "completed");
            require(claimed == buys.first().copied(), FALSE, "its media buy is not what the seller booked");
            require(
                answered.iter().all(|it| inputs.contains(it)),
                LOST,
                "an acknowledged answer was never sent",
            );
            require(!events.is_empty(), NO_EVENT, "the sink has no settlement event");
        } else {
            require(
                self.excuse().is_some(),
                STRANDED,
                "it is unsettled, and the ledger could have found out",
            );
            let was_announced =
                operation["state"] != "needs-review" || !self.events("needs_review").is_empty();
            require(was_announced, NO_EVENT, "the sink has no word of its review");
        }
        let pauses: BTreeSet<_> = self
            .events("paused")
            .iter()
            .map(|event| event.json["data"]["pause"]["generation"].as_u64())
            .collect();
        require(
            inputs.iter().all(|it| pauses.contains(&Some(*it))),
            NO_EVENT,
            "the sink has no word of a pause",
        );
        breaches
    }

    /// Why nobody could have known the outcome, if that is so.
    fn excuse(&self) -> Option<&'static str> {
        let operation = &self.operation;
        let noted = |text: &str| {
            self.history.iter().any(|it| it["note"].as_str().is_some_and(|note| note.contains(text)))
        };
        if operation["state"] != "needs-review" || !self.buys().is_empty() {
            return None;
        }
        match operation["reason_code"].as_str()? {
            "resume-unconfirmed" => {
                let never_arrived = !self.inputs().contains(&operation["pause"]["generation"].as_u64()?);
                let mut notes = self.history.iter().rev().filter_map(|it| it["note"].as_str());
                match notes.find(|note| note.starts_with("The resume")).filter(|_| never_arrived)? {
                    note if note.contains("lost its lease") => {
                        Some("a resume was cut off by the loss of its lease")
                    }
                    note if note.contains("may have arrived") => Some("a resume was cut off on the wire"),
                    _ => None,
                }
            }
            // The seller's no to a resend says nothing of the attempt before it, which may yet arrive.
            _ if operation["attempts"] == 1 || !(noted("lost its lease") || noted("got no reply")) => None,
            "unconfirmed" if self.told.order.behaviour == "reject" && noted("was refused") => {
                Some("a refusal followed an attempt whose reply was lost")
            }
            _ if self.told.order.behaviour == "cancel_race" => {
                Some("an A2A Task was canceled, and another attempt's reply was lost")
            }
            _ => None,
        }
    }

    fn count(&self, report: &mut Report) {
        let operation = &self.operation;
        let text = |member: &str| operation[member].as_str().unwrap_or("nothing");
        let mut add = |what: String, count: usize| *report.counts.entry(what).or_default() += count;
        let noted = |text| {
            self.history
                .iter()
                .filter(|it| it["note"].as_str().is_some_and(|note| note.contains(text)))
                .count()
        };
        add("operations".into(), 1);
        add(format!("operations over {}", text("seller")), 1);
        add("purchases at the sellers".into(), self.buys().len());
        add("resume inputs at the sellers".into(), self.inputs().len());
        add("sends that lost their lease".into(), noted("lost its lease before"));
        add("operations sent more than once".into(), usize::from(operation["attempts"].as_u64() > Some(1)));
        add("settlement events delivered again".into(), self.events("settled").len().saturating_sub(1));
        add(format!("ended {}", text("state")), 1);
        if operation["settled"] == true {
            add(format!("settled by {}", text("source")), 1);
            add("settled after a time in review".into(), noted("so a person is asked").min(1));
        } else if let Some(excuse) = self.excuse() {
            add(format!("in review because {excuse}"), 1);
        }
    }

    fn story(&self) -> String {
        let operation = &self.operation;
        let line =
            |it: &Value| format!("    {} [{}] {} {}\n", it["at"], it["source"], it["note"], it["detail"]);
        let (state, reason, due) =
            (&operation["state"], &operation["reason_code"], &operation["next_due_at"]);
        let history: String = self.history.iter().map(line).collect();
        format!(
            "    {state} at {}, {reason}, due {due}; buys {:?}\n{history}",
            operation["seller"],
            self.buys()
        )
    }
}

impl Report {
    pub fn holds(&self) -> bool {
        self.breaches.is_empty()
    }

    /// Whether more time could change the verdict no longer.
    pub fn is_final(&self) -> bool {
        self.holds() || self.breaches.keys().any(|breach| ![NO_EVENT, STRANDED].contains(breach))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, count) in &self.counts {
            writeln!(out, "{count:>7}  {what}")?;
        }
        for breach in BREACHES {
            let cases = self.breaches.get(breach).map_or(&[][..], Vec::as_slice);
            writeln!(out, "{:>7}  {breach}", cases.len())?;
            cases.iter().take(EXAMPLES).try_for_each(|case| writeln!(out, "  {case}"))?;
        }
        Ok(())
    }
}
