//! The life of a task after its reply: how it ends, whom it tells, and what a poll shows.

use std::sync::Arc;

use adcp_ledger_protocol::TaskStatus;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Behaviour as B, PollTool, Shared,
    book::{Answer, BUY, Book, TASK},
    callbacks::{Callback, delivery_key},
    effects::{error, refusal},
};
use crate::{goods::object, samples};

/// Where a test moves an open task.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// The write is carried out.
    Completed,
    /// It fails with `POLICY_VIOLATION`.
    Failed,
    /// It is rejected, with no result.
    Rejected,
    /// It is canceled, with no result.
    Canceled,
    /// It stays open, as `working`.
    Working,
    /// It stays open, as `input-required`.
    InputRequired,
    /// It stays open, as `auth-required`.
    AuthRequired,
}

impl Shared {
    pub(super) fn conclude_later(self: &Arc<Self>, task: usize) {
        let seller = self.clone();
        self.spawn(async move {
            if seller.options.delay_ms > 0 {
                tokio::time::sleep(seller.options.delay()).await;
            }
            seller.conclude(task).await;
        });
    }

    /// Ends a task as its behaviour says, and calls back.
    pub(super) async fn conclude(self: Arc<Self>, task: usize) {
        let (write, native, callbacks) = {
            let book = &mut *self.book();
            let record = &book.tasks[task];
            if record.status().is_terminal() {
                return;
            }
            let (write, native) = (record.write.clone(), record.native.is_some());
            let request = book.unpack(&write.request);
            let callbacks = if native {
                self.end_native(book, task, &request).into_iter().collect()
            } else {
                end(book, task, &request)
            };
            (write, native, callbacks)
        };
        for callback in callbacks {
            self.deliver(callback).await;
        }
        let follow_up = match write.behaviour {
            B::DoubleBook => {
                tokio::time::sleep(self.options.delay()).await;
                let book = &mut *self.book();
                let second = book.open_task(&write, TaskStatus::Submitted, None);
                end(book, second, &book.unpack(&write.request)).pop()
            }
            B::LateArtifactPushed if native => {
                tokio::time::sleep(self.options.delay()).await;
                let book = &mut *self.book();
                book.append_artifact(task);
                book.push(task, &self.options)
            }
            _ => None,
        };
        if let Some(callback) = follow_up {
            self.deliver(callback).await;
        }
    }

    /// A push is a snapshot, and the Task may move on before it is sent.
    fn end_native(&self, book: &mut Book, task: usize, request: &Value) -> Option<Callback> {
        let behaviour = book.tasks[task].write.behaviour;
        if behaviour == B::CancelRace {
            let write = &book.tasks[task].write;
            let unbooked = match write.tool.is_purchase() {
                true => samples::commitment(request, &format!("{}_unbooked", book.id(BUY, task))),
                false => samples::result(write.tool, request),
            };
            book.tasks[task].set(Answer::Done(unbooked.into()));
        } else {
            book.advance(task, Outcome::Completed, request);
        }
        let snapshot = book.push(task, &self.options);
        match behaviour {
            B::CancelRace => book.tasks[task].set(Answer::Bare(TaskStatus::Canceled)),
            B::LateArtifact => book.append_artifact(task),
            _ => {}
        }
        snapshot
    }
}

/// Ends an AdCP task, and returns the callbacks to send, in order.
fn end(book: &mut Book, task: usize, request: &Value) -> Vec<Callback> {
    let behaviour = book.tasks[task].write.behaviour;
    let outcome = match behaviour {
        B::Fail | B::FailReworded => Outcome::Failed,
        B::TaskCanceled | B::CancelRace => Outcome::Canceled,
        B::TaskRejected => Outcome::Rejected,
        B::StaleWorking => Outcome::InputRequired,
        _ => Outcome::Completed,
    };
    book.advance(task, outcome, request);
    if behaviour == B::InternalError {
        book.tasks[task].set(refusal("INTERNAL_ERROR", "The task broke after the ad server took it"));
    }
    let silent = matches!(behaviour, B::Silent | B::NoResult);
    let Some(mut callback) = (!silent).then(|| book.task_callback(task, request)).flatten() else {
        return Vec::new();
    };
    let variant = |callback: &Callback, edit: &dyn Fn(&mut Value)| {
        let mut variant = callback.clone();
        variant.body["idempotency_key"] = delivery_key();
        edit(&mut variant.body);
        variant
    };
    match behaviour {
        B::BadSignature => callback.missigned = true,
        B::OtherTaskId => callback.body["task_id"] = format!("{}_other", book.id(TASK, task)).into(),
        B::NoOperationId => {
            callback.body.as_object_mut().map(|body| body.remove("operation_id"));
            callback.rekeyed = true;
            return vec![callback; 3];
        }
        B::FloatRevision if callback.body["result"]["revision"].is_number() => {
            let float =
                |body: &mut Value| body["result"]["revision"] = body["result"]["revision"].as_f64().into();
            return vec![variant(&callback, &float), callback];
        }
        B::FailReworded => {
            let bare = variant(&callback, &|body| body["result"] = body["result"]["adcp_error"].take());
            let listed =
                variant(&callback, &|body| body["result"] = json!({"errors": body["result"]["errors"]}));
            return vec![bare, listed];
        }
        B::StaleWorking => {
            let before = book.tasks[task].updated - SignedDuration::from_millis(1);
            let stale = variant(&callback, &|body| {
                (body["status"], body["timestamp"]) = ("working".into(), json!(before));
                body["result"] = json!({"percentage": 50});
            });
            return vec![callback, stale];
        }
        _ => {}
    }
    vec![callback]
}

impl Book {
    pub(super) fn advance(&mut self, task: usize, outcome: Outcome, request: &Value) {
        let write = self.tasks[task].write.clone();
        let listed =
            self.orders[write.order].buys.last().copied().filter(|_| write.behaviour.awaits_approval());
        if let Some(buy) = listed.map(|buy| &mut self.buys[buy]) {
            match outcome {
                Outcome::Completed => buy.confirmed = Some(Timestamp::now()),
                Outcome::Failed | Outcome::Rejected | Outcome::Canceled => buy.status = "rejected",
                Outcome::Working | Outcome::InputRequired | Outcome::AuthRequired => {}
            }
        }
        let answer = match outcome {
            Outcome::Completed => listed.map_or_else(|| self.apply(&write, request), Answer::Bought),
            Outcome::Failed => refusal("POLICY_VIOLATION", "The order did not pass review"),
            Outcome::Rejected => Answer::Bare(TaskStatus::Rejected),
            Outcome::Canceled => Answer::Bare(TaskStatus::Canceled),
            Outcome::Working => Answer::Bare(TaskStatus::Working),
            Outcome::InputRequired => Answer::Bare(TaskStatus::InputRequired),
            Outcome::AuthRequired => Answer::Bare(TaskStatus::AuthRequired),
        };
        self.tasks[task].set(answer);
    }

    fn append_artifact(&mut self, task: usize) {
        self.tasks[task].late_artifact = true;
        self.tasks[task].revision += 1;
    }

    /// The reply of the poll tool.
    pub(super) fn poll(&mut self, query: &Value, tool: PollTool) -> Result<Value, Value> {
        self.totals.polls += 1;
        let account = query.get("account").map(|account| self.account(account));
        let found =
            query["task_id"].as_str().and_then(|id| self.find(TASK, id)).map(|task| &self.tasks[task]);
        let task = found
            .filter(|task| account.is_none_or(|account| account == self.orders[task.write.order].account))
            .ok_or_else(|| error("REFERENCE_NOT_FOUND", "No such task"))?;
        self.orders[task.write.order].polls += 1;

        let wanted = tool == PollTool::GetTask || query["include_result"] == true;
        let withheld = matches!(task.write.behaviour, B::NoResult | B::FailReworded);
        let result = match &task.answer {
            Answer::Bare(_) => Value::Null,
            answer if wanted && !withheld => {
                self.render(&task.write, &self.unpack(&task.write.request), answer)
            }
            _ => Value::Null,
        };
        let error = if let Answer::Error(error) = &task.answer { Value::clone(error) } else { Value::Null };
        if tool == PollTool::GetTask {
            let waiting =
                ["pending_approval", "requires_approval"][self.orders[task.write.order].polls as usize % 2];
            return Ok(json!({
                "task_id": query["task_id"],
                "status": if task.status() == TaskStatus::Submitted { json!(waiting) } else { json!(task.status()) },
                "type": "tool_call",
                "tool_name": task.write.tool.name(),
                "created_at": task.created,
                "updated_at": null,
                "response_data": result,
                "error_message": error["message"],
            }));
        }
        Ok(object([
            ("task_id", query["task_id"].clone()),
            ("task_type", task.write.tool.name().into()),
            ("protocol", "media-buy".into()),
            ("status", json!(task.status())),
            ("created_at", json!(task.created)),
            ("updated_at", json!(task.updated)),
            ("completed_at", json!(task.status().is_terminal().then_some(task.updated))),
            ("result", result),
            ("error", error),
        ]))
    }
}
