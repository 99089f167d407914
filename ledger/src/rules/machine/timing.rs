//! Every timer: what is due, when, and how waits grow.

use std::time::Duration;

use jiff::Timestamp;

use super::{Errands, EventKind, Kind, Operation, Purpose, Reason, Resume, State, Step, Verdict, Work};

/// How long a worker leaves a newly staged or released operation to its caller.
pub(super) const CALLER_GRACE: Duration = Duration::from_secs(1);

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Waits grow by an eighth of the operation's age, up to this.
const LONGEST_AGEING: Duration = Duration::from_secs(60 * 60);

pub(super) fn add(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

impl Operation {
    /// When a worker must next look at it. An unsettled operation without one is in review.
    pub fn due_at(&self) -> Option<Timestamp> {
        if let Some(lease) = self.lease {
            return Some(lease.until);
        }
        let lapse = (self.state == State::Staged).then_some(self.send_before);
        let pause =
            self.pause.as_ref().filter(|pause| matches!(pause.resume, Resume::Awaited | Resume::Impossible));
        [self.next_try, self.review_at, lapse, pause.map(|pause| pause.expires_at)]
            .into_iter()
            .flatten()
            .min()
    }
}

impl Step<'_> {
    pub(super) fn timer(&mut self) -> Verdict {
        self.expire_lease();
        if self.op.lease.is_some() {
            return Verdict::Accepted;
        }
        self.expire_unsent();
        self.expire_pause();
        if self.op.next_try.is_none_or(|at| at > self.now) {
            return Verdict::Accepted;
        }
        match self.work() {
            Some(work) => Verdict::Work(work),
            None => {
                self.op.next_try = None;
                Verdict::Accepted
            }
        }
    }

    fn work(&self) -> Option<Work> {
        let op = &self.op;
        let routine = !op.is_settled();
        let choices = [
            (Work::Resume, op.resume() == Some(Resume::Stored)),
            (Work::GetTask, op.errands.get_task),
            (Work::Poll, op.errands.poll),
            (Work::ReadBack, op.errands.read_back),
            (Work::GetTask, routine && op.has_open_task()),
            (Work::Poll, routine && op.seller_task_id.is_some()),
            (Work::Send, self.may_send()),
            (Work::GetTask, routine && op.continuation.as_ref().is_some_and(|task| !task.is_confirmed())),
            (Work::ReadBack, routine && self.can_read_back() && op.is_in_doubt()),
        ];
        choices.into_iter().find_map(|(work, is_due)| is_due.then_some(work))
    }

    pub(super) fn can_read_back(&self) -> bool {
        self.op.kind != Kind::Other && self.op.state != State::Staged
    }

    /// A lease that ran out proves nothing about what its holder did.
    pub(super) fn expire_lease(&mut self) {
        let Some(lease) = self.op.lease.take_if(|lease| lease.until <= self.now) else { return };
        self.op.next_try = Some(self.now);
        match lease.purpose {
            Purpose::Attempt(attempt) => {
                self.note("timer", format!("Attempt {attempt} lost its lease before a reply was recorded."));
                if self.op.state == State::Dispatching {
                    self.op.state = State::DispatchUncertain;
                }
            }
            Purpose::Resume => self.note("timer", "The resume lost its lease before a reply was recorded."),
        }
    }

    pub(super) fn blocked(&mut self, reason: Reason, until: Option<Timestamp>) -> Verdict {
        if self.op.lease.is_some() {
            return Verdict::Stale;
        }
        self.expire_unsent();
        if self.op.is_settled() {
            self.retry_errands_after_settlement();
            return Verdict::Accepted;
        }
        let followed = self.op.has_handle();
        let obstacle = match reason {
            // Waiting as the seller asked neither starts a doubt nor ends one.
            Reason::SellerBusy if followed => self.op.obstacle,
            Reason::SellerUnreachable if followed => Some(Reason::TaskUnanswered),
            reason => Some(reason),
        };
        if let Some(reason) = obstacle.filter(|_| obstacle != self.op.obstacle) {
            self.aside(Verdict::Accepted, reason.advice());
        }
        self.op.obstacle = obstacle;
        self.retry_later(until.map(|until| self.since(self.now, until)));
        // A seller at a new address can still be searched for the marker, which vouches for itself.
        if reason == Reason::SellerMoved {
            self.op.errands = Errands { read_back: self.can_read_back(), ..Errands::default() };
        }
        Verdict::Accepted
    }

    /// Sends lasting doubt to a person, and takes it back when the doubt ends.
    pub(super) fn weigh_doubt(&mut self) {
        if !self.op.is_in_doubt() {
            (self.op.doubt_since, self.op.review_at, self.op.in_review) = (None, None, false);
            return;
        }
        let since = *self.op.doubt_since.get_or_insert(self.now);
        let review_at = add(since, self.policy.review_after);
        if !self.op.in_review && review_at <= self.now {
            self.op.in_review = true;
            self.events.push(EventKind::NeedsReview);
            self.note("timer", "The doubt has lasted review_after, so a person is asked.");
        }
        self.op.review_at = (!self.op.in_review).then_some(review_at);
    }

    /// Asks the seller now, through every handle that there is.
    pub(super) fn cue(&mut self) {
        self.op.errands.get_task |= self.op.has_open_task();
        self.op.errands.poll |= self.op.seller_task_id.is_some();
        self.op.errands.read_back |= self.can_read_back();
        self.news(Some(self.now));
    }

    /// Marks that something has been learned, which outdates the questions under way.
    pub(super) fn news(&mut self, next_try: Option<Timestamp>) {
        self.op.epoch = self.op.epoch.wrapping_add(1);
        self.op.next_try = next_try;
    }

    /// The time of the next question: now if an errand is left, else after the routine wait.
    pub(super) fn next_question(&self) -> Option<Timestamp> {
        if self.op.errands != Errands::default() || self.op.resume() == Some(Resume::Stored) {
            return Some(self.now);
        }
        (!self.op.is_settled()).then(|| self.after(self.jitter(self.policy.poll_interval + self.ageing())))
    }

    pub(super) fn retry_later(&mut self, at_least: Option<Duration>) {
        let first = FIRST_RETRY.min(self.policy.poll_interval);
        let wait = first.saturating_mul(1 << self.op.tries.min(16)).min(LONGEST_RETRY).max(self.ageing());
        self.op.next_try = Some(self.after(self.jitter(wait).max(at_least.unwrap_or_default())));
        self.op.tries = self.op.tries.saturating_add(1);
    }

    /// A check after settlement is worth a few tries, and then no more.
    pub(super) fn retry_errands_after_settlement(&mut self) {
        if self.op.tries < 10 && self.op.errands != Errands::default() {
            self.retry_later(None);
        } else {
            (self.op.errands, self.op.next_try) = (Errands::default(), None);
        }
    }

    fn ageing(&self) -> Duration {
        (self.since(self.op.created_at, self.now) / 8).min(LONGEST_AGEING)
    }

    fn since(&self, earlier: Timestamp, later: Timestamp) -> Duration {
        later.duration_since(earlier).try_into().unwrap_or_default()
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
