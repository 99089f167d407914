//! From what a seller sent to what it means. Every channel's wrapping comes off here, so that one
//! outcome reads the same however it travelled.

use std::{collections::HashSet, sync::Arc};

use adcp_ledger_protocol::{
    AdcpError, ErrorClass, Failure, NativeTask, Release, Reply, TaskStatus, Tool, json, webhook::Envelope,
};
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Map, Value, value::RawValue};

use crate::{
    Error, Seller, State,
    apply::{Change, raw},
    binding::{CallbackId, products_digest},
    freeze::{is_plain_text, marked_operation},
    machine::{Channel, Commitment, Digest, Input, Native, Observation, Silence, Word},
    redact::{self, Scrubber},
    snapshot::Snapshot,
};

/// Envelope members that are set aside for validation, and published.
const ENVELOPE: [&str; 8] = [
    "adcp_major_version",
    "adcp_version",
    "context_id",
    "message",
    "replayed",
    "task_id",
    "timestamp",
    "adcp_error",
];
/// Envelope members that echo our secrets, and are dropped.
const ECHOES: [&str; 3] = ["governance_context", "idempotency_key", "push_notification_config"];
const MAX_QUESTION_CHARS: usize = 4000;
const MAX_DETAILS_BYTES: usize = 16 << 10;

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
}

/// One message being read for one operation.
struct Reader<'a> {
    snapshot: &'a Snapshot,
    tool: &'static Tool,
    scrubber: Scrubber,
    detail: Option<String>,
    result: Option<Arc<RawValue>>,
    artifacts: Option<Value>,
    buy_status: Option<String>,
}

impl Snapshot {
    /// Reads the answer to a call, or a native push.
    pub(crate) fn hear(
        &self,
        seller: &Seller,
        channel: Channel,
        reply: Result<Reply, Failure>,
    ) -> Result<Change, Error> {
        let Reply { raw, payload, is_error, errors, native } = match reply {
            Ok(reply) => reply,
            Err(failure) => return Ok(self.hear_silence(seller, channel, failure)),
        };
        let payload = payload.and_then(into_object);
        let told = match channel {
            Channel::Poll { .. } => match self.unwrap_poll(payload, errors) {
                Ok(told) => told,
                Err(failure) => {
                    return Ok(Change {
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
                ..Told::default()
            },
        };
        self.read(seller, channel, told, raw)
    }

    pub(crate) fn hear_callback(
        &self,
        seller: &Seller,
        envelope: Envelope,
        raw: Bytes,
    ) -> Result<Change, Error> {
        let is_ours = |id: &String| CallbackId::parse(id) == Some(CallbackId(self.key));
        let names_another = envelope.operation_id.as_ref().is_some_and(|id| !is_ours(id))
            || envelope.context.as_ref().is_some_and(|context| self.is_marked_for_another(context));
        let wrong_type = envelope.task_type.as_ref().is_some_and(|tool| *tool != self.binding.tool);
        let channel = Channel::Callback { addressed: envelope.operation_id.is_some() };
        let told = Told {
            label: Some(envelope.status),
            payload: envelope.result.and_then(into_object),
            errors: envelope.error.iter().flat_map(errors_in).collect(),
            task_id: envelope.task_id.map(Value::from),
            at: envelope.timestamp,
            message: envelope.message,
            native: None,
            stray: names_another.then_some("it names another operation"),
        };
        let mut change = self.read(seller, channel, told, raw)?;
        if names_another || wrong_type {
            change.detail.get_or_insert_with(|| "its task_type is not the operation's".into());
            if let Input::Observed(seen) = change.input {
                change.input = Input::Mismatched(seen);
            }
        }
        Ok(change)
    }

    /// A failure in words that are safe to store.
    pub(crate) fn describe(&self, seller: &Seller, failure: &Failure) -> String {
        let mut text = failure.to_string();
        Scrubber::for_message(self, Some(seller), text.as_bytes()).text(&mut text);
        text
    }

    fn hear_silence(&self, seller: &Seller, channel: Channel, failure: Failure) -> Change {
        let detail = Some(self.describe(seller, &failure));
        let (silence, retry_after, evidence) = match failure {
            Failure::NotSent(_) => (Silence::NotSent, None, None),
            Failure::Unauthenticated(_) => (Silence::Unauthenticated, None, None),
            Failure::TurnedAway { retry_after, .. } => (Silence::TurnedAway, retry_after, None),
            Failure::Lost(_) => (Silence::Lost, None, None),
            Failure::Gateway { retry_after, .. } => (Silence::Gateway, retry_after, None),
            Failure::Broken { raw, .. } => (Silence::Broken, None, Some(redact::evidence(raw, seller))),
        };
        let seen = Observation::new(channel, Word::Silent { silence, retry_after });
        Change { detail, evidence, ..Change::new(Input::Observed(seen)) }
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
        let status = text("status").and_then(TaskStatus::parse).filter(|_| names_the_task && !other_tool);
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
            let detail = error
                .as_ref()
                .map_or("the answer is not about this task".into(), |error| format!("{:?}", error.code()));
            return Err(match error.as_ref().map(AdcpError::class) {
                Some(ErrorClass::Unauthenticated) => Failure::Unauthenticated(detail),
                _ => Failure::TurnedAway { detail, retry_after: error.and_then(|error| error.retry_after()) },
            });
        }
        errors.splice(0..0, root.get("error").into_iter().flat_map(errors_in));
        let payload = root.remove("result").and_then(into_object);
        Ok(Told {
            label: status,
            payload,
            errors,
            task_id: root.remove("task_id"),
            at,
            message,
            native: None,
            stray: None,
        })
    }

    /// An adopted write carries whatever marker its own sender gave it.
    pub(crate) fn is_marked_for_another(&self, context: &Value) -> bool {
        !self.binding.adopted && marked_operation(context).is_some_and(|key| key != self.key)
    }

    fn read(&self, seller: &Seller, channel: Channel, mut told: Told, raw: Bytes) -> Result<Change, Error> {
        let scrubber = Scrubber::for_message(self, Some(seller), &raw);
        let mut reader = Reader {
            snapshot: self,
            tool: self.binding.tool()?,
            scrubber,
            detail: None,
            result: None,
            artifacts: None,
            buy_status: None,
        };
        let member = |name: &str| told.payload.as_ref().and_then(|payload| payload.get(name));
        let replayed = member("replayed") == Some(&Value::Bool(true));
        if member("context").is_some_and(|context| self.is_marked_for_another(context)) {
            told.stray = Some("it carries another operation's marker");
        }
        let task_id =
            told.task_id.take().and_then(|id| id.as_str().filter(|id| is_plain_text(id)).map(str::to_owned));
        let native = told.native.as_ref().and_then(|task| {
            Some(Native {
                task_id: task.id.clone().filter(|id| is_plain_text(id))?,
                context_id: task.context_id.clone().filter(|id| is_plain_text(id)),
                state: task.state,
                revision: task.revision,
                status: Digest(task.status_digest),
            })
        });
        let (label, at, stray) = (told.label.map(TaskStatus::as_str), told.at, told.stray);
        let word = if stray.is_some() { Word::Irrelevant } else { reader.word(told) };
        let seen =
            Observation { channel, word, task_id: task_id.filter(|_| stray.is_none()), at, replayed, native };
        let Reader { mut detail, result, artifacts, buy_status, scrubber, .. } = reader;
        detail.iter_mut().for_each(|detail| scrubber.text(detail));
        let (detail, evidence) = (stray.map(Into::into).or(detail), Some(redact::evidence(raw, seller)));
        Ok(Change {
            detail,
            label,
            evidence,
            result,
            artifacts,
            buy_status,
            ..Change::new(Input::Observed(seen))
        })
    }
}

impl Reader<'_> {
    /// Where the label and the payload disagree, the payload decides.
    fn word(&mut self, mut told: Told) -> Word {
        let mut payload = told.payload.take().unwrap_or_default();
        payload.retain(|name, value| !ECHOES.contains(&name.as_str()) && !is_empty_error(name, value));
        let is_purchase = self.tool.is_purchase();
        let buy = payload
            .get("media_buy_id")
            .and_then(Value::as_str)
            .filter(|_| self.tool.returns("media_buy_id"))
            .map(str::to_owned);
        let stated = payload.get("status").and_then(Value::as_str).and_then(TaskStatus::parse);
        // The older tools put the media buy's own status where the newer ones put the task's.
        let is_buy_status =
            buy.is_some() && !payload.contains_key("errors") && !payload.contains_key("adcp_error");
        let stated = stated.filter(|status| {
            !(is_buy_status && matches!(status, TaskStatus::Canceled | TaskStatus::Rejected))
        });
        let is_wrapped = told.native.is_none() && told.label.is_some_and(TaskStatus::is_terminal);
        let status = match (stated, told.label) {
            // A task that is over cannot have an open status as its result.
            (Some(open), label) if !open.is_terminal() && is_wrapped && label != Some(TaskStatus::Failed) => {
                label
            }
            (Some(open), Some(over))
                if !open.is_terminal() && over.is_terminal() && over != TaskStatus::Completed =>
            {
                Some(over)
            }
            (stated, label) => stated.or(label),
        };
        match status.unwrap_or(TaskStatus::Completed) {
            TaskStatus::Unknown => return Word::Irrelevant,
            TaskStatus::Submitted => return Word::Open(State::Submitted),
            TaskStatus::Working => return Word::Open(State::Working),
            TaskStatus::InputRequired => return self.paused(State::InputRequired, payload, told.message),
            TaskStatus::AuthRequired => return self.paused(State::AuthRequired, payload, told.message),
            _ => {}
        }

        let has_fatal_error = !told.errors.is_empty() || payload.contains_key("adcp_error");
        let own_errors = ["adcp_error", "errors", "error"]
            .iter()
            .filter_map(|name| payload.get(*name))
            .flat_map(errors_in);
        let mut errors: Vec<_> = std::mem::take(&mut told.errors).into_iter().chain(own_errors).collect();
        let mut payload = Value::Object(payload);
        errors.extend(AdcpError::parse(&payload));
        // A canceled Task may still show the artifact that it was about to deliver.
        let is_called_off = told.native.as_ref().is_some_and(|task| task.state == TaskStatus::Canceled);
        let may_be_success =
            !has_fatal_error && !is_called_off && stated.is_none_or(|status| status == TaskStatus::Completed);
        if may_be_success {
            match self.check_success(&mut payload) {
                Ok(fingerprint) => return self.completed(payload, fingerprint, buy, told.native),
                Err(why) if errors.is_empty() => self.detail = Some(why),
                Err(_) => {}
            }
        }

        let ending = match status {
            Some(TaskStatus::Rejected) => Some(State::Rejected),
            Some(TaskStatus::Canceled) => Some(State::Canceled),
            Some(TaskStatus::Failed) => Some(State::Failed),
            _ => (!errors.is_empty()).then_some(State::Failed),
        };
        // Whatever else it says, a purchase that names a buy may have made one.
        let speaks_of_effect =
            (is_purchase && buy.is_some()) || (stated == Some(TaskStatus::Completed) && errors.is_empty());
        match ending.filter(|_| !speaks_of_effect) {
            Some(state) => {
                Word::Ended { state, error: most_cautious(errors).map(|error| self.scrubbed(&error)) }
            }
            None => {
                self.scrubber.value(&mut payload);
                self.result = Some(raw(&payload));
                Word::Unusable { media_buy_id: buy.filter(|id| is_plain_text(id)) }
            }
        }
    }

    /// The fingerprint of a payload that is a valid success, or else what is wrong with it.
    fn check_success(&self, payload: &mut Value) -> Result<Digest, String> {
        let echoed = payload["adcp_version"].as_str().and_then(|echo| echo.parse::<Release>().ok());
        let tool = echoed.and_then(|release| release.tool(self.tool.name())).unwrap_or(self.tool);
        let Some(members) = payload.as_object_mut().filter(|members| !members.is_empty()) else {
            return Err("there is no result".into());
        };
        // Without `errors`, only a success arm can match.
        let mut aside: Vec<_> =
            ENVELOPE.iter().chain(&["errors"]).filter_map(|name| members.remove_entry(*name)).collect();
        let had_errors = aside.iter().any(|(name, _)| name == "errors");
        let status = members.get("status").cloned();
        let mut checked = tool.check_response(payload);
        if checked.is_err() && status.as_ref().is_none_or(|status| status == "completed") {
            // Some schemas demand the envelope's `status`, and some forbid it.
            set_status(payload, status.is_none().then(|| "completed".into()));
            checked = tool.check_response(payload).or(checked);
            set_status(payload, status);
        }
        let Some(members) = payload.as_object_mut() else { return Err("there is no result".into()) };
        let fingerprint = Digest(tool.fingerprint(members));
        members.extend(aside.drain(..));
        checked.map_err(|violations| {
            format!(
                "the result is not valid: {}",
                violations.first().map(ToString::to_string).unwrap_or_default()
            )
        })?;
        if had_errors && tool.returns("media_buy_id") {
            return Err("the result also lists errors".into());
        }
        self.cross_check(payload).map(|()| fingerprint).map_err(Into::into)
    }

    /// What a schema cannot say: that the commitment agrees with itself and with the request.
    fn cross_check(&self, result: &Value) -> Result<(), &'static str> {
        let (binding, buy) = (&self.snapshot.binding, &result["media_buy_id"]);
        if self.tool.returns("media_buy_id") && !buy.as_str().is_some_and(is_plain_text) {
            return Err("its media_buy_id is empty, too long or holds a control character");
        }
        if binding.media_buy_id.as_ref().is_some_and(|changed| buy != changed) {
            return Err("it names another media buy than the request");
        }
        if !self.tool.returns("purchase_bindings") {
            return Ok(());
        }
        let proposal = &result["accepted_proposal"];
        if proposal["media_buy_id"] != *buy {
            return Err("its accepted proposal names another media buy");
        }
        let purchases = proposal["commercial_terms"]["purchases"].as_array().map_or(&[][..], Vec::as_slice);
        let bindings = result["purchase_bindings"].as_array().map_or(&[][..], Vec::as_slice);
        let (mut indexes, mut packages) = (HashSet::new(), HashSet::new());
        let binds_one = |it: &'_ Value| {
            json::whole_number(&it["purchase_index"]).is_some_and(|index| {
                let is_its_product = purchases
                    .get(index as usize)
                    .is_some_and(|purchase| purchase["product_id"] == it["product_id"]);
                is_its_product && indexes.insert(index)
            })
        };
        if bindings.len() != purchases.len()
            || !bindings.iter().all(binds_one)
            || !bindings.iter().all(|it| packages.insert(it["package_id"].as_str()))
        {
            return Err("its purchase_bindings do not cover each purchase once");
        }
        // A resume may have changed the purchases, with the owner's consent.
        let requested = binding.products.filter(|_| self.snapshot.op.pauses == 0);
        if requested
            .is_some_and(|digest| digest != products_digest(purchases.iter().map(|it| &it["product_id"])))
        {
            return Err("its purchases are not the request's");
        }
        Ok(())
    }

    fn completed(
        &mut self,
        mut payload: Value,
        fingerprint: Digest,
        media_buy_id: Option<String>,
        native: Option<NativeTask>,
    ) -> Word {
        let artifacts = native.map(|task| task.artifacts).filter(|artifacts| !artifacts.is_null());
        let parts = |artifact: &Value, kind: &str| {
            artifact["parts"].as_array().into_iter().flatten().filter(|part| part.get(kind).is_some()).count()
        };
        let is_plain = |artifact: &Value| {
            let (data, text) = (parts(artifact, "data"), parts(artifact, "text"));
            data <= 1 && text <= 1 && artifact["parts"].as_array().is_none_or(|all| all.len() == data + text)
        };
        let has_extras = artifacts
            .as_ref()
            .and_then(Value::as_array)
            .is_some_and(|all| all.len() > 1 || !all.iter().all(is_plain));
        let commitment = Commitment {
            fingerprint,
            media_buy_id,
            artifacts: artifacts.as_ref().map(|it| Digest(json::digest(it))),
            has_extras,
        };
        let is_revision = self.snapshot.op.is_settled();
        self.artifacts = artifacts.filter(|_| has_extras || is_revision).map(|mut artifacts| {
            redact::by_name(&mut artifacts);
            self.scrubber.value(&mut artifacts);
            artifacts
        });
        let older_status = payload["status"].as_str().filter(|status| *status != "completed");
        self.buy_status = payload["media_buy_status"]
            .as_str()
            .or(older_status)
            .filter(|it| is_plain_text(it))
            .map(Into::into);
        self.scrubber.value(&mut payload);
        self.result = Some(raw(&payload));
        Word::Completed(commitment)
    }

    fn paused(&self, state: State, mut payload: Map<String, Value>, message: Option<String>) -> Word {
        let text = |name: &str| payload.get(name).and_then(Value::as_str).map(str::to_owned);
        let question =
            text("question").or(text("message")).or(message).or(text("reason")).map(|mut question| {
                self.scrubber.text(&mut question);
                question.chars().take(MAX_QUESTION_CHARS).collect()
            });
        payload.retain(|name, _| {
            !["context", "status"].contains(&name.as_str()) && !ENVELOPE.contains(&name.as_str())
        });
        let mut details = (!payload.is_empty())
            .then_some(Value::Object(payload))
            .filter(|it| it.to_string().len() <= MAX_DETAILS_BYTES);
        if let Some(details) = &mut details {
            redact::by_name(details);
            self.scrubber.value(details);
        }
        Word::Paused { state, question, details }
    }

    fn scrubbed(&self, error: &AdcpError) -> AdcpError {
        let mut value = error.to_value();
        redact::by_name(&mut value);
        self.scrubber.value(&mut value);
        serde_json::from_value(value).unwrap_or_else(|_| AdcpError::new(error.code(), ""))
    }
}

fn into_object(value: Value) -> Option<Map<String, Value>> {
    if let Value::Object(members) = value { Some(members) } else { None }
}

fn is_empty_error(name: &str, value: &Value) -> bool {
    matches!(name, "errors" | "error" | "adcp_error")
        && (value.is_null() || value.as_array().is_some_and(Vec::is_empty))
}

fn set_status(payload: &mut Value, status: Option<Value>) {
    match (payload.as_object_mut(), status) {
        (Some(members), Some(status)) => drop(members.insert("status".into(), status)),
        (Some(members), None) => drop(members.remove("status")),
        (None, _) => {}
    }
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
