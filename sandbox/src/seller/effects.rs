//! What each write does to the book, and how its answer reads.

use adcp_ledger_protocol::{TaskStatus, json};
use serde_json::{Value, json};

use super::{
    Behaviour,
    book::{Answer, BUY, Book, TASK, Write, order_ref, push_sparingly},
    changes::amended_buy,
};
use crate::{
    goods::{items, object},
    samples,
};

/// An AdCP error object.
pub(super) fn error(code: &str, message: &str) -> Value {
    let mut error = json!({"code": code, "message": message, "recovery": "correctable"});
    if matches!(code, "RATE_LIMITED" | "SERVICE_UNAVAILABLE" | "IDEMPOTENCY_IN_FLIGHT") {
        (error["recovery"], error["retry_after"]) = ("transient".into(), 1.into());
    }
    error
}

pub(super) fn refusal(code: &str, message: &str) -> Answer {
    Answer::Error(error(code, message).into())
}

/// The response that carries a fatal error.
pub(super) fn failure(error: &Value) -> Value {
    json!({"status": "failed", "adcp_error": error, "errors": [error]})
}

impl Book {
    /// Carries a write out. This is the only place where anything is bought.
    pub(super) fn apply(&mut self, write: &Write, request: &Value) -> Answer {
        let account = self.orders[write.order].account;
        if let Some((id, cancel)) = amended_buy(request) {
            return self.amend_buy(write, request, id, cancel);
        }
        if write.tool.is_purchase() {
            return self.buy_for(write, request);
        }
        match write.tool.name() {
            "control_media_buy" | "update_media_buy" => self.change_buy(write, request),
            "sync_creatives" => Answer::Done(self.sync_creatives(account, request).into()),
            _ => Answer::Done(samples::result(write.tool, request).into()),
        }
    }

    fn buy_for(&mut self, write: &Write, request: &Value) -> Answer {
        let terms = match write.behaviour {
            Behaviour::Overbook => self.pack(doubled(request).to_string().as_bytes()),
            _ => write.request.clone(),
        };
        let position = self.add_buy(write.tool, terms, self.orders[write.order].account);
        push_sparingly(&mut self.orders[write.order].buys, position);
        self.totals.purchases += 1;
        if let Some(reference) = order_ref(request) {
            self.references.entry(reference.into()).or_default().purchases += 1;
        }
        let buy = &mut self.buys[position];
        buy.order = Some(write.order);
        if write.behaviour == Behaviour::StatusCanceled {
            buy.status = "canceled";
        } else if write.behaviour.awaits_approval() {
            (buy.status, buy.confirmed) = ("pending_start", None);
        }
        Answer::Bought(position)
    }

    /// Assigning a creative to a package starts the buy that was waiting for one.
    fn sync_creatives(&mut self, account: usize, request: &Value) -> Value {
        let dry_run = request["dry_run"] == true;
        let creatives = items(&request["creatives"]).iter().map(|creative| {
            let id = creative["creative_id"].as_str().unwrap_or_default();
            let (key, digest) = ((account, id.to_owned()), json::digest(creative));
            let before =
                if dry_run { self.creatives.get(&key).copied() } else { self.creatives.insert(key, digest) };
            let action =
                before.map_or("created", |before| if before == digest { "unchanged" } else { "updated" });
            json!({"creative_id": id, "action": action})
        });
        let result =
            object([("creatives", creatives.collect()), ("dry_run", dry_run.then_some(true).into())]);
        for assignment in items(&request["assignments"]).iter().filter(|_| !dry_run) {
            let buy = assignment["package_id"].as_str().and_then(|id| self.find(BUY, id.split_once('.')?.0));
            let buy = buy.map(|buy| &mut self.buys[buy]);
            if let Some(buy) = buy.filter(|buy| buy.account == account && buy.status == "pending_creatives") {
                buy.status = "active";
                buy.revise("activated");
            }
        }
        result
    }

    /// The AdCP response that says `answer` to `request`.
    pub(super) fn render(&self, write: &Write, request: &Value, answer: &Answer) -> Value {
        let mut response = match answer {
            Answer::Bought(buy) => {
                let more = (write.behaviour == Behaviour::Overbook).then(|| doubled(request));
                let terms = more.as_ref().unwrap_or(request);
                self.buys[*buy].goods(terms, &self.id(BUY, *buy), &self.currency).result()
            }
            Answer::Done(result) => Value::clone(result),
            Answer::Error(error) => failure(error),
            Answer::Submitted(task) | Answer::Native(task) => {
                json!({"status": "submitted", "task_id": self.id(TASK, *task)})
            }
            Answer::Bare(TaskStatus::InputRequired) => {
                json!({"status": "input-required", "reason": "APPROVAL_REQUIRED", "message": "Approval needed"})
            }
            Answer::Bare(status) => json!({"status": status}),
        };
        match (write.behaviour, answer) {
            (Behaviour::NoTaskId, Answer::Submitted(_)) => response = json!({"status": "submitted"}),
            (Behaviour::StatusCanceled, Answer::Bought(_)) => set_legacy_status(&mut response, "canceled"),
            (Behaviour::StatusPending, Answer::Bought(_)) => {
                set_legacy_status(&mut response, "pending_creatives")
            }
            (Behaviour::Unconfirmed | Behaviour::Provisional, Answer::Bought(buy)) => {
                let confirmed = self.buys[*buy].confirmed;
                response["confirmed_at"] = json!(confirmed);
                if confirmed.is_none() && write.behaviour == Behaviour::Unconfirmed {
                    let id = self.id(BUY, *buy);
                    response =
                        json!({"media_buy_id": id, "status": "pending_approval", "confirmed_at": null});
                }
            }
            (Behaviour::Advisory, Answer::Bought(_) | Answer::Done(_)) => {
                response["status"] = "completed".into();
                response["errors"] = json!([error("UNSUPPORTED_FEATURE", "Pacing hints are not used here")]);
            }
            (Behaviour::BadCommitment, Answer::Bought(_)) => {
                let bindings = response.get_mut("purchase_bindings").and_then(Value::as_array_mut);
                bindings
                    .into_iter()
                    .flatten()
                    .for_each(|binding| binding["product_id"] = "never-ordered".into());
            }
            _ => {}
        }
        samples::echo_context(response, request)
    }
}

/// A purchase with each of its budgets doubled.
fn doubled(request: &Value) -> Value {
    let mut request = request.clone();
    let lines = ["purchases", "packages"].into_iter().flat_map(|list| {
        (0..items(&request[list]).len()).map(move |index| format!("/{list}/{index}/budget"))
    });
    for pointer in lines.chain(["/total_budget/amount".into()]).collect::<Vec<_>>() {
        if let Some(budget) = request.pointer_mut(&pointer) {
            *budget = budget.as_f64().map(|amount| amount * 2.0).into();
        }
    }
    request
}

fn set_legacy_status(response: &mut Value, status: &str) {
    response["status"] = status.into();
    if let Some(newer) = response.get_mut("media_buy_status") {
        *newer = status.into();
    }
}
