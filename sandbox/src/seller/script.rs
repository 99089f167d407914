//! The life of a write up to its reply: faults, replay, then the work.

use std::{sync::Arc, time::Instant};

use adcp_ledger_protocol::{TaskStatus, Tool, json};
use aws_lc_rs::digest::{SHA256, digest};
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::{
    Behaviour as B, Replay, Shared,
    book::{Answer, Book, Native, Remembered, Write, order_ref},
    effects::{error, refusal},
    identity::unauthorized,
    mcp::session_not_found,
    rpc::turn_away,
    tools::{Call, Said},
};
use crate::{listener::hang_up, samples::echo_context};

/// What stands between an answer and its sending.
enum Timing {
    Now,
    Lost,
    Never,
    AfterDelay,
    AfterTask(usize),
}

/// One valid write call.
struct Attempt<'a> {
    seller: &'a Arc<Shared>,
    book: &'a mut Book,
    write: Write,
    request: &'a Value,
    native: Option<Native>,
    first: bool,
}

impl Shared {
    pub(super) async fn write(
        self: &Arc<Self>,
        tool: &'static Tool,
        request: &Value,
        call: Call<'_>,
    ) -> Said {
        let (checked, hash) = (self.check(tool, request), replay_hash(tool, request));
        let (said, timing) = {
            let book = &mut *self.book();
            let received =
                request["idempotency_key"].as_str().map(|key| book.receive(key, request, call.bytes));
            let (order, packed) = match (checked, received) {
                (Ok(()), Some(received)) => received,
                (checked, _) => return Said::error(&checked.err().unwrap_or_default(), request),
            };
            let behaviour =
                order_ref(request).and_then(B::of).or(book.behaviour).unwrap_or(self.options.behaviour);
            let first = book.orders[order].calls == 1;
            let write = Write { order, tool, behaviour, request: packed };
            Attempt { seller: self, book, write, request, native: call.native, first }.run(hash)
        };
        match timing {
            Timing::Now => {}
            Timing::Lost => return Said::Http(hang_up()),
            Timing::Never => std::future::pending().await,
            Timing::AfterDelay => tokio::time::sleep(self.options.delay()).await,
            // On a task of its own, so that a caller who hangs up does not cancel it.
            Timing::AfterTask(task) => drop(self.spawn(self.clone().conclude(task)).await),
        }
        self.replies.pass().await;
        said
    }
}

impl Attempt<'_> {
    fn run(mut self, hash: [u8; 32]) -> (Said, Timing) {
        if let Some(fault) = self.fault() {
            return fault;
        }
        if let Some(said) = self.replay(hash) {
            return (said, Timing::Now);
        }
        let (answer, timing) = self.execute();
        let said = self.say(&answer, false);
        let options = &self.seller.options;
        let order = &mut self.book.orders[self.write.order];
        let replayable = options.replay == Replay::Declared
            && self.write.behaviour != B::Forget
            && (options.replay_changes || self.request.get("media_buy_id").is_none())
            && !matches!(answer, Answer::Error(_) | Answer::Bare(_));
        let busy = if matches!(timing, Timing::AfterDelay) { options.delay() } else { Default::default() };
        order.replay = replayable.then(|| Remembered { hash, from: Instant::now() + busy });
        order.executions += 1;
        order.last = Some((self.write, answer));
        (said, timing)
    }

    /// What goes wrong before the key is looked up.
    fn fault(&mut self) -> Option<(Said, Timing)> {
        let wait = self.seller.options.retry_after_seconds;
        let said = match (self.write.behaviour, self.first) {
            (B::Hang, true) => return Some((Said::Http(hang_up()), Timing::Never)),
            (B::Drop, true) => Said::Http(hang_up()),
            (B::Redirect, _) => Said::redirect(),
            (B::RateLimit, true) => {
                let mut error = error("RATE_LIMITED", "Too many requests");
                error["retry_after"] = wait.into();
                Said::error(&error, self.request)
            }
            (B::Http429, true) => Said::Http(turn_away(StatusCode::TOO_MANY_REQUESTS, Some(wait))),
            (B::Http503, true) => Said::Http(turn_away(StatusCode::SERVICE_UNAVAILABLE, None)),
            (B::ForgetSession, true) if self.native.is_none() && self.seller.options.sessions => {
                self.book.sessions.clear();
                Said::Http(session_not_found())
            }
            (B::ResendUnauthorized, false) => Said::Http(unauthorized()),
            (B::ResendInvalid, false) => {
                self.refuse("INVALID_REQUEST", "This request is no longer understood")
            }
            (B::ResendInFlight, false) => self.put_off("IDEMPOTENCY_IN_FLIGHT")?,
            (B::ResendRateLimited, false) => self.put_off("RATE_LIMITED")?,
            (B::ResendUnavailable, false) => self.put_off("SERVICE_UNAVAILABLE")?,
            _ => return None,
        };
        Some((said, Timing::Now))
    }

    /// The task's delay starts at the first resend, so that a buyer always meets the error before the callback.
    fn put_off(&mut self, code: &str) -> Option<Said> {
        let order = &self.book.orders[self.write.order];
        let task = *order.tasks.first().filter(|task| !self.book.tasks[**task].status().is_terminal())?;
        if order.calls == 2 {
            self.seller.conclude_later(task);
        }
        let response = json!({"status": "failed", "errors": [error(code, "Try again shortly")]});
        Some(Said::Response(echo_context(response, self.request), false))
    }

    fn replay(&mut self, hash: [u8; 32]) -> Option<Said> {
        let order = &self.book.orders[self.write.order];
        let (remembered, (write, answer)) = order.replay.as_ref().zip(order.last.clone())?;
        if remembered.from.elapsed().as_secs() >= self.seller.options.replay_ttl_seconds {
            None
        } else if remembered.hash != hash {
            Some(self.refuse("IDEMPOTENCY_CONFLICT", "This key was used for another request"))
        } else if remembered.from > Instant::now() {
            Some(self.refuse("IDEMPOTENCY_IN_FLIGHT", "The first call with this key is still running"))
        } else {
            self.write.behaviour = write.behaviour;
            Some(self.say(&answer, true))
        }
    }

    fn execute(&mut self) -> (Answer, Timing) {
        let lost_at_first = if self.first { Timing::Lost } else { Timing::Now };
        let behaviour = self.write.behaviour;
        let answer = match behaviour {
            B::Sync | B::Hang | B::Drop | B::RateLimit | B::ForgetSession | B::Redirect => self.apply(),
            B::BadCommitment | B::StatusCanceled | B::StatusPending => self.apply(),
            B::Http429 | B::Http503 | B::Overbook | B::Advisory | B::Ignored => self.apply(),
            B::Unconfirmed | B::Provisional => {
                let answer = self.apply();
                if matches!(answer, Answer::Bought(_)) {
                    self.submit();
                }
                answer
            }
            B::Deferred if self.request.get("media_buy_id").is_none() => self.apply(),
            B::Deferred => {
                let answer = self.book.defer_change(&self.write, self.request);
                if matches!(answer, Answer::Done(_)) {
                    self.submit();
                }
                answer
            }
            B::BookThenRefuse => {
                self.apply();
                refusal("CREATIVE_REJECTED", "A creative did not pass review")
            }
            B::Slow => return (self.apply(), Timing::AfterDelay),
            B::LostReply | B::Forget | B::ResendUnauthorized | B::ResendInvalid => {
                return (self.apply(), lost_at_first);
            }
            B::Reject => refusal("BUDGET_TOO_LOW", "The budget is below this seller's minimum"),
            B::Garble => {
                self.apply();
                let mut error = error("VALIDATION_ERROR", "The response breaks its schema");
                error["details"] = json!({"side": "response"});
                Answer::Error(error.into())
            }
            B::Unavailable => {
                self.apply();
                refusal("SERVICE_UNAVAILABLE", "The ad server did not confirm in time")
            }

            B::Manual => Answer::Submitted(self.submit()),
            B::LostManual | B::ResendInFlight | B::ResendRateLimited | B::ResendUnavailable => {
                return (Answer::Submitted(self.submit()), lost_at_first);
            }
            B::EarlyCallback => {
                let task = self.submit();
                return (Answer::Submitted(task), Timing::AfterTask(task));
            }
            B::LostAsync => return (self.submit_and_conclude(), lost_at_first),
            B::Async | B::Silent | B::Fail | B::TaskCanceled | B::TaskRejected | B::InternalError => {
                self.submit_and_conclude()
            }
            B::DoubleBook | B::BadSignature | B::NoTaskId | B::NoResult | B::FailReworded => {
                self.submit_and_conclude()
            }
            B::FloatRevision | B::OtherTaskId | B::NoOperationId | B::StaleWorking => {
                self.submit_and_conclude()
            }

            B::Stall => Answer::Bare(TaskStatus::InputRequired),
            B::Pause | B::Pause2 | B::Pause5 | B::LostResume | B::LostResume2 | B::DropResume => {
                self.pause(TaskStatus::InputRequired)
            }
            B::AuthRequired => self.pause(TaskStatus::AuthRequired),
            B::OpenTask | B::LateArtifact | B::LateArtifactPushed | B::CancelRace
                if self.native.is_some() =>
            {
                let task = self.book.open_task(&self.write, TaskStatus::Working, self.native.take());
                self.seller.conclude_later(task);
                Answer::Native(task)
            }
            B::OpenTask | B::LateArtifact | B::LateArtifactPushed | B::CancelRace => {
                self.submit_and_conclude()
            }
        };
        (answer, Timing::Now)
    }

    fn apply(&mut self) -> Answer {
        self.book.apply(&self.write, self.request)
    }

    fn submit(&mut self) -> usize {
        self.book.open_task(&self.write, TaskStatus::Submitted, None)
    }

    fn submit_and_conclude(&mut self) -> Answer {
        let task = self.submit();
        self.seller.conclude_later(task);
        Answer::Submitted(task)
    }

    fn pause(&mut self, status: TaskStatus) -> Answer {
        if self.native.is_none() {
            return Answer::Bare(status);
        }
        let task = self.book.open_task(&self.write, status, self.native.take());
        self.book.tasks[task].pauses = 1;
        Answer::Native(task)
    }

    fn refuse(&self, code: &str, message: &str) -> Said {
        Said::error(&error(code, message), self.request)
    }

    fn say(&mut self, answer: &Answer, replayed: bool) -> Said {
        let options = &self.seller.options;
        if let Answer::Native(task) = answer {
            let version = self.native.as_ref().map(|native| native.version);
            return Said::Task(self.book.native_task(*task, version, options));
        }
        let mut response = self.book.render(&self.write, self.request, answer);
        if replayed {
            response["replayed"] = true.into();
        }
        let Some(native) = self.native.take() else {
            return Said::Response(response, matches!(answer, Answer::Error(_)));
        };
        let version = native.version;
        let wrapper = self.book.add_task(&self.write, answer.clone(), Some(Native { push: None, ..native }));
        Said::Task(self.book.wrap(wrapper, response, version, options))
    }
}

/// The hash by which the protocol tells a resend from another request under the same key.
fn replay_hash(tool: &Tool, request: &Value) -> [u8; 32] {
    const ROUTE: &str = "push_notification_config";
    let mut route = request.get(ROUTE).cloned();
    if let Some(Value::Object(authentication)) =
        route.as_mut().and_then(|route| route.get_mut("authentication"))
    {
        authentication.remove("credentials");
    }
    let members = request.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
    let hashed = members
        .filter(|(name, _)| !["idempotency_key", "context", "governance_context", ROUTE].contains(name));
    // No request has a member with an empty name, so it can tell two tools' equal requests apart.
    let name = tool.name().into();
    let canonical =
        json::canonical_object(hashed.chain(route.iter().map(|route| (ROUTE, route))).chain([("", &name)]));
    digest(&SHA256, &canonical).as_ref().try_into().expect("SHA-256 is 32 bytes")
}
