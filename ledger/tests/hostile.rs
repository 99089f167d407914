//! Arbitrary inputs in arbitrary order. Whatever a seller says, these invariants hold.

use std::{collections::HashSet, time::Duration};

use adcp_ledger_core::{
    protocol::{AdcpError, Replay, TaskStatus},
    rules::ids::{Digest, LeaseId, MediaBuyId},
    rules::machine::{
        Action, Around, Begin, Channel, Commitment, Decision, EventKind, Finding, Holds, Input, Intent, Keep,
        Native, Observation, Open, Operation, Policy, Progress, Purpose, Readback, Reason, Resend,
        Resolution, Resume, Shown, Silence, Staging, Standing, State, Stop, Values, Verdict, Word, Work,
    },
};
use jiff::Timestamp;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use serde_json::json;

const START: Timestamp = Timestamp::constant(1_000_000, 0);
const WINDOW: Duration = Duration::from_secs(3600);
const CODES: &[&str] = &[
    "BUDGET_TOO_LOW",
    "RATE_LIMITED",
    "AUTH_MISSING",
    "IDEMPOTENCY_IN_FLIGHT",
    "X_VENDOR",
    "SERVICE_UNAVAILABLE",
    "INTERNAL_ERROR",
];

fn policy(serializes_terminal_writes: bool) -> Policy {
    Policy {
        credential: adcp_ledger_core::rules::machine::CredentialMark::NONE,
        lease: Duration::from_secs(30),
        timeout: Duration::from_secs(60),
        poll_interval: Duration::from_secs(30),
        resend_window: None,
        review_after: Duration::from_secs(3600),
        pause_ttl: Duration::from_secs(7200),
        serializes_terminal_writes,
        trust_replay: false,
    }
}

fn decide(op: &Operation, input: &Input, policy: &Policy, now: Timestamp) -> Decision {
    adcp_ledger_core::rules::machine::decide(op, &Around::default(), input, policy, now)
}

fn lease() -> impl Strategy<Value = LeaseId> {
    (0..2u64).prop_map(LeaseId)
}

fn name<T: for<'a> From<&'a str> + std::fmt::Debug>() -> impl Strategy<Value = T> {
    select(&["a", "a", "a", "b"][..]).prop_map(|name| T::from(name))
}

fn word() -> impl Strategy<Value = Word> {
    use {Silence::*, State::*};
    let digest = || (0..2u8).prop_map(|byte| Digest([byte; 32]));
    let wait = || option::weighted(0.2, 1..4000u64);
    let error = (select(CODES), wait())
        .prop_map(|(code, wait)| AdcpError::parse(&json!({"code": code, "retry_after": wait})).unwrap());
    let silence = select(&[NotSent, Unauthenticated, TurnedAway, Lost, Gateway, Broken][..]);
    prop_oneof![
        3 => select(&[Submitted, Working][..]).prop_map(Word::Open),
        3 => (select(&[InputRequired, AuthRequired][..]), option::of(name()))
            .prop_map(|(state, question)| Word::Paused { state, question, details: None }),
        1 => (digest(), name(), option::of(digest()), any::<bool>()).prop_map(|(fingerprint, buy, artifacts, has_extras)| {
            Word::Completed(Commitment { fingerprint, media_buy_id: Some(buy), artifacts, has_extras, is_amendment: false })
        }),
        3 => (select(&[Failed, Rejected, Canceled][..]), option::weighted(0.8, error))
            .prop_map(|(state, error)| Word::Ended { state, error }),
        1 => option::of(name()).prop_map(|media_buy_id| Word::Unusable { media_buy_id }),
        1 => Just(Word::Irrelevant),
        1 => name().prop_map(Word::Unconfirmed),
        1 => Just(Word::Equivocal(AdcpError::new("INVALID_STATE", ""))),
        4 => (silence, wait())
            .prop_map(|(silence, wait)| Word::Silent { silence, retry_after: wait.map(Duration::from_secs) }),
    ]
}

/// Attempts and epochs count back from the current one until [`aimed`] fills them in.
fn observation() -> impl Strategy<Value = Observation> {
    use TaskStatus::*;
    let channel = prop_oneof![
        (0..2u32).prop_map(|attempt| Channel::Reply { attempt }),
        lease().prop_map(|lease| Channel::Resume { lease }),
        any::<bool>().prop_map(|addressed| Channel::Callback { addressed }),
        Just(Channel::Push),
        (0..2u32).prop_map(|epoch| Channel::Poll { epoch }),
        (0..2u32).prop_map(|epoch| Channel::GetTask { epoch }),
    ];
    let state = select(&[Working, InputRequired, InputRequired, Completed, Failed, Unknown][..]);
    let native = (name(), option::weighted(0.9, name()), state, option::of(0..3u64), 0..3u8).prop_map(
        |(task_id, context_id, state, revision, status)| Native {
            task_id,
            context_id,
            state,
            revision,
            status: Digest([status; 32]),
        },
    );
    let at = option::of((0..3i64).prop_map(|second| Timestamp::constant(second, 0)));
    (channel, word(), option::weighted(0.3, name()), at, any::<bool>(), option::of(native)).prop_map(
        |(channel, word, task_id, at, replayed, native)| Observation {
            channel,
            word,
            task_id,
            at,
            replayed,
            native,
        },
    )
}

fn finding() -> impl Strategy<Value = Finding> {
    use Standing::*;
    let standing = select(&[Bought, Bought, MayAwaitApproval, Unconfirmed, Rejected][..]);
    let values = select(&[Values::NoneAsked, Values::Shown, Values::Unknown, Values::Differ][..]);
    prop_oneof![
        1 => vec((name::<MediaBuyId>(), standing), 1..3).prop_map(Finding::Found),
        3 => Just(Finding::Nothing),
        1 => name().prop_map(Finding::Lead),
        2 => (values, any::<bool>(), option::of(1..3u64)).prop_map(|(values, is_running, revision)| {
            Finding::Shown(Shown { media_buy_id: "a".into(), values, is_running, revision })
        }),
        2 => select(vec![Finding::Failed, Finding::Impossible]),
    ]
}

fn input() -> impl Strategy<Value = Input> {
    use Reason::*;
    let replay =
        select(vec![Replay::Window(WINDOW), Replay::Window(WINDOW), Replay::Unsupported, Replay::Undeclared]);
    let action = prop_oneof![
        3 => select(vec![
            Action::Release { by_operator: true, token: None },
            Action::Check,
            Action::Cancel { by_operator: true },
            Action::Restored,
            Action::Approve,
            Action::Decline,
            Action::Stop(Stop::Pause),
        ]),
        6 => Just(Action::Resume { generation: 0, input: json!({}) }),
        1 => select(vec![Resolution::Failed { frees_key: false }, Resolution::Reviewed { evidence: None, stands: None, frees_key: false }, Resolution::Completed { media_buy_id: Some("a".into()) }])
            .prop_map(Action::Resolve),
    ];
    let reason = select(&[SellerBusy, SellerUnreachable, CredentialRefused, NotAuthorized, SellerMoved][..]);
    prop_oneof![
        3 => Just(Input::Timer),
        5 => (lease(), replay).prop_map(|(lease, replay)| Input::Begin(Begin { lease, replay })),
        2 => lease().prop_map(|lease| Input::BeginResume { lease }),
        1 => lease().prop_map(|lease| Input::Renew { lease }),
        1 => reason.prop_map(|reason| Input::Blocked { reason, until: None }),
        8 => observation().prop_map(Input::Observed),
        1 => observation().prop_map(Input::Mismatched),
        1 => (0..2u32, finding()).prop_map(|(epoch, finding)| Input::ReadBack(Readback { epoch, began_at: START, finding })),
        3 => action.prop_map(Input::Acted),
    ]
}

fn operation() -> impl Strategy<Value = Operation> {
    let intent = select(vec![
        Intent::Purchase,
        Intent::Purchase,
        Intent::Change { resumes: true, adds: false },
        Intent::Change { resumes: false, adds: true },
        Intent::Stop { stop: Stop::Pause, is_ledgers: true },
        Intent::Other,
    ]);
    (intent, 0..10u8, select(&[100, 86_400][..])).prop_map(|(intent, how, seconds)| {
        let open = Open { holds: Holds { dispatch: how == 2, ..Holds::default() }, ..Open::default() };
        let new = match how {
            0 => Operation::adopted(intent, Some("a".into()), None, START),
            1 => Operation::adopted(intent, None, Some("a".into()), START),
            _ => Operation::new(intent, open, START + Duration::from_secs(seconds), START),
        };
        let staging = Staging { needs_approval: how == 3, ..Staging::default() };
        decide(&new, &Input::Stage(staging), &policy(false), START).next
    })
}

/// A seller chooses its words, but not which of our calls they answer. There is no answer to a call never made.
fn aimed(mut input: Input, op: &Operation, now: Timestamp) -> Option<Input> {
    match &mut input {
        Input::Observed(Observation { channel, .. }) => match channel {
            Channel::Reply { attempt } => {
                *attempt = op.attempts.checked_sub(*attempt).filter(|it| *it > 0)?
            }
            Channel::Poll { epoch } => {
                *epoch = op.seller_task_id.as_ref().and(op.agenda.epoch.checked_sub(*epoch))?
            }
            Channel::GetTask { epoch } => {
                *epoch = op.continuation.as_ref().and(op.agenda.epoch.checked_sub(*epoch))?
            }
            Channel::Resume { lease }
                if op.lease().is_some_and(|it| it.id == *lease && it.purpose != Purpose::Resume) =>
            {
                return None;
            }
            _ => {}
        },
        Input::ReadBack(it) => (it.epoch, it.began_at) = (op.agenda.epoch.checked_sub(it.epoch)?, now),
        Input::Acted(Action::Resume { generation, .. }) => *generation = op.pauses,
        _ => {}
    }
    Some(input)
}

fn check_step(before: &Operation, decision: &Decision, now: Timestamp) {
    let op = &decision.next;
    let count = |kind| decision.effects.events.iter().filter(|event| **event == kind).count();
    let settles = op.is_settled() && !before.is_settled();
    assert_eq!(count(EventKind::Settled), usize::from(settles));
    assert_eq!(decision.effects.keep == Keep::Result, settles && op.state() == State::Completed);
    assert_eq!(op.is_settled(), op.state().is_settled());
    let is_a_persons = op.is_in_review() || op.holds().any();
    assert!(op.is_settled() || op.due_at().is_some() || (is_a_persons && op.reason().is_some()), "stranded");
    assert!(
        op.is_disputed() <= before.is_disputed() || count(EventKind::Disputed) == 1,
        "a dispute was not published"
    );
    assert!(before.seller_task_id.is_none() || before.seller_task_id == op.seller_task_id);
    assert!(op.open().is_none_or(|open| open.progress != Progress::Unsent || open.unaccounted.is_empty()));
    if let Some(winner) = before.settlement() {
        let kept = op.settlement().unwrap();
        assert_eq!((winner.state, winner.at, winner.source), (kept.state, kept.at, kept.source));
        assert_eq!((winner.fingerprint, &winner.media_buy_id), (kept.fingerprint, &kept.media_buy_id));
    }
    if op.pause().is_some_and(|pause| pause.resume == Resume::Stored) {
        assert!(
            op.continuation.as_ref().is_some_and(|task| task.input.is_some()),
            "a stored answer was lost"
        );
    }
    if op.attempts > before.attempts {
        assert_eq!(decision.verdict, Verdict::Permit);
        assert!(now < op.send_before && !before.holds().any() && before.lease().is_none());
        let is_safe = match &before.open().unwrap().progress {
            Progress::Uncertain(it) => {
                let has_looked = !op.intent.adds() || it.listed_by.is_some_and(|at| at <= now);
                it.resend == Resend::Allowed
                    && has_looked
                    && it.first_sent_at.is_none_or(|at| now < at + WINDOW)
            }
            progress => *progress == Progress::Unsent,
        };
        assert!(is_safe, "an unsafe resend");
    }
}

/// What is stored opens as it was.
fn check_round_trip(op: &Operation) {
    let mut loaded: Operation = serde_json::from_str(&json!(op).to_string()).unwrap();
    loaded.continuation = serde_json::from_value(json!(op.continuation)).unwrap();
    assert_eq!(loaded, *op);
}

/// With the clock stopped and the seller giving one answer to every call, the work must run out.
fn check_comes_to_rest(
    mut op: Operation,
    seen: &Observation,
    found: &Finding,
    policy: &Policy,
    now: Timestamp,
) {
    let mut calls = Vec::new();
    while op.due_at().is_some_and(|due| due <= now) {
        let fired = decide(&op, &Input::Timer, policy, now);
        calls.push(fired.verdict.clone());
        assert!(calls.len() < 12, "a hot loop: {calls:?} in {op:?}");
        op = fired.next;
        let (lease, epoch) = (LeaseId(7), op.agenda.epoch);
        let hear = |channel| Input::Observed(Observation { channel, ..seen.clone() });
        let inputs = match fired.verdict {
            Verdict::Work(Work::Send) => vec![
                Input::Begin(Begin { lease, replay: Replay::Window(WINDOW) }),
                hear(Channel::Reply { attempt: op.attempts + 1 }),
            ],
            Verdict::Work(Work::Resume) => {
                vec![Input::BeginResume { lease }, hear(Channel::Resume { lease })]
            }
            Verdict::Work(Work::Poll) => vec![hear(Channel::Poll { epoch })],
            Verdict::Work(Work::GetTask) => vec![hear(Channel::GetTask { epoch })],
            Verdict::Work(Work::ReadBack) => {
                vec![Input::ReadBack(Readback { epoch, began_at: now, finding: found.clone() })]
            }
            Verdict::Work(Work::Stop) => {
                vec![Input::StopStaged { stop: Stop::Pause, ids: vec!["stop".into()], others: usize::MAX }]
            }
            _ => Vec::new(),
        };
        for input in inputs {
            let decision = decide(&op, &input, policy, now);
            op = decision.next;
            if decision.verdict != Verdict::Permit {
                break;
            }
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: std::env::var("PROPTEST_CASES").map_or(1500, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_sequence_of_inputs_breaks_an_invariant(
        mut op in operation(),
        serializes in any::<bool>(),
        inputs in vec((select(&[0, 0, 0, 5, 40, 4000][..]), input()), 1..40),
        (answer, found) in (observation(), finding()),
    ) {
        let (policy, mut now, mut answered) = (policy(serializes), START, HashSet::new());
        for (wait, input) in inputs {
            now += Duration::from_secs(wait);
            let Some(input) = aimed(input, &op, now) else { continue };
            let decision = decide(&op, &input, &policy, now);
            check_step(&op, &decision, now);
            check_round_trip(&op);
            if matches!(input, Input::Acted(Action::Resume { .. })) && decision.verdict == Verdict::Accepted {
                assert!(answered.insert(op.pauses), "one pause took two answers");
            }
            op = decision.next;
            check_comes_to_rest(op.clone(), &answer, &found, &policy, now);
        }
    }
}
