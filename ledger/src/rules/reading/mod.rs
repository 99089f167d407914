//! From what a seller sent to what it means. Every channel's wrapping comes off here, so that one
//! outcome reads the same however it travelled.

mod payload;
#[cfg(test)]
mod tests;

use adcp_ledger_protocol::{
    AdcpError, ErrorClass, Failure, NativeTask, Release, Reply, TaskStatus,
    dialect::{self, Blemish},
    webhook::Envelope,
};
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Map, Value};

use self::payload::Reader;
use super::{
    ids::{A2aContextId, A2aTaskId, CallbackId, Digest, SellerTaskId, is_plain_text},
    incoming::Incoming,
    machine::{Channel, Input, Native, Observation, Silence, State, Word},
    parties::Seller,
    redact::{self, Scrubber},
    request::marked_operation,
    snapshot::Snapshot,
};
use crate::Error;

/// A task's state with its channel's wrapping taken off.
#[derive(Default)]
struct Told {
    /// The status on the wrapping.
    label: Option<TaskStatus>,
    payload: Option<Map<String, Value>>,
    /// Errors on the wrapping.
    errors: Vec<AdcpError>,
    task_id: Option<Value>,
    at: Option<Timestamp>,
    message: Option<String>,
    native: Option<NativeTask>,
    /// Why it is not about this operation.
    stray: Option<&'static str>,
    /// Whether a person at the seller has approved it, which comes before the booking.
    is_approved: bool,
    /// What has been mended in the payload.
    blemishes: Vec<Blemish>,
}

impl Snapshot {
    /// Reads the answer to a call, or a native push.
    pub(crate) fn hear(
        &self,
        seller: &Seller,
        channel: Channel,
        reply: Result<Reply, Failure>,
    ) -> Result<Incoming, Error> {
        let Reply { raw, payload, is_error, errors, native, blemishes, .. } = match reply {
            Ok(reply) if !matches!(channel, Channel::Poll { .. }) => reply.mended(&self.binding.tool),
            Ok(reply) => reply,
            Err(failure) => return Ok(self.hear_silence(seller, channel, failure)),
        };
        let payload = payload.and_then(into_object);
        let told = match channel {
            Channel::Poll { .. } => match self.unwrap_poll(payload, errors) {
                Ok(told) => told,
                Err(failure) => {
                    return Ok(Incoming {
                        evidence: Some(redact::evidence(raw, seller)),
                        ..self.hear_silence(seller, channel, failure)
                    });
                }
            },
            _ if payload.is_none() && errors.is_empty() && native.is_none() => {
                let detail = "it holds neither a result nor an AdCP error".into();
                return Ok(self.hear_silence(
                    seller,
                    channel,
                    Failure::Broken { detail, rpc_code: None, raw },
                ));
            }
            _ => Told {
                label: native.as_ref().map(|task| task.state).or(is_error.then_some(TaskStatus::Failed)),
                task_id: payload.as_ref().and_then(|payload| payload.get("task_id").cloned()),
                message: native.as_ref().and_then(|task| task.text.clone()),
                payload,
                errors,
                native,
                blemishes,
                ..Told::default()
            },
        };
        let is_decision = channel == Channel::Push && self.is_pushed_under_another_task(&told);
        let mut incoming = self.read(seller, channel, told, raw)?;
        if let Input::Observed(seen @ Observation { word: Word::Completed(_), .. }) = &mut incoming.input
            && is_decision
        {
            // No `GetTask` can confirm it, and its marker says whose it is, as a callback's `operation_id` would.
            (seen.channel, seen.native) = (Channel::Callback { addressed: true }, None);
        }
        Ok(incoming)
    }

    /// Whether a push has our marker, under another id than that of the open Task that we follow.
    fn is_pushed_under_another_task(&self, told: &Told) -> bool {
        let followed = self.op.continuation.as_ref().filter(|task| task.open && task.attempt.is_some());
        let pushed = told.native.as_ref().and_then(|task| task.id.as_deref());
        followed.is_some_and(|task| Some(&*task.task_id) != pushed)
            && self.has_own_marker(told.payload.as_ref())
    }

    fn has_own_marker(&self, payload: Option<&Map<String, Value>>) -> bool {
        payload.and_then(|payload| marked_operation(payload.get("context")?)) == Some(self.key)
    }

    /// A task's result, from a poll or a callback, with the seller's dialect taken off.
    fn mended(&self, result: Option<Value>) -> (Option<Map<String, Value>>, Vec<Blemish>) {
        let mut result = result.unwrap_or_default();
        let blemishes = dialect::mend(&self.binding.tool, &mut result);
        (into_object(result), blemishes)
    }

    pub(crate) fn hear_callback(
        &self,
        seller: &Seller,
        envelope: Envelope,
        raw: Bytes,
    ) -> Result<Incoming, Error> {
        let is_ours = |id: &String| CallbackId::parse(id) == Some(CallbackId(self.key));
        let names_another = envelope.operation_id.as_ref().is_some_and(|id| !is_ours(id))
            || envelope.context.as_ref().is_some_and(|context| self.is_marked_for_another(context));
        let wrong_type = envelope.task_type.as_ref().is_some_and(|tool| *tool != self.binding.tool);
        let (payload, blemishes) = self.mended(envelope.result);
        let addressed = envelope.operation_id.is_some() || self.has_own_marker(payload.as_ref());
        let channel = Channel::Callback { addressed };
        let told = Told {
            label: Some(envelope.status),
            payload,
            blemishes,
            is_approved: false,
            errors: envelope.error.iter().flat_map(errors_in).collect(),
            task_id: envelope.task_id.map(Value::from),
            at: envelope.timestamp,
            message: envelope.message,
            native: None,
            stray: names_another.then_some("it names another operation"),
        };
        let mut incoming = self.read(seller, channel, told, raw)?;
        if names_another || wrong_type {
            incoming.detail.get_or_insert_with(|| "its task_type is not the operation's".into());
            if let Input::Observed(seen) = incoming.input {
                incoming.input = Input::Mismatched(seen);
            }
        }
        Ok(incoming)
    }

    /// A failure in words that are safe to store.
    pub(crate) fn describe(&self, seller: &Seller, failure: &Failure) -> String {
        let mut text = failure.to_string();
        Scrubber::for_message(self, Some(seller), text.as_bytes()).text(&mut text);
        text
    }

    fn hear_silence(&self, seller: &Seller, channel: Channel, failure: Failure) -> Incoming {
        let detail = Some(self.describe(seller, &failure));
        if let (Failure::NoSuchTool { .. }, Channel::Reply { .. }) = (&failure, channel) {
            let error = Some(AdcpError::new("UNSUPPORTED_FEATURE", &failure.to_string()));
            return Incoming::new(Input::Observed(Observation::new(
                channel,
                Word::Ended { state: State::Failed, error },
            )));
        }
        let (silence, retry_after, evidence) = match failure {
            Failure::NotSent(_) | Failure::NoSuchTool { .. } | Failure::Refused { .. } => {
                (Silence::NotSent, None, None)
            }
            Failure::Unauthenticated(_) => (Silence::Unauthenticated, None, None),
            Failure::TurnedAway { retry_after, .. } => (Silence::TurnedAway, retry_after, None),
            Failure::Lost(_) => (Silence::Lost, None, None),
            Failure::Gateway { retry_after, .. } => (Silence::Gateway, retry_after, None),
            Failure::Broken { raw, .. } => (Silence::Broken, None, Some(redact::evidence(raw, seller))),
        };
        let seen = Observation::new(channel, Word::Silent { silence, retry_after });
        Incoming { detail, evidence, ..Incoming::new(Input::Observed(seen)) }
    }

    /// The root of a poll's answer describes the task only if it names the task. Otherwise the poll itself failed.
    fn unwrap_poll(
        &self,
        root: Option<Map<String, Value>>,
        mut errors: Vec<AdcpError>,
    ) -> Result<Told, Failure> {
        let mut root = root.unwrap_or_default();
        let text = |name: &str| root.get(name).and_then(Value::as_str);
        let names_the_task =
            text("task_id").is_some() && text("task_id") == self.op.seller_task_id.as_deref();
        let other_tool = text("task_type")
            .is_some_and(|tool| tool != self.binding.tool && Release::default().tool(tool).is_some());
        let is_approved = text("status") == Some(dialect::APPROVED);
        let status =
            text("status").and_then(TaskStatus::parse).or(is_approved.then_some(TaskStatus::Unknown));
        let status = status.filter(|_| names_the_task && !other_tool);
        let (at, message) =
            (text("updated_at").and_then(|at| at.parse().ok()), text("message").map(str::to_owned));
        let describes_a_task =
            root.contains_key("task_type") || root.contains_key("error") || root.contains_key("result");

        errors.extend(["adcp_error", "errors"].iter().filter_map(|name| root.get(*name)).flat_map(errors_in));
        let about_the_poll =
            |error: &AdcpError| error.class() != ErrorClass::Refused || error.code() == "REFERENCE_NOT_FOUND";
        let has_own_account = root.get("error").or(root.get("result")).is_some_and(|it| !it.is_null());
        let poll_failed = status == Some(TaskStatus::Failed)
            && !has_own_account
            && !errors.is_empty()
            && (!describes_a_task || errors.iter().any(about_the_poll));
        if status.is_none() || poll_failed {
            let error = most_cautious(errors);
            let detail = error.as_ref().map_or("the answer is not about this task".into(), |error| {
                format!("{:?} {:?}", error.code(), error.message())
            });
            return Err(match error.as_ref().map(AdcpError::class) {
                Some(ErrorClass::Unauthenticated) => Failure::Unauthenticated(detail),
                _ => Failure::TurnedAway { detail, retry_after: error.and_then(|error| error.retry_after()) },
            });
        }
        errors.splice(0..0, root.get("error").into_iter().flat_map(errors_in));
        let (payload, blemishes) = self.mended(root.remove("result"));
        Ok(Told {
            label: status,
            payload,
            errors,
            task_id: root.remove("task_id"),
            at,
            message,
            native: None,
            stray: None,
            is_approved,
            blemishes,
        })
    }

    /// An adopted write carries whatever marker its own sender gave it.
    pub(crate) fn is_marked_for_another(&self, context: &Value) -> bool {
        !self.binding.adopted && marked_operation(context).is_some_and(|key| key != self.key)
    }

    fn read(&self, seller: &Seller, channel: Channel, mut told: Told, raw: Bytes) -> Result<Incoming, Error> {
        let scrubber = Scrubber::for_message(self, Some(seller), &raw);
        let mut reader = Reader {
            snapshot: self,
            tool: self.binding.tool()?,
            scrubber,
            detail: None,
            blemishes: std::mem::take(&mut told.blemishes),
            result: None,
            artifacts: None,
            facts: Default::default(),
            is_reply: matches!(channel, Channel::Reply { .. }),
        };
        let member = |name: &str| told.payload.as_ref().and_then(|payload| payload.get(name));
        let replayed = member("replayed") == Some(&Value::Bool(true));
        if member("context").is_some_and(|context| self.is_marked_for_another(context)) {
            told.stray = Some("it carries another operation's marker");
        }
        let task_id = told.task_id.take().as_ref().and_then(SellerTaskId::read);
        let native = told.native.as_ref().and_then(|task| {
            Some(Native {
                task_id: task.id.clone().filter(|id| is_plain_text(id)).map(A2aTaskId::from)?,
                context_id: task.context_id.clone().filter(|id| is_plain_text(id)).map(A2aContextId::from),
                state: task.state,
                revision: task.revision,
                status: Digest(task.status_digest),
            })
        });
        let (label, at, stray) = (told.label.map(TaskStatus::as_str), told.at, told.stray);
        let word = if stray.is_some() { Word::Irrelevant } else { reader.word(told) };
        let seen =
            Observation { channel, word, task_id: task_id.filter(|_| stray.is_none()), at, replayed, native };
        let Reader { mut detail, result, artifacts, facts, scrubber, .. } = reader;
        detail.iter_mut().for_each(|detail| scrubber.text(detail));
        let (detail, evidence) = (stray.map(Into::into).or(detail), Some(redact::evidence(raw, seller)));
        Ok(Incoming {
            detail,
            label,
            evidence,
            result,
            artifacts,
            facts,
            ..Incoming::new(Input::Observed(seen))
        })
    }
}

fn into_object(value: Value) -> Option<Map<String, Value>> {
    if let Value::Object(members) = value { Some(members) } else { None }
}

/// The errors in an error object or a list of them, without mere warnings.
fn errors_in(value: &Value) -> Vec<AdcpError> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().filter(|error| error["severity"] != "warning").filter_map(AdcpError::parse).collect()
}

/// The error that proves least; of equals, the first.
fn most_cautious(errors: Vec<AdcpError>) -> Option<AdcpError> {
    errors.into_iter().rev().max_by_key(AdcpError::class)
}
