//! What a payload says: an open status, a pause, a valid commitment, an error, or nothing usable.

use std::{collections::HashSet, sync::Arc};

use adcp_ledger_protocol::{
    AdcpError, NativeTask, TaskStatus, Tool, Version,
    dialect::{self, Blemish},
    json,
};
use serde_json::{Map, Value, value::RawValue};

use super::{Told, errors_in, most_cautious};
use crate::rules::{
    binding::products_digest,
    ids::{Digest, MediaBuyId, is_plain_text},
    json::raw,
    machine::{Commitment, Intent, State, Stop, Word},
    media_buy::{Facts, LIVE},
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
const MAX_BLEMISHES_NOTED: usize = 5;
const MAX_DETAILS_BYTES: usize = 16 << 10;

/// One message being read for one operation.
pub(super) struct Reader<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) tool: &'static Tool,
    pub(super) scrubber: Scrubber,
    pub(super) detail: Option<String>,
    pub(super) blemishes: Vec<Blemish>,
    pub(super) result: Option<Arc<RawValue>>,
    pub(super) artifacts: Option<Value>,
    pub(super) facts: Facts,
    /// Whether it is the reply to an attempt, and not a word about a task.
    pub(super) is_reply: bool,
}

impl Reader<'_> {
    /// Where the label and the payload disagree, the payload decides.
    pub(super) fn word(&mut self, mut told: Told) -> Word {
        let mut payload = told.payload.take().unwrap_or_default();
        payload.retain(|name, value| !ECHOES.contains(&name.as_str()) && !is_empty_error(name, value));
        let is_purchase = self.snapshot.op.intent == Intent::Purchase;
        let named =
            payload.get("media_buy_id").filter(|id| id.is_string() && self.tool.returns("media_buy_id"));
        let (names_a_buy, buy) = (named.is_some(), named.and_then(MediaBuyId::read));
        if told.is_approved {
            return buy.map_or(Word::Irrelevant, Word::Approved);
        }
        let stated = stated_status(&payload, names_a_buy);
        if let Some(word) = buy.as_ref().and_then(|buy| self.before_commitment(buy, &payload, stated, &told))
        {
            return word;
        }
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
                Ok(fingerprint) => {
                    return match buy.clone().filter(|_| self.awaits_approval(&payload)) {
                        Some(buy) => Word::Unconfirmed(buy),
                        None => self.completed(payload, fingerprint, buy, told.native),
                    };
                }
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
        // Whatever else it says, a payload that says `completed` or names the buy may have had an effect.
        let speaks_of_effect = names_a_buy || (stated == Some(TaskStatus::Completed) && errors.is_empty());
        let says_completed = stated == Some(TaskStatus::Completed);
        let error = most_cautious(errors).map(|error| self.scrubbed(&error));
        match (ending, error) {
            // A change's task that is over names its buy as a matter of course.
            (Some(state), error) if !is_purchase && !self.is_reply && !says_completed => {
                Word::Ended { state, error }
            }
            (Some(_), Some(error))
                if self.is_reply && (speaks_of_effect || says_completed) && !(is_purchase && names_a_buy) =>
            {
                Word::Equivocal(error)
            }
            (Some(state), error) if !speaks_of_effect && !says_completed => Word::Ended { state, error },
            _ => {
                self.scrubber.value(&mut payload);
                self.result = Some(raw(&payload));
                Word::Unusable { media_buy_id: buy }
            }
        }
    }

    /// What a payload says that names a buy to which the seller has not committed: that it is deciding, or has said no.
    fn before_commitment(
        &self,
        buy: &MediaBuyId,
        payload: &Map<String, Value>,
        stated: Option<TaskStatus>,
        told: &Told,
    ) -> Option<Word> {
        let text = |name: &str| payload.get(name).and_then(Value::as_str);
        let statuses = [told.label.map(TaskStatus::as_str), text("status"), text("media_buy_status")];
        let is_unconfirmed = text("confirmed_at").is_none();
        if self.snapshot.op.intent == Intent::Purchase
            && is_unconfirmed
            && statuses.contains(&Some("rejected"))
        {
            let own =
                told.errors.first().cloned().or_else(|| AdcpError::parse(payload.get("errors")?.get(0)?));
            let words =
                text("rejection_reason").or(text("reason")).or(text("message")).or(told.message.as_deref());
            let error = own.unwrap_or_else(|| {
                AdcpError::new("MEDIA_BUY_REJECTED", words.unwrap_or("The seller rejected it."))
            });
            return Some(Word::Ended { state: State::Rejected, error: Some(self.scrubbed(&error)) });
        }
        let is_pending =
            stated == Some(TaskStatus::Submitted) || text("media_buy_status") == Some("pending_approval");
        let has_ended = told.label.is_some_and(|label| label.is_terminal() && label != TaskStatus::Completed);
        // A change that is merely queued names its buy too, and is followed by its task.
        let is_about_the_buy = self.snapshot.op.intent == Intent::Purchase
            || told.task_id.is_none() && !payload.contains_key("task_id");
        (is_pending && !has_ended && is_about_the_buy).then(|| Word::Unconfirmed(buy.clone()))
    }

    /// Whether a valid result says, by a null, that the seller has yet to approve it.
    fn awaits_approval(&self, result: &Value) -> bool {
        let is_null = |name| result.get(name).is_some_and(Value::is_null);
        let status = buy_status(result);
        match self.snapshot.op.intent {
            Intent::Purchase => is_null("confirmed_at") && status != Some("active"),
            Intent::Stop { .. } if matches!(status, Some("paused" | "canceled")) => false,
            _ => is_null("implementation_date"),
        }
    }

    /// The fingerprint of a payload that is a valid success, or else what is wrong with it.
    fn check_success(&mut self, payload: &mut Value) -> Result<Digest, String> {
        let echoed = payload["adcp_version"].as_str().and_then(|echo| echo.parse::<Version>().ok());
        let tool = echoed.and_then(|echo| echo.release.tool(self.tool.name())).unwrap_or(self.tool);
        let Some(members) = payload.as_object_mut().filter(|members| !members.is_empty()) else {
            return Err("there is no result".into());
        };
        // Without `errors`, only a success arm can match.
        let mut aside: Vec<_> =
            ENVELOPE.iter().chain(&["errors"]).filter_map(|name| members.remove_entry(*name)).collect();
        let had_errors = aside.iter().any(|(name, _)| name == "errors");
        let checked = dialect::conform(tool, payload).map(|blemishes| self.blemishes.extend(blemishes));
        let Some(members) = payload.as_object_mut() else { return Err("there is no result".into()) };
        let fingerprint = Digest(tool.fingerprint(members));
        members.extend(aside.drain(..));
        checked.map_err(|violations| {
            format!(
                "the result is not valid: {}",
                violations.first().map(ToString::to_string).unwrap_or_default()
            )
        })?;
        // Errors beside a success are advice, if the seller says in so many words that it is one.
        if had_errors && tool.returns("media_buy_id") && payload["status"] != "completed" {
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
        if binding.media_buy_id.as_ref().is_some_and(|changed| buy != changed.as_str()) {
            return Err("it names another media buy than the request");
        }
        let is_ignored = match (binding.stops, buy_status(result)) {
            (Some(Stop::Cancel), Some(status)) => LIVE.contains(&status),
            (Some(Stop::Pause), status) => status == Some("active"),
            (None, status) => self.snapshot.op.intent.resumes() && status == Some("paused"),
            _ => false,
        };
        if is_ignored && !self.awaits_approval(result) {
            return Err("the media buy's status in it is not what the request asked for");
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
        media_buy_id: Option<MediaBuyId>,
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
            is_amendment: payload["accepted_proposal"]["proposal_kind"]
                .as_str()
                .is_some_and(|kind| kind != "new_media_buy"),
            artifacts: artifacts.as_ref().map(|it| Digest(json::digest(it))),
            has_extras,
        };
        let is_revision = self.snapshot.op.is_settled();
        self.artifacts = artifacts.filter(|_| has_extras || is_revision).map(|mut artifacts| {
            redact::by_name(&mut artifacts);
            self.scrubber.value(&mut artifacts);
            artifacts
        });
        self.blemishes.dedup_by(|next, first| match (first, next) {
            (Blemish::Nulls(total), Blemish::Nulls(more)) => {
                *total += *more;
                true
            }
            _ => false,
        });
        let noted = self.blemishes.iter().take(MAX_BLEMISHES_NOTED).map(ToString::to_string);
        self.detail =
            noted.reduce(|all, next| format!("{all}; {next}")).map(|all| format!("set aside: {all}"));
        self.facts = Facts::of_result(&payload);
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

/// The status that a result gives its media buy. The older tools put it where the newer put the task's.
fn buy_status(result: &Value) -> Option<&str> {
    result["media_buy_status"].as_str().or(result["status"].as_str())
}

/// The task status in a payload. The older tools put their resource's own status in the same member.
fn stated_status(payload: &Map<String, Value>, names_a_buy: bool) -> Option<TaskStatus> {
    let status = payload.get("status")?.as_str()?;
    let is_the_resources = match status {
        "canceled" => names_a_buy,
        "rejected" => names_a_buy || payload.contains_key("rights_id"),
        "pending_approval" => payload.contains_key("rights_id"),
        _ => false,
    };
    let has_errors = payload.contains_key("errors") || payload.contains_key("adcp_error");
    TaskStatus::parse(status).filter(|_| !is_the_resources || has_errors)
}

fn is_empty_error(name: &str, value: &Value) -> bool {
    matches!(name, "errors" | "error" | "adcp_error")
        && (value.is_null() || value.as_array().is_some_and(Vec::is_empty))
}
