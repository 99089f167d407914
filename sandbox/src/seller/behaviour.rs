//! The names of the things that the seller can act out.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! behaviours {
    ($($variant:ident $name:literal $purchases:literal $meaning:literal,)*) => {
        /// What the seller does with a write.
        ///
        /// A request names one before the first `-` of its order reference: `purchase_order_ref`, else
        /// `po_number`, else `context.sandbox`.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Behaviour {
            $(#[doc = $meaning] #[serde(rename = $name)] $variant,)*
        }

        impl Behaviour {
            /// Every behaviour, in the order of the documentation.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The prefix that chooses it.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            /// What it does, in one line.
            pub fn meaning(self) -> &'static str {
                [$($meaning),*][self as usize]
            }

            /// How many buys an order ends with when its buyer does all that is safe: over A2A, resuming
            /// each pause once, and resending only after a lost reply or a passing refusal.
            pub fn purchases(self) -> usize {
                [$($purchases),*][self as usize]
            }

            /// The behaviour that an order reference names.
            pub fn of(order_ref: &str) -> Option<Self> {
                match order_ref.split('-').next()? {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

behaviours! {
    Sync "sync" 1 "Completes in the reply.",
    Async "async" 1 "Submitted; completes and calls back.",
    Silent "silent" 1 "Submitted; completes and never calls back.",
    Manual "manual" 0 "Submitted; stays open until told to finish.",
    Fail "fail" 0 "Submitted; fails with `POLICY_VIOLATION` and calls back.",
    Reject "reject" 0 "Refuses in the reply with `BUDGET_TOO_LOW`.",
    TaskCanceled "task_canceled" 0 "Submitted; is canceled, with no result.",
    TaskRejected "task_rejected" 0 "Submitted; is rejected, with no result.",
    Slow "slow" 1 "Books, and replies after the delay; a resend meanwhile is in flight.",
    Hang "hang" 1 "Neither books nor answers the first call.",
    Drop "drop" 1 "Closes the connection of the first call before booking.",
    LostReply "lost_reply" 1 "Books and loses the reply; a resend is replayed.",
    LostAsync "lost_async" 1 "Like `async`, but loses the `submitted` reply.",
    Forget "forget" 2 "Books, loses the reply and forgets the key, so a resend buys again.",
    RateLimit "rate_limit" 1 "Answers the first call with `RATE_LIMITED` and `retry_after`.",
    ResendInFlight "resend_in_flight" 1 "Loses the reply, fails resends with `IDEMPOTENCY_IN_FLIGHT` in `errors[]`, then completes and calls back.",
    ResendRateLimited "resend_rate_limited" 1 "Like `resend_in_flight`, with `RATE_LIMITED`.",
    ResendUnavailable "resend_unavailable" 1 "Like `resend_in_flight`, with `SERVICE_UNAVAILABLE`.",
    ResendUnauthorized "resend_unauthorized" 1 "Books, loses the reply, and answers resends with 401.",
    ResendInvalid "resend_invalid" 1 "Books, loses the reply, and answers resends with `INVALID_REQUEST`.",
    ForgetSession "forget_session" 1 "Forgets every MCP session as the first call arrives.",
    Redirect "redirect" 0 "Redirects the write to `/elsewhere`.",
    Http503 "http_503" 1 "Answers the first call with HTTP 503, before booking.",
    Http429 "http_429" 1 "Answers the first call with HTTP 429 and `Retry-After`.",
    BookThenRefuse "book_then_refuse" 1 "Books, then refuses with `CREATIVE_REJECTED`.",
    Unconfirmed "unconfirmed" 1 "Lists the buy with `confirmed_at: null` and answers `pending_approval`; confirms or rejects it when told to finish.",
    Provisional "provisional" 1 "Like `unconfirmed`, but answers with a whole result whose `confirmed_at` is null.",
    Overbook "overbook" 1 "Books and confirms twice the budget that was asked.",
    Advisory "advisory" 1 "Completes, with an advisory `UNSUPPORTED_FEATURE` in `errors[]`.",
    Ignored "ignored" 1 "Says that a change is completed, and does not make it.",
    Deferred "deferred" 1 "Answers a change with `implementation_date: null`, and makes it when told to finish.",
    LostManual "lost_manual" 0 "Like `manual`, but loses the `submitted` reply.",
    Garble "garble" 1 "Books, then reports `VALIDATION_ERROR` about its own response. A resend buys again.",
    Unavailable "unavailable" 1 "Books, then reports `SERVICE_UNAVAILABLE`. A resend buys again.",
    InternalError "internal_error" 1 "Submitted; books, then fails the task with `INTERNAL_ERROR`.",
    DoubleBook "double_book" 2 "Submitted; books twice and calls back for each, the second under another task id.",
    BadCommitment "bad_commitment" 1 "Books, and returns a valid commitment whose bindings name other products.",
    StatusCanceled "status_canceled" 1 "Books, and puts the buy's status, `canceled`, in `status`, as AdCP 3.0 does.",
    StatusPending "status_pending" 1 "Like `status_canceled`, with `pending_creatives`.",
    EarlyCallback "early_callback" 1 "Completes and calls back before its `submitted` reply.",
    BadSignature "bad_signature" 1 "Like `async`, but signs other bytes than it sends.",
    NoTaskId "no_task_id" 1 "Like `async`, but the reply has no task id.",
    NoResult "no_result" 1 "Like `silent`, but polls say `completed` with no result.",
    FailReworded "fail_reworded" 0 "Like `fail`, worded as `{code}` and `{errors}` in two callbacks and as `error` in polls.",
    FloatRevision "float_revision" 1 "Like `async`, calling back with `revision: 1.0` and again with `1`.",
    OtherTaskId "other_task_id" 1 "Like `async`, but the callback names another task.",
    NoOperationId "no_operation_id" 1 "Like `async`, calling back three times with no `operation_id` and a new delivery key each try.",
    StaleWorking "stale_working" 0 "Submitted; calls back `input-required`, then an older `working`.",
    Stall "stall" 0 "Says `input-required` inside a completed A2A Task, which cannot be resumed.",
    Pause "pause" 1 "Pauses for input once.",
    Pause2 "pause2" 1 "Pauses for input twice.",
    Pause5 "pause5" 1 "Pauses for input five times.",
    AuthRequired "auth_required" 1 "Pauses once with `auth-required`.",
    LostResume "lost_resume" 1 "Like `pause`, but loses the reply to the resume.",
    LostResume2 "lost_resume2" 1 "Like `pause2`, but loses the reply to the first resume.",
    DropResume "drop_resume" 0 "Like `pause`, but closes the connection of the first resume and stays paused.",
    OpenTask "open_task" 1 "Returns a working A2A Task, which then completes.",
    LateArtifact "late_artifact" 1 "Like `open_task`, but its only push lacks an artifact that `GetTask` has.",
    LateArtifactPushed "late_artifact_pushed" 1 "Like `open_task`; after the delay it appends an artifact and pushes again.",
    CancelRace "cancel_race" 0 "Like `open_task`, but pushes `completed` for a Task that was canceled.",
}

impl Behaviour {
    /// An order reference that chooses this behaviour, such as `async-7`.
    pub fn order(self, suffix: impl fmt::Display) -> String {
        format!("{self}-{suffix}")
    }

    /// How many times it pauses.
    pub fn pauses(self) -> u8 {
        match self {
            Self::Pause | Self::AuthRequired | Self::LostResume | Self::DropResume => 1,
            Self::Pause2 | Self::LostResume2 => 2,
            Self::Pause5 => 5,
            _ => 0,
        }
    }

    /// Whether its buy is listed before anyone has approved it.
    pub fn awaits_approval(self) -> bool {
        matches!(self, Self::Unconfirmed | Self::Provisional)
    }

    /// Whether it leaves an A2A Task open. Over MCP a pause cannot be resumed, and the rest become AdCP tasks.
    pub fn needs_a2a(self) -> bool {
        self.pauses() > 0
            || matches!(
                self,
                Self::OpenTask | Self::LateArtifact | Self::LateArtifactPushed | Self::CancelRace
            )
    }

    /// An endless weighted choice that the same seed always repeats. It is empty if no weight is positive.
    ///
    /// ```
    /// # use adcp_ledger_sandbox::Behaviour;
    /// let mix = Behaviour::mix(7, &[(Behaviour::Async, 97), (Behaviour::LostReply, 3)]);
    /// let orders: Vec<String> = mix.zip(0..100).map(|(behaviour, n)| behaviour.order(n)).collect();
    /// ```
    pub fn mix(seed: u64, weights: &[(Self, u32)]) -> impl Iterator<Item = Self> + use<> {
        use rand::{SeedableRng, rngs::StdRng, seq::IndexedRandom};
        let (mut random, weights) = (StdRng::seed_from_u64(seed), weights.to_vec());
        std::iter::from_fn(move || Some(weights.choose_weighted(&mut random, |choice| choice.1).ok()?.0))
    }
}

impl fmt::Display for Behaviour {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
