//! Every timer: what is due, and how waits grow.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    Doubt, EventKind, Intent, Open, Progress, Purpose, Questions, Reason, Resume, Step, Verdict, Work,
    ordering::superseded,
};

/// How long a worker leaves a newly staged or released operation to its caller.
pub(super) const CALLER_GRACE: Duration = Duration::from_secs(1);

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Money is being spent for as long as a stop waits.
const LONGEST_RETRY_OF_A_STOP: Duration = Duration::from_secs(2);
/// Waits grow by an eighth of the operation's age, up to this.
const LONGEST_AGEING: Duration = Duration::from_secs(60 * 60);

pub(super) fn add(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

impl<P> Step<'_, P> {
    pub(super) fn after(&self, wait: Duration) -> Timestamp {
        add(self.now, wait)
    }

    /// Marks that something has been learned, which outdates the questions under way.
    pub(super) fn news(&mut self, next_try: Option<Timestamp>) {
        self.op.agenda.epoch = self.op.agenda.epoch.wrapping_add(1);
        self.op.agenda.next_try = next_try;
    }

    pub(super) fn is_due(&self) -> bool {
        self.op.agenda.next_try.is_some_and(|at| at <= self.now)
    }

    /// The first question that is waiting to be put.
    pub(super) fn question(&self) -> Option<Work> {
        let Questions { get_task, poll, read_back } = self.op.agenda.ask;
        let all = [(Work::GetTask, get_task), (Work::Poll, poll), (Work::ReadBack, read_back)];
        all.into_iter().find_map(|(work, is_asked)| is_asked.then_some(work))
    }

    pub(super) fn retry_later(&mut self, at_least: Option<Duration>) {
        let first = FIRST_RETRY.min(self.policy.poll_interval);
        let doubled = first.saturating_mul(1 << self.op.agenda.tries.min(16));
        let wait = match self.op.intent.is_stop() {
            true => doubled.min(LONGEST_RETRY_OF_A_STOP).max(self.ageing().min(LONGEST_RETRY)),
            false => doubled.min(LONGEST_RETRY).max(self.ageing()),
        };
        self.op.agenda.next_try = Some(self.after(self.jitter(wait).max(at_least.unwrap_or_default())));
        self.op.agenda.tries = self.op.agenda.tries.saturating_add(1);
    }

    fn ageing(&self) -> Duration {
        (between(self.op.created_at, self.now) / 8).min(LONGEST_AGEING)
    }

    /// Spreads a wait by up to a quarter either way. The microseconds of the two clocks are the only randomness needed.
    fn jitter(&self, wait: Duration) -> Duration {
        let seed =
            (self.op.created_at.subsec_microsecond() * 7 + self.now.subsec_microsecond()).unsigned_abs();
        Duration::from_millis(
            (wait.as_millis() as u64).saturating_mul(u64::from(750 + (seed + 250) % 501)) / 1000,
        )
    }
}

impl Step<'_, Open> {
    pub(super) fn timer(&mut self) -> Verdict {
        self.expire_lease();
        if self.phase.lease.is_some() {
            return Verdict::Accepted;
        }
        self.expire_unsent();
        self.expire_pause();
        if self.winner.is_none() && self.is_superseded() {
            self.forbid_sending(superseded());
        }
        if self.winner.is_some() || !(self.is_due() || self.may_have_been_woken()) {
            return Verdict::Accepted;
        }
        self.work().map(Verdict::Work).unwrap_or_else(|| {
            self.op.agenda.next_try = None;
            Verdict::Accepted
        })
    }

    /// A thaw, or the end of the write ahead, makes an operation due without changing it.
    pub(super) fn may_have_been_woken(&self) -> bool {
        self.phase.obstacle.is_some_and(Reason::ends_with_a_wake_up)
    }

    fn work(&self) -> Option<Work> {
        let op = &self.op;
        let is_unconfirmed = matches!(self.phase.progress, Progress::Unconfirmed { .. });
        if self.may_resume() {
            return Some(Work::Resume);
        }
        let routine = [
            (Work::GetTask, op.has_open_task()),
            (Work::Poll, op.seller_task_id.is_some()),
            (Work::Send, self.may_send()),
            (Work::GetTask, op.continuation.as_ref().is_some_and(|task| !task.is_confirmed())),
            (Work::ReadBack, self.can_read_back() && (self.is_in_doubt() || is_unconfirmed)),
        ];
        self.question().or(routine.into_iter().find_map(|(work, is_due)| is_due.then_some(work)))
    }

    fn may_resume(&self) -> bool {
        self.phase.resume() == Some(Resume::Stored)
    }

    pub(super) fn can_read_back(&self) -> bool {
        self.op.intent != Intent::Other && !self.phase.is_unsent()
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.phase.reason(&self.op).is_some_and(Reason::is_doubt)
    }

    /// A lease that ran out proves nothing about what its holder did.
    pub(super) fn expire_lease(&mut self) {
        let Some(lease) = self.phase.lease.take_if(|lease| lease.until <= self.now) else { return };
        self.op.agenda.next_try = Some(self.now);
        match lease.purpose {
            Purpose::Attempt(attempt) => {
                self.note("timer", format!("Attempt {attempt} lost its lease before a reply was recorded."));
                self.lose_attempt();
            }
            Purpose::Resume => self.note("timer", "The resume lost its lease before a reply was recorded."),
        }
    }

    pub(super) fn blocked(&mut self, reason: Reason, until: Option<Timestamp>) -> Verdict {
        if self.phase.lease.is_some() {
            return Verdict::Stale;
        }
        self.expire_unsent();
        if self.winner.is_some() {
            return Verdict::Accepted;
        }
        let followed = self.op.has_handle();
        let obstacle = match reason {
            // Waiting as the seller asked neither starts a doubt nor ends one.
            Reason::SellerBusy if followed => self.phase.obstacle.filter(|it| !it.ends_with_a_wake_up()),
            Reason::SellerUnreachable if followed => Some(Reason::TaskUnanswered),
            reason => Some(reason),
        };
        if let Some(reason) = obstacle.filter(|_| obstacle != self.phase.obstacle) {
            self.aside(Verdict::Accepted, reason.advice());
        }
        (self.phase.obstacle, self.phase.waits_for) = (obstacle, None);
        // Looking again only guards against a lost wake-up, and a long line would spend its turns on it.
        let rest = self.may_have_been_woken().then(|| self.policy.poll_interval.min(LONGEST_RETRY));
        self.retry_later(until.map(|until| between(self.now, until)).or(rest));
        // A principal that may no longer send may still read, and the write may have landed since the last look.
        self.op.agenda.ask.read_back |=
            reason == Reason::NotAuthorized && self.phase.is_uncertain() && self.can_read_back();
        // A seller at a new address can still be searched for the marker, which vouches for itself.
        if reason == Reason::SellerMoved && !self.phase.is_unsent() {
            self.op.agenda.ask = Questions { read_back: self.can_read_back(), ..Questions::default() };
        }
        Verdict::Accepted
    }

    /// Sends lasting doubt to a person, and takes it back when the doubt ends.
    pub(super) fn weigh_doubt(&mut self) {
        let since = match self.phase.doubt {
            _ if !self.is_in_doubt() => return self.phase.doubt = None,
            Some(Doubt::InReview) => return,
            Some(Doubt::Recent { since, .. }) => since,
            None => self.now,
        };
        let review_at = add(since, self.policy.review_after);
        self.phase.doubt = Some(Doubt::Recent { since, review_at });
        if review_at <= self.now {
            self.ask_a_person("The doubt has lasted too long, so a person is asked.");
        }
    }

    pub(super) fn ask_a_person(&mut self, note: &'static str) {
        if self.phase.doubt.replace(Doubt::InReview) != Some(Doubt::InReview) {
            self.effects.events.push(EventKind::NeedsReview);
            self.note("timer", note);
        }
    }

    /// Asks the seller now, through every handle that there is.
    pub(super) fn cue(&mut self) {
        self.op.agenda.ask.get_task |= self.op.has_open_task();
        self.op.agenda.ask.poll |= self.op.seller_task_id.is_some();
        self.op.agenda.ask.read_back |= self.can_read_back();
        self.news(Some(self.now));
    }

    /// The time of the next question: now if one is waiting, else after the routine wait.
    pub(super) fn next_question(&self) -> Timestamp {
        match self.op.agenda.ask.any() || self.may_resume() {
            true => self.now,
            false => self.after(self.jitter(self.policy.poll_interval + self.ageing())),
        }
    }
}
