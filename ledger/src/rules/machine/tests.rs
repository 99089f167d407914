//! Orders of events in which a plausible rule would buy twice, settle falsely, or never come to rest.

use adcp_ledger_protocol::{AdcpError, Replay, TaskStatus};
use serde_json::json;

use super::*;
use crate::rules::ids::{Digest, LeaseId, MediaBuyId};

const WINDOW: Replay = Replay::Window(Duration::from_secs(3600));
const POLICY: Policy = Policy {
    credential: super::CredentialMark::NONE,
    lease: Duration::from_secs(30),
    timeout: Duration::from_secs(60),
    poll_interval: Duration::from_secs(30),
    resend_window: None,
    review_after: Duration::from_secs(3600),
    pause_ttl: Duration::from_secs(7200),
    serializes_terminal_writes: false,
    trust_replay: false,
};
const CALLBACK: Channel = Channel::Callback { addressed: true };

/// One purchase and its clock.
struct Run {
    op: Operation,
    now: Timestamp,
}

impl Run {
    fn staged() -> Self {
        let now = Timestamp::constant(1_000_000, 0);
        let op = Operation::new(Intent::Purchase, Open::default(), now + Duration::from_secs(86_400), now);
        let mut run = Self { op, now };
        run.apply(Input::Stage(Staging::default()));
        run
    }

    fn sent() -> Self {
        let mut run = Self::staged();
        assert_eq!(run.begin(1), Verdict::Permit);
        run
    }

    /// The first attempt got no reply, and the second is in flight.
    fn resent() -> Self {
        let mut run = Self::sent();
        run.hear(Observation::new(reply(1), silent(Silence::Lost)));
        run.miss_until_it_may_be_resent();
        assert_eq!(run.begin(2), Verdict::Permit);
        run
    }

    /// The answer to the first pause is in flight under lease 9.
    fn resuming() -> Self {
        let mut run = Self::sent();
        run.hear(in_task(reply(1), "t", paused("first?")));
        run.answer(1);
        run
    }

    fn answer(&mut self, generation: u32) {
        self.apply(Input::Acted(Action::Resume { generation, input: json!({}) }));
        assert_eq!(self.apply(Input::BeginResume { lease: LeaseId(9) }), Verdict::Permit);
    }

    fn apply(&mut self, input: Input) -> Verdict {
        let decision = decide(&self.op, &Around::default(), &input, &POLICY, self.now);
        self.op = decision.next;
        decision.verdict
    }

    fn begin(&mut self, lease: u64) -> Verdict {
        self.apply(Input::Begin(Begin { lease: LeaseId(lease), replay: WINDOW }))
    }

    fn hear(&mut self, seen: Observation) -> Verdict {
        self.apply(Input::Observed(seen))
    }

    fn read_back(&mut self, finding: Finding) {
        assert_eq!(self.work(), Work::ReadBack);
        self.look(finding);
    }

    fn look(&mut self, finding: Finding) {
        self.apply(Input::ReadBack(Readback { epoch: self.op.agenda.epoch, began_at: self.now, finding }));
    }

    fn miss_until_it_may_be_resent(&mut self) {
        while self.work() != Work::Send {
            self.look(Finding::Nothing);
        }
    }

    /// Waits for the next call that is due.
    fn work(&mut self) -> Work {
        for _ in 0..5 {
            self.now = self.now.max(self.op.due_at().expect("something is due"));
            if let Verdict::Work(work) = self.apply(Input::Timer) {
                return work;
            }
        }
        panic!("no work comes due: {:?}", self.op);
    }

    fn get_task(&self) -> Channel {
        Channel::GetTask { epoch: self.op.agenda.epoch }
    }

    fn poll(&self) -> Channel {
        Channel::Poll { epoch: self.op.agenda.epoch }
    }
}

fn reply(attempt: u32) -> Channel {
    Channel::Reply { attempt }
}

fn silent(silence: Silence) -> Word {
    Word::Silent { silence, retry_after: None }
}

fn failed(code: &str) -> Word {
    Word::Ended { state: State::Failed, error: Some(AdcpError::new(code, "")) }
}

fn paused(question: &str) -> Word {
    Word::Paused { state: State::InputRequired, question: Some(question.into()), details: None }
}

fn bought(buy: &str) -> Word {
    Word::Completed(Commitment::of_buy(Some(&buy.into())))
}

fn found(buys: &[&str]) -> Finding {
    Finding::Found(buys.iter().map(|buy| (MediaBuyId::from(*buy), Standing::Bought)).collect())
}

fn in_task(channel: Channel, task: &str, word: Word) -> Observation {
    let state = match word {
        Word::Paused { .. } => TaskStatus::InputRequired,
        Word::Completed(_) => TaskStatus::Completed,
        Word::Ended { .. } => TaskStatus::Failed,
        _ => TaskStatus::Working,
    };
    let status = Digest::of(&[format!("{word:?}").as_bytes()]);
    let native = Native { task_id: task.into(), context_id: Some("c".into()), state, revision: None, status };
    Observation { native: Some(native), ..Observation::new(channel, word) }
}

fn of_task(task_id: &str, seen: Observation) -> Observation {
    Observation { task_id: Some(task_id.into()), ..seen }
}

#[test]
fn an_error_that_leaves_the_task_paused_does_not_fail_the_write() {
    for (code, resume) in [
        ("RATE_LIMITED", Resume::Stored),
        ("AUTH_MISSING", Resume::Stored),
        ("INVALID_REQUEST", Resume::Sent),
    ] {
        let mut run = Run::resuming();
        run.hear(Observation::new(Channel::Resume { lease: LeaseId(9) }, failed(code)));
        assert_eq!(
            (run.op.state(), run.op.pause().map(|pause| pause.resume)),
            (State::InputRequired, Some(resume)),
            "{code}"
        );
    }
}

#[test]
fn a_resume_that_fails_its_task_settles() {
    let mut run = Run::resuming();
    run.hear(in_task(Channel::Resume { lease: LeaseId(9) }, "t", failed("BUDGET_TOO_LOW")));
    assert_eq!(run.op.state(), State::Failed);
}

#[test]
fn an_unsendable_resume_is_tried_only_while_its_pause_lasts() {
    let mut run = Run::resuming();
    run.now += POLICY.pause_ttl;
    run.hear(Observation::new(Channel::Resume { lease: LeaseId(9) }, silent(Silence::NotSent)));
    assert_eq!((run.op.shown_state(), run.op.reason()), (State::NeedsReview, Some(Reason::PauseExpired)));
    assert_eq!(run.work(), Work::GetTask);
}

#[test]
fn a_late_reply_does_not_bring_back_an_answered_pause() {
    let mut run = Run::resuming();
    run.hear(in_task(Channel::Resume { lease: LeaseId(9) }, "t", Word::Open(State::Working)));
    assert_eq!(run.hear(in_task(reply(1), "t", paused("first?"))), Verdict::Stale);
    assert_eq!((run.op.state(), run.op.pauses), (State::Working, 1));
}

#[test]
fn a_reply_under_another_task_does_not_lose_the_stored_answer() {
    let mut run = Run::resent();
    run.hear(in_task(reply(1), "t", paused("first?")));
    run.apply(Input::Acted(Action::Resume { generation: 1, input: json!({"yes": true}) }));
    run.hear(in_task(reply(2), "other", Word::Open(State::Working)));
    let task = run.op.continuation.unwrap();
    assert_eq!((task.task_id.as_str(), task.input), ("t", Some(json!({"yes": true}))));
}

#[test]
fn a_resends_unexplained_failure_does_not_end_a_known_task() {
    let mut run = Run::resent();
    run.hear(in_task(reply(1), "t", paused("first?")));
    run.hear(in_task(reply(2), "other", Word::Ended { state: State::Failed, error: None }));
    assert_eq!(run.op.pause().map(|pause| pause.resume), Some(Resume::Awaited));
}

#[test]
fn a_refused_resends_task_does_not_fail_a_write_that_paused_elsewhere() {
    let mut run = Run::resent();
    run.hear(Observation::new(CALLBACK, paused("first?")));
    run.hear(in_task(Channel::Push, "other", failed("INVALID_REQUEST")));
    run.hear(in_task(run.get_task(), "other", failed("INVALID_REQUEST")));
    assert_eq!(run.op.state(), State::InputRequired);
}

#[test]
fn nothing_is_resent_after_some_attempts_task_shows_that_the_handler_ran() {
    let mut run = Run::resent();
    run.hear(Observation::new(reply(2), silent(Silence::Lost)));
    run.hear(in_task(Channel::Push, "t", failed("INTERNAL_ERROR")));
    run.hear(in_task(run.get_task(), "t", failed("INTERNAL_ERROR")));
    run.read_back(Finding::Failed);
    assert_eq!(run.work(), Work::ReadBack);
}

#[test]
fn a_push_is_checked_before_a_resend() {
    let mut run = Run::sent();
    run.hear(Observation::new(reply(1), silent(Silence::Lost)));
    run.miss_until_it_may_be_resent();
    run.hear(in_task(Channel::Push, "t", failed("INTERNAL_ERROR")));
    assert!(matches!(run.begin(2), Verdict::Declined(_)));
}

#[test]
fn a_pushed_task_is_asked_for_again_when_a_resend_is_not_allowed() {
    let mut run = Run::sent();
    run.now += Duration::from_secs(3600);
    run.hear(in_task(Channel::Push, "t", Word::Open(State::Working)));
    assert_eq!(run.work(), Work::GetTask);
    run.hear(Observation::new(run.get_task(), silent(Silence::Lost)));
    run.read_back(Finding::Failed);
    assert_eq!(run.work(), Work::GetTask);
}

#[test]
fn a_repeated_begin_gets_no_permit_once_sending_is_forbidden() {
    let mut run = Run::resent();
    assert_eq!(run.begin(2), Verdict::Permit);
    run.hear(Observation::new(reply(1), failed("INTERNAL_ERROR")));
    assert!(matches!(run.begin(2), Verdict::Declined(_)));
    assert_eq!((run.op.lease(), &run.op.open().unwrap().unaccounted[..]), (None, &[1][..]));

    let mut run = Run::sent();
    run.op.send_before = run.now;
    assert!(matches!(run.begin(1), Verdict::Declined(_)));
    run.apply(Input::Timer);
    assert_eq!(run.op.state(), State::Canceled);
}

#[test]
fn the_seller_task_is_polled_while_its_a2a_task_stays_open() {
    let open = |channel| of_task("s", in_task(channel, "t", Word::Open(State::Submitted)));
    let mut run = Run::sent();
    run.hear(open(reply(1)));
    assert_eq!(run.work(), Work::GetTask);
    run.hear(open(run.get_task()));
    assert_eq!(run.work(), Work::Poll);
    run.hear(Observation::new(run.poll(), silent(Silence::TurnedAway)));
    assert_eq!(run.op.reason(), None);
    assert!(run.op.due_at() > Some(run.now));
}

#[test]
fn an_answer_that_names_another_seller_task_is_not_asked_for_again_at_once() {
    let mut run = Run::sent();
    run.hear(of_task("s", in_task(reply(1), "t", Word::Open(State::Submitted))));
    assert_eq!(run.work(), Work::GetTask);
    run.hear(of_task("other", in_task(run.get_task(), "t", bought("b"))));
    assert_eq!(run.work(), Work::Poll);
    run.hear(Observation::new(run.poll(), silent(Silence::Lost)));
    run.read_back(Finding::Failed);
    assert!(run.op.due_at() > Some(run.now));
    assert_eq!(run.op.claimed_buys, ["b".into()]);
}

#[test]
fn a_write_that_will_be_woken_does_not_keep_looking() {
    let rest = |reason| {
        let mut run = Run::staged();
        run.apply(Input::Blocked { reason, until: None });
        run.op.due_at().unwrap().duration_since(run.now).as_secs()
    };
    assert_eq!([Reason::WaitingItsTurn, Reason::Frozen].map(rest), [30, 30]);
    assert!(rest(Reason::SellerUnreachable) < 3);
}

#[test]
fn a_vaguer_wording_of_an_internal_error_does_not_settle() {
    let mut run = Run::sent();
    run.hear(of_task("s", Observation::new(CALLBACK, failed("INTERNAL_ERROR"))));
    for _ in 0..2 {
        run.hear(of_task("s", Observation::new(run.poll(), failed("TASK_FAILED"))));
        assert_eq!(run.op.state(), State::TerminalResultPending);
    }
}

#[test]
fn an_internal_error_after_a_settled_failure_is_read_back() {
    let mut run = Run::sent();
    run.hear(of_task("s", Observation::new(CALLBACK, failed("TASK_FAILED"))));
    run.hear(of_task("s", Observation::new(CALLBACK, failed("INTERNAL_ERROR"))));
    run.read_back(found(&["b"]));
    assert_eq!((run.op.state(), run.op.is_disputed()), (State::Failed, true));
}

#[test]
fn a_second_buy_in_another_task_is_disputed_once_it_is_confirmed() {
    let mut run = Run::resent();
    run.hear(in_task(reply(2), "t", bought("a")));
    run.hear(in_task(Channel::Push, "other", bought("b")));
    assert!(!run.op.is_disputed());
    run.read_back(found(&["a", "b"]));
    assert!(run.op.is_disputed());

    let mut run = Run::resent();
    let asked = run.get_task();
    run.hear(in_task(reply(2), "t", bought("a")));
    run.hear(in_task(asked, "other", bought("b")));
    assert!(run.op.is_disputed());
}

#[test]
fn a_restored_purchase_is_sent_only_after_a_whole_readback_and_an_operators_word() {
    let release = |by_operator| Input::Acted(Action::Release { by_operator, token: None });
    let mut run = Run::staged();
    run.apply(Input::Acted(Action::Restored));
    run.read_back(Finding::Failed);
    run.now += POLICY.poll_interval;
    run.read_back(Finding::Nothing);
    run.apply(release(false));
    assert_eq!((run.work(), run.op.reason()), (Work::ReadBack, Some(Reason::Restored)));
    run.apply(release(true));
    assert_eq!((run.work(), run.begin(1)), (Work::Send, Verdict::Permit));
}

#[test]
fn a_miss_counts_only_once_the_list_has_had_a_poll_interval_to_catch_up() {
    let mut run = Run::sent();
    let ended = run.now;
    run.hear(Observation::new(reply(1), silent(Silence::Lost)));
    assert_eq!((run.work(), run.now), (Work::ReadBack, ended));
    run.miss_until_it_may_be_resent();
    assert_eq!(run.now, ended + POLICY.poll_interval);
}

#[test]
fn a_late_error_takes_back_what_a_readback_allowed() {
    let mut run = Run::sent();
    run.miss_until_it_may_be_resent();
    run.hear(Observation::new(reply(1), failed("SERVICE_UNAVAILABLE")));
    assert!(matches!(run.begin(2), Verdict::Declined(_)));
}

#[test]
fn a_readback_that_names_no_buy_does_not_settle() {
    let mut run = Run::sent();
    run.look(found(&[]));
    assert!(!run.op.is_settled());
}

#[test]
fn the_failure_of_a_replayed_task_speaks_for_every_attempt() {
    for (replayed, state) in [(true, State::Failed), (false, State::TerminalResultPending)] {
        let mut run = Run::resent();
        run.hear(Observation { replayed, ..in_task(reply(2), "t", Word::Open(State::Working)) });
        run.hear(in_task(run.get_task(), "t", failed("BUDGET_TOO_LOW")));
        assert_eq!(run.op.state(), state);
    }
}

#[test]
fn a_resend_that_was_turned_away_does_not_keep_a_failed_task_in_doubt() {
    let mut run = Run::resent();
    run.hear(in_task(reply(1), "t", Word::Open(State::Working)));
    run.hear(in_task(run.get_task(), "t", failed("BUDGET_TOO_LOW")));
    run.hear(Observation::new(reply(2), failed("RATE_LIMITED")));
    assert_eq!(run.work(), Work::GetTask);
    run.hear(in_task(run.get_task(), "t", failed("BUDGET_TOO_LOW")));
    assert_eq!(run.op.state(), State::Failed);
}

#[test]
fn a_rate_limited_task_that_is_heard_twice_does_not_fail_the_write() {
    let mut run = Run::sent();
    run.now += POLICY.lease;
    run.hear(in_task(Channel::Push, "t", failed("RATE_LIMITED")));
    assert_eq!(run.work(), Work::GetTask);
    let answer = in_task(run.get_task(), "t", failed("RATE_LIMITED"));
    run.hear(answer.clone());
    run.hear(answer);
    assert_eq!(run.op.state(), State::Staged);
}

#[test]
fn a_late_reply_still_shows_which_attempt_opened_the_task() {
    let mut run = Run::resent();
    run.hear(Observation::new(reply(2), failed("RATE_LIMITED")));
    run.hear(in_task(Channel::Push, "t", Word::Open(State::Working)));
    run.hear(in_task(run.get_task(), "t", Word::Open(State::Working)));
    run.hear(in_task(reply(1), "t", Word::Open(State::Working)));
    run.hear(in_task(run.get_task(), "t", failed("BUDGET_TOO_LOW")));
    assert_eq!(run.op.state(), State::Failed);
}

#[test]
fn a_pushed_error_does_not_displace_the_task_that_was_followed() {
    let mut run = Run::resent();
    run.hear(in_task(reply(2), "t", Word::Open(State::Working)));
    run.hear(in_task(run.get_task(), "t", failed("BUDGET_TOO_LOW")));
    run.hear(in_task(Channel::Push, "other", failed("RATE_LIMITED")));
    assert_eq!(run.op.continuation.unwrap().task_id.as_str(), "t");
}

#[test]
fn a_write_that_is_blocked_past_send_before_is_canceled_at_once() {
    let mut run = Run::staged();
    run.now = run.op.send_before;
    run.apply(Input::Blocked { reason: Reason::SellerUnreachable, until: None });
    assert_eq!((run.op.state(), run.op.due_at()), (State::Canceled, None));
}

#[test]
fn a_write_that_awaited_approval_in_a_backup_awaits_it_again_once_it_is_released() {
    let mut run = Run::staged();
    run.apply(Input::Limited(Limited::NeedsApproval));
    run.apply(Input::Acted(Action::Restored));
    run.apply(Input::Acted(Action::Release { by_operator: true, token: None }));
    assert_eq!(run.op.reason(), Some(Reason::AwaitingApproval));
    run.apply(Input::Acted(Action::Approve));
    run.miss_until_it_may_be_resent();
    assert_eq!(run.begin(1), Verdict::Permit);
}
