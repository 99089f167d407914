//! Reading an operation's document as release 0.1.0 stored it, for the upgrade.

use adcp_ledger_protocol::AdcpError;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Agenda, Dispute, Doubt, Holds, Intent, Lease, Open, Operation, Pause, Phase, Progress, Questions, Resend,
    Settlement, State, Uncertain,
};
use crate::rules::{
    ids::{Digest, MediaBuyId, SellerTaskId},
    line::Place,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    state: State,
    created_at: Timestamp,
    send_before: Timestamp,
    held: bool,
    attempts: u32,
    unaccounted: Vec<u32>,
    lease: Option<Lease>,
    first_sent_at: Option<Timestamp>,
    resend_until: Option<Timestamp>,
    resend: Resend,
    refused_as: Option<State>,
    error: Option<AdcpError>,
    trouble: Option<String>,
    seller_task_id: Option<SellerTaskId>,
    observed_at: Option<Timestamp>,
    epoch: u32,
    obstacle: Option<super::Reason>,
    doubt_since: Option<Timestamp>,
    review_at: Option<Timestamp>,
    in_review: bool,
    named_buy: Option<MediaBuyId>,
    claimed_effect: bool,
    claimed_buys: Vec<MediaBuyId>,
    lead: Option<String>,
    pauses: u32,
    pause: Option<Value>,
    settlement: Option<Value>,
    disputed: bool,
    rivals: Vec<Digest>,
    errands: Questions,
    next_try: Option<Timestamp>,
    tries: u32,
    idle_entries: u32,
}

impl Operation {
    /// The operation in a document of format 1, which knew too little of its `intent`.
    pub fn from_format_1(document: &str, intent: Intent, now: Timestamp) -> serde_json::Result<Self> {
        let old: Document = serde_json::from_str(document)?;
        // A pause and a settlement now carry the state that was stored beside them.
        let with_state = |mut part: Value| {
            part["state"] = old.state.as_str().into();
            part
        };
        let pause: Option<Pause> = old.pause.map(with_state).map(serde_json::from_value).transpose()?;
        let winner: Option<Settlement> =
            old.settlement.map(with_state).map(serde_json::from_value).transpose()?;
        let progress = match (old.state, pause) {
            (_, Some(pause)) => Progress::Paused(pause),
            (State::Staged, _) => Progress::Unsent,
            (State::Dispatching | State::DispatchUncertain, _) => Progress::Uncertain(Uncertain {
                // That release allowed resends that nobody had looked for.
                resend: old.resend.max(if intent.adds() {
                    Resend::AfterReadbackOrOnTrust
                } else {
                    Resend::Allowed
                }),
                first_sent_at: old.first_sent_at,
                resend_until: old.resend_until,
                listed_by: Some(now),
                refused_as: old.refused_as,
                half_refused: None,
            }),
            (State::Submitted, _) => Progress::Submitted,
            (State::Working, _) => Progress::Working,
            _ => Progress::Over,
        };
        let recent =
            old.doubt_since.zip(old.review_at).map(|(since, review_at)| Doubt::Recent { since, review_at });
        let open = Open {
            progress,
            holds: Holds { dispatch: old.held, ..Holds::default() },
            unaccounted: old.unaccounted,
            lease: old.lease,
            observed_at: old.observed_at,
            named_buy: old.named_buy,
            claimed_effect: old.claimed_effect,
            obstacle: old.obstacle,
            doubt: if old.in_review { Some(Doubt::InReview) } else { recent },
            lead: old.lead,
            last_error: old.trouble,
            ..Open::default()
        };
        // Closing a dispute used to free the key, and it may have been bought under since.
        let frees_key = !old.disputed && !old.rivals.is_empty();
        let dispute = Dispute { is_open: old.disputed, rivals: old.rivals, frees_key };
        let mut op = Self {
            attempts: old.attempts,
            pauses: old.pauses,
            seller_task_id: old.seller_task_id,
            error: old.error,
            claimed_buys: old.claimed_buys,
            agenda: Agenda {
                epoch: old.epoch,
                ask: old.errands,
                next_try: old.next_try,
                tries: old.tries,
                idle_entries: old.idle_entries,
            },
            ..Self::new(intent, open, old.send_before, old.created_at)
        };
        if let Some(winner) = winner {
            op.phase = Phase::Settled(Settlement { dispute, ..winner });
        } else if intent.changes_a_buy() && !old.held {
            op.place = Some(Place { number: old.created_at.as_microsecond(), blocks: !old.in_review });
        }
        Ok(op)
    }
}
