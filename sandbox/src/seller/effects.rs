//! What each write does to the book, and how its answer reads.

use adcp_ledger_protocol::{Release, TaskStatus, json};
use serde_json::{Value, json};

use super::{
    Behaviour,
    book::{Answer, BUY, Book, TASK, Write, order_ref, push_sparingly},
};
use crate::{
    goods::{has_ended, items, object},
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
        if write.tool.is_purchase() {
            let buy = self.add_buy(write.tool, write.request.clone(), account);
            push_sparingly(&mut self.orders[write.order].buys, buy);
            self.totals.purchases += 1;
            if let Some(reference) = order_ref(request) {
                self.references.entry(reference.into()).or_default().purchases += 1;
            }
            if write.behaviour == Behaviour::StatusCanceled {
                self.buys[buy].status = "canceled";
            }
            return Answer::Bought(buy);
        }
        match write.tool.name() {
            "control_media_buy" | "update_media_buy" => self.change_buy(write, account, request),
            "sync_creatives" => Answer::Done(self.sync_creatives(account, request).into()),
            _ => Answer::Done(samples::result(write.tool, request).into()),
        }
    }

    fn change_buy(&mut self, write: &Write, account: usize, request: &Value) -> Answer {
        let id = request["media_buy_id"].as_str().unwrap_or_default();
        let expected = json::whole_number(&request["revision"]);
        let done = |revision: u64, status: Option<&str>| {
            let result = object([
                ("status", (write.tool.name() == "control_media_buy").then_some("completed").into()),
                ("media_buy_id", id.into()),
                ("revision", revision.into()),
                ("media_buy_status", status.filter(|_| write.tool.release() > Release::V3_0).into()),
            ]);
            Answer::Done(result.into())
        };
        if id == samples::MEDIA_BUY_ID {
            return done(expected.unwrap_or(1).saturating_add(1), None);
        }
        let found = self.find(BUY, id).map(|buy| &mut self.buys[buy]);
        let Some(buy) = found.filter(|buy| buy.account == account) else {
            return refusal("MEDIA_BUY_NOT_FOUND", "This account has no such media buy");
        };
        if expected.is_some_and(|expected| expected != buy.revision()) {
            return refusal("CONFLICT", "The media buy has changed since that revision");
        }
        if has_ended(buy.status) {
            return refusal("INVALID_STATE", "The media buy has ended");
        }
        let (action, status) = match (request["canceled"].as_bool(), request["paused"].as_bool()) {
            (Some(true), _) => ("canceled", "canceled"),
            (_, Some(true)) => ("paused", "paused"),
            (_, Some(false)) => ("resumed", "active"),
            _ => ("updated", buy.status),
        };
        buy.status = status;
        buy.revise(action);
        let budget = ("total_budget", &request["total_budget"]["amount"]);
        let changes = [("name", &request["name"]), ("end_time", &request["end_time"]), budget];
        let changes = changes.into_iter().filter(|(_, value)| !value.is_null());
        buy.changed.extend(changes.map(|(name, value)| (name.into(), value.clone())));
        done(buy.revision(), Some(status))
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
            Answer::Bought(buy) => self.buys[*buy].goods(request, &self.id(BUY, *buy)).result(),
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

fn set_legacy_status(response: &mut Value, status: &str) {
    response["status"] = status.into();
    if let Some(newer) = response.get_mut("media_buy_status") {
        *newer = status.into();
    }
}
