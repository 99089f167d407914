//! An operation as users see it: in the library, the API, the CLI and events.

use std::sync::Arc;

use adcp_ledger_protocol::{AdcpError, client::Transport};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use utoipa::ToSchema;

use crate::rules::{
    ids::MediaBuyId,
    json::raw,
    machine::{Pause, Reason, Resume, Source, State},
    snapshot::{RefusedCallbacks, Snapshot},
};

use crate::rules::money::Money;

/// One write and what is known of it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Operation)]
#[non_exhaustive]
pub struct OperationView {
    /// The caller's id for it.
    pub id: String,
    /// Whose it is.
    pub tenant: String,
    /// The principal that staged it, and owns its pauses.
    pub principal: String,
    /// The seller's id.
    pub seller: String,
    /// The request's AdCP account reference.
    #[schema(value_type = Option<Object>)]
    pub account: Option<Value>,
    /// The AdCP tool.
    pub tool: String,
    /// The business intent that it serves.
    pub natural_key: String,
    /// The request's `purchase_order_ref` or `po_number`.
    pub purchase_order_ref: Option<String>,
    /// What it adds: what the seller confirmed, or until then what was asked. Null if that is unknown.
    #[serde(default)]
    pub commitment: Option<Money>,
    /// What it holds against the limits: with any second buy, and absent if nothing, as after a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counted: Option<Money>,
    /// Where it stands. A newer release may add states.
    #[schema(value_type = State)]
    pub state: String,
    /// Why it has not settled and what to do, for a person.
    pub reason: Option<String>,
    /// The same as a stable code.
    pub reason_code: Option<Reason>,
    /// The operation that it waits for, if that is the reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<String>,
    /// Whether it is open and the seller has provably not executed it, so that it can be canceled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unsent: bool,
    /// `pause` or `cancel`, if that is to be done to its media buy as soon as the buy exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub pending_stop: Option<crate::Stop>,
    /// Whether the state is final.
    pub settled: bool,
    /// Whether the seller has contradicted the outcome in a way that may involve money.
    pub disputed: bool,
    /// Names what the seller has said in an open dispute. Pass it to `resolve`, which refuses it once there is more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dispute_evidence: Option<String>,
    /// How many attempts have been recorded.
    pub attempts: u32,
    /// When a worker next looks at it.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_due_at: Option<Timestamp>,
    /// The seller's polling handle.
    pub seller_task_id: Option<String>,
    /// The media buy that it created or changes.
    pub media_buy_id: Option<String>,
    /// Other media buys that the seller has named for this write.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_media_buy_ids: Vec<String>,
    /// The seller's current question.
    pub pause: Option<PauseView>,
    /// The frozen request without its secrets. Only when one operation is fetched.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub request: Option<Value>,
    /// The request exactly as it will be sent, secrets and all. Only in the reply to staging with `hold`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub frozen_request: Option<Arc<RawValue>>,
    /// The winner's payload. A completed purchase always has `media_buy_id` in it.
    #[schema(value_type = Option<Object>)]
    pub result: Option<Arc<RawValue>>,
    /// The latest content for the same commitment, as `{result, artifacts}`, where it says more than `result`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub latest: Option<Arc<RawValue>>,
    /// The error that settled it, or else the seller's last. `CALL_FAILED` is ours, for a call that brought no answer.
    #[schema(value_type = Option<Object>)]
    pub error: Option<AdcpError>,
    /// Who supplied the outcome.
    pub source: Option<Source>,
    /// What identifies the outcome across channels, as hex.
    pub fingerprint: Option<String>,
    /// Callbacks refused for this operation. Only when one operation is fetched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_callbacks: Vec<RefusedCallbacks>,
    /// Nothing is sent after this.
    #[schema(value_type = String, format = DateTime)]
    pub send_before: Timestamp,
    /// When it was staged.
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// When it settled.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub settled_at: Option<Timestamp>,
    /// Why its sealed data, such as its result, cannot be read and is left out. Only in a list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unreadable: Option<String>,
}

impl OperationView {
    /// Whether it is in this state.
    pub fn is(&self, state: State) -> bool {
        self.state == state.as_str()
    }
}

/// A pause. Its resume token is never shown here: the owner fetches that.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Pause)]
#[non_exhaustive]
pub struct PauseView {
    /// Counts the operation's pauses from 1.
    pub generation: u32,
    /// The seller's words.
    pub question: Option<String>,
    /// The seller's structured prompt.
    #[schema(value_type = Option<Object>)]
    pub details: Option<Value>,
    /// Whether an answer can be given now.
    pub resumable: bool,
    /// Why not, if not.
    pub reason: Option<String>,
    /// When it stops being resumable.
    #[schema(value_type = String, format = DateTime)]
    pub expires_at: Timestamp,
}

impl Snapshot {
    pub(crate) fn view(&self) -> OperationView {
        let (binding, op) = (&self.binding, &self.op);
        let winner = op.settlement();
        let reason = op.reason().filter(|_| self.newer_state.is_none());
        let open = op.open();
        let waiting_for = open
            .and_then(|open| open.waits_for.as_ref())
            .filter(|_| reason == open.and_then(|it| it.obstacle));
        let advice = |reason: Reason| match (waiting_for, open.and_then(|open| open.lead.as_ref())) {
            (Some(other), _) => format!("{} That is operation {other}.", reason.advice()),
            (None, Some(lead)) => format!("{} Lead: {lead}", reason.advice()),
            (None, None) => reason.advice().into(),
        };
        // A reviewer's word, or a pruned result, is still a result: it names the buy.
        let bare = || raw(&self.media_buy_id().map_or(json!({}), |id| json!({ "media_buy_id": id })));
        OperationView {
            id: binding.id.to_string(),
            tenant: binding.tenant.clone(),
            principal: binding.principal.clone(),
            seller: binding.seller.clone(),
            account: binding.account().cloned(),
            tool: binding.tool.clone(),
            natural_key: binding.natural_key.to_string(),
            purchase_order_ref: binding.purchase_order_ref.clone(),
            commitment: op.commitment.figure(),
            counted: op.counted(),
            state: self.newer_state.clone().unwrap_or_else(|| op.shown_state().as_str().into()),
            reason: reason.map(advice),
            reason_code: reason,
            unsent: open.is_some_and(|open| open.is_unsent()) && self.newer_state.is_none(),
            pending_stop: open.and(op.wanted_stop).map(|wanted| wanted.stop),
            settled: op.is_settled(),
            waiting_for: waiting_for.map(ToString::to_string),
            disputed: op.is_disputed(),
            dispute_evidence: winner.filter(|it| it.dispute.is_open).map(|it| it.dispute.evidence()),
            attempts: op.attempts,
            next_due_at: op.due_at().filter(|_| !op.is_settled()),
            seller_task_id: op.seller_task_id.as_ref().map(ToString::to_string),
            media_buy_id: self.media_buy_id().map(MediaBuyId::to_string),
            other_media_buy_ids: op
                .claimed_buys
                .iter()
                .filter(|buy| Some(*buy) != self.media_buy_id())
                .map(MediaBuyId::to_string)
                .collect(),
            pause: op.pause().map(|pause| self.pause_view(pause)),
            request: None,
            frozen_request: None,
            result: self.result.clone().or_else(|| (op.state() == State::Completed).then(bare)),
            latest: self.latest.clone(),
            error: op
                .error
                .clone()
                .or_else(|| Some(AdcpError::new("CALL_FAILED", open?.last_error.as_ref()?))),
            source: winner.map(|winner| winner.source),
            fingerprint: winner.map(|winner| winner.fingerprint.to_string()),
            refused_callbacks: Vec::new(),
            send_before: op.send_before,
            created_at: op.created_at,
            settled_at: winner.map(|winner| winner.at),
            unreadable: None,
        }
    }

    /// The view of one operation that was fetched on its own.
    pub(crate) fn full_view(&self) -> OperationView {
        let request = self.request.as_ref().map(|request| self.redacted(request));
        OperationView { request, refused_callbacks: self.refusals.clone(), ..self.view() }
    }

    fn pause_view(&self, pause: &Pause) -> PauseView {
        let reason = match pause.resume {
            Resume::Awaited => None,
            Resume::Impossible if self.binding.transport == Transport::Mcp => {
                Some("MCP has no way to resume a pause.")
            }
            Resume::Impossible => Some("The seller paused without an open A2A Task id and context id."),
            Resume::Expired => Some("The pause outlasted pause_ttl."),
            Resume::Stored | Resume::Sent => Some("The pause has been answered."),
        };
        PauseView {
            generation: pause.generation,
            question: pause.question.clone(),
            details: pause.details.clone(),
            resumable: reason.is_none(),
            reason: reason.map(Into::into),
            expires_at: pause.expires_at,
        }
    }
}
