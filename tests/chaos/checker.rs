//! Judges a run from the outside: by the callers' notes, the sellers' books, the sinks and the API.
//! It uses none of the ledger's code, and no table but the table sink's.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
};

use adcp_ledger_sandbox::{BuyAudit, OrderAudit};
use futures_util::{StreamExt, future::join_all, stream};
use reqwest::Method;
use serde_json::Value;

use crate::{
    caller::Told,
    cluster::Cluster,
    plan::LIMITED,
    report::{DUPLICATE, FALSE, LOST, NO_EVENT, OVER_LIMIT, Report, SECOND_EVENT, STRANDED, TWICE},
    sinks::Events,
    support::{eventually, process::Api},
};

/// Everything that is known of one operation.
pub struct Record {
    pub name: String,
    /// The problem document, if the API has no such operation.
    pub operation: Value,
    history: Vec<Value>,
    /// The seller's record under each idempotency key that named it.
    pub books: Vec<OrderAudit>,
}

/// Everything that is known of one order.
pub struct Case {
    pub told: Told,
    pub purchase: Record,
    /// One for each change that its caller has had an answer to.
    pub changes: Vec<Record>,
    /// Its buy as it stands at the seller.
    pub buy: Option<BuyAudit>,
}

pub async fn check(cluster: &Cluster, told: &[Arc<Mutex<Told>>]) -> Report {
    // Each source is read before those that it could run ahead of: a settlement follows its booking, and precedes its event.
    let told: Vec<_> = told.iter().map(|told| told.lock().unwrap().clone()).collect();
    let events = Events::read(cluster).await;
    let audit = || cluster.sellers.iter().flat_map(|seller| seller.audit().into_values());
    let called_back: BTreeSet<_> = audit()
        .filter(|book| book.webhooks.iter().any(|delivery| delivery.status == Some(200)))
        .filter_map(|book| book.order_ref)
        .collect();
    let cases = stream::iter(told).map(async |told| {
        let (api, order) = (&cluster.apis[told.order.tenant], &told.order);
        let purchase = Record::fetch(api, &order.name, told.id.as_ref().unwrap_or(&order.name)).await;
        let changes =
            order.changes[..told.changes.len()].iter().map(|it| Record::fetch(api, &it.name, &it.name));
        Case { purchase, changes: join_all(changes).await, buy: None, told }
    });
    let mut cases: Vec<_> = cases.buffer_unordered(64).collect().await;
    let mut books = HashMap::<String, Vec<OrderAudit>>::new();
    audit().for_each(|book| books.entry(book.order_ref.clone().unwrap_or_default()).or_default().push(book));

    let mut report = Report::default();
    for case in &mut cases {
        for record in [&mut case.purchase].into_iter().chain(&mut case.changes) {
            record.books = books.remove(&record.name).unwrap_or_default();
            let has_trace = record.history.iter().any(|it| it["source"] == "callback");
            let is_kept = has_trace || !called_back.contains(&record.name);
            record.require(&mut report, is_kept, LOST, "a callback got 200 and left no trace");
        }
        let seller = &cluster.sellers[case.told.order.seller];
        case.buy = case.purchase.buys().first().and_then(|buy| seller.buy(buy));
        case.judge_purchase(&events, &mut report);
        case.judge_changes(&events, &mut report);
    }
    for (name, books) in books {
        let bought = books.iter().any(|book| book.media_buys_created > 0);
        report.require(!bought, DUPLICATE, || format!("{name}: nobody ordered it"));
    }
    judge_limit(cluster, &cases, &mut report).await;
    report
}

/// A decrease gives nothing back, so each buy counts at the highest budget that it ever had.
async fn judge_limit(cluster: &Cluster, cases: &[Case], report: &mut Report) {
    let limited = cases.iter().filter(|case| case.told.order.tenant == LIMITED);
    let (sold, limit) = (limited.map(Case::highest_budget).sum::<u64>(), cluster.limit);
    let shown = get(&cluster.apis[LIMITED], "/v1/limits").await;
    let used = shown["items"][0]["per_month"]["used"].as_f64().unwrap_or_else(|| panic!("{shown}")) as u64;
    report.add("dollars in the limit", limit as usize);
    report.add("dollars of it counted by the ledger", used as usize);
    report.add("dollars of it sold by the sellers", sold as usize);
    report.require(sold <= used && used <= limit, OVER_LIMIT, || {
        format!("{sold} sold, {used} counted, of {limit}")
    });
}

async fn get(api: &Api, path: &str) -> Value {
    eventually(path, async || api.call(Method::GET, path, None).await.ok().filter(|it| it.0 != 503)).await.1
}

/// What must be the same wherever a settlement is seen.
fn outcome(operation: &Value) -> [&Value; 5] {
    ["id", "state", "media_buy_id", "fingerprint", "settled_at"].map(|member| &operation[member])
}

impl Record {
    async fn fetch(api: &Api, name: &str, id: &str) -> Self {
        let operation = get(api, &format!("/v1/operations/{id}")).await;
        let history = get(api, &format!("/v1/operations/{id}/history")).await["items"].take();
        let mut history: Vec<Value> = serde_json::from_value(history).unwrap_or_default();
        history.iter_mut().for_each(|item| item["evidence"] = Value::Null);
        Self { name: name.into(), operation, history, books: Vec::new() }
    }

    pub fn exists(&self) -> bool {
        self.operation["id"].is_string()
    }

    pub fn is(&self, state: &str) -> bool {
        self.operation["state"] == state
    }

    pub fn is_settled(&self) -> bool {
        self.operation["settled"] == true
    }

    fn buys(&self) -> Vec<&str> {
        self.books.iter().flat_map(|book| &book.media_buy_ids).map(String::as_str).collect()
    }

    pub fn require(&self, report: &mut Report, holds: bool, breach: &'static str, why: &str) {
        report.require(holds, breach, || format!("{}: {why}\n{}", self.name, self.story()));
    }

    /// Counts an operation of any kind, and checks what holds for all of them. `excuse` allows a review.
    pub fn judge(&self, kind: &str, excuse: Option<&str>, events: &Events, report: &mut Report) {
        let (operation, settled) = (&self.operation, events.of(&self.operation, "settled"));
        let text = |member: &str| operation[member].as_str().unwrap_or("nothing");
        report.add("operations", 1);
        report.add(format!("operations at the {} seller", text("seller")), 1);
        report.add("operations sent more than once", usize::from(operation["attempts"].as_u64() > Some(1)));
        report.add("settlement events delivered again", settled.len().saturating_sub(1));
        report.add(format!("{kind} that ended {}", text("state")), 1);
        if self.is_settled() {
            report.add(format!("settled by {}", text("source")), 1);
            report.add("settled after a time in review", events.of(operation, "needs_review").len().min(1));
        } else if let Some(excuse) = excuse.filter(|_| self.is("needs-review")) {
            report.add(format!("in review as {}: {excuse}", text("reason_code")), 1);
        }

        let mut require = |holds, breach, why| self.require(report, holds, breach, why);
        let requests: usize = self.books.iter().map(|book| book.bodies.len()).sum();
        require(requests <= 1, DUPLICATE, "it was sent under two keys, or with other bytes");
        let agrees = settled.iter().all(|event| outcome(&event["data"]) == outcome(operation));
        require(agrees, FALSE, "the sink was told another outcome");
        require(settled.windows(2).all(|it| it[0] == it[1]), SECOND_EVENT, "two settlement events differ");
        require(operation["disputed"] != true, FALSE, "it is disputed, and the seller was consistent");
        if self.is_settled() {
            require(!settled.is_empty(), NO_EVENT, "the sink has no settlement event");
        } else if self.is("needs-review") {
            require(excuse.is_some(), STRANDED, "it is in review, and the ledger could have found out");
            require(
                !events.of(operation, "needs_review").is_empty(),
                NO_EVENT,
                "the sink has no word of its review",
            );
        } else {
            require(false, STRANDED, "it is neither settled nor in review");
        }
    }

    pub fn story(&self) -> String {
        let operation = &self.operation;
        let line =
            |it: &Value| format!("    {} [{}] {} {}\n", it["at"], it["source"], it["note"], it["detail"]);
        let (state, reason, due) =
            (&operation["state"], &operation["reason_code"], &operation["next_due_at"]);
        let history: String = self.history.iter().map(line).collect();
        format!(
            "    {} is {state} at {}, {reason}, {}, due {due}; buys {:?}\n{history}",
            self.name,
            operation["seller"],
            operation["error"]["code"],
            self.buys()
        )
    }
}

impl Case {
    /// The generation of each resume input that reached the seller.
    fn inputs(&self) -> Vec<u64> {
        let resumes = self.purchase.books.iter().flat_map(|book| &book.resumes);
        resumes.map(|request| request["ext"]["approval"].as_f64().unwrap() as u64).collect()
    }

    fn judge_purchase(&self, events: &Events, report: &mut Report) {
        let Told { order, id, refused, settlements, answered, surprises, .. } = &self.told;
        let (record, operation) = (&self.purchase, &self.purchase.operation);
        let (buys, inputs) = (record.buys(), self.inputs());
        surprises.iter().for_each(|surprise| record.require(report, false, LOST, surprise));
        record.require(report, id.is_some() || *refused, STRANDED, "it was never acknowledged");
        if !record.exists() {
            report.add("purchases refused at the limit", usize::from(*refused));
            record.require(report, id.is_none(), LOST, "it was acknowledged and is gone");
            return record.require(
                report,
                !refused || record.books.is_empty(),
                OVER_LIMIT,
                "it was refused, and sent",
            );
        }
        record.judge("purchases", self.excuse(), events, report);
        report.add("purchases at the sellers", buys.len());
        report.add("resume inputs at the sellers", inputs.len());

        let mut require = |holds, breach, why| record.require(report, holds, breach, why);
        require(buys.len() <= 1, DUPLICATE, "the seller booked it more than once");
        require(inputs.is_sorted_by(|a, b| a < b), TWICE, "the seller got one input twice");
        let agrees = settlements.iter().all(|earlier| outcome(earlier) == outcome(operation));
        require(agrees, FALSE, "a caller was told another outcome");
        if record.is_settled() {
            require(record.is(order.outcome), FALSE, "the seller gave it another outcome");
            let claimed = operation["result"]["media_buy_id"].as_str().filter(|_| record.is("completed"));
            require(claimed == buys.first().copied(), FALSE, "its media buy is not what the seller booked");
            require(
                answered.iter().all(|it| inputs.contains(it)),
                LOST,
                "an acknowledged answer was never sent",
            );
        }
        let pauses = events.of(operation, "paused");
        let is_announced =
            |input: &u64| pauses.iter().any(|event| event["data"]["pause"]["generation"] == *input);
        require(inputs.iter().all(is_announced), NO_EVENT, "the sink has no word of a pause");
    }

    /// Why nobody could have known the purchase's outcome, if that is so.
    fn excuse(&self) -> Option<&'static str> {
        let operation = &self.purchase.operation;
        if !self.purchase.buys().is_empty() {
            return None;
        }
        match (operation["reason_code"].as_str()?, self.told.order.behaviour) {
            ("resume-unconfirmed", _) => {
                let never_arrived = !self.inputs().contains(&operation["pause"]["generation"].as_u64()?);
                never_arrived.then_some("a resume was cut off before it arrived")
            }
            // The seller's no to a resend says nothing of the attempt before it.
            _ if operation["attempts"] == 1 => None,
            (_, "reject" | "resend_invalid") => Some("a refusal followed an attempt whose reply was lost"),
            (_, "cancel_race") => Some("an A2A Task was canceled, and another attempt's reply was lost"),
            _ => None,
        }
    }
}
