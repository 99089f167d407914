//! What calls to one seller have shown about it, and so whether and how fast the next may go. Times are passed in.
//!
//! After a failure, no write goes out until a read has been answered. If that read fails too, the seller is down,
//! and is probed until it answers. Calls then start slowly, and speed up for as long as it takes them.

use std::time::Duration;

use adcp_ledger_protocol::Failure;
use tokio::time::Instant;

const FIRST_PROBE_AFTER: Duration = Duration::from_millis(250);
const LONGEST_PROBE_GAP: Duration = Duration::from_secs(10);

/// In calls a second: where a ramp starts, the least that a seller is slowed to, and where the limit is lifted.
const FIRST_RATE: f64 = 10.0;
const LEAST_RATE: f64 = 1.0;
const UNLIMITED_RATE: f64 = 5000.0;
/// What each answered call adds to the rate. The first doubles it each second. The second applies near a
/// refusal, which takes away one, so the rate settles where about one call in twenty is refused.
const FAST_GROWTH: f64 = 0.7;
const SLOW_GROWTH: f64 = 0.05;
const NEAR_A_REFUSAL: Duration = Duration::from_secs(2);
/// A limit that no call has used for this long is lifted.
const IDLE: Duration = Duration::from_secs(30);
/// Timers are coarse, so calls may catch up on this much lost time.
const SLACK: Duration = Duration::from_millis(10);
/// A seller that answers reads and fails this many writes in a row is slowed to the least rate.
const FAILED_WRITES: u32 = 3;

/// What one call showed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Sign {
    Answered,
    /// It turned the call away as one too many, and did not say for how long.
    Overloaded,
    /// Nothing answered.
    Silent,
    /// Something answered, with a server's error or a page that is not AdCP.
    Broken,
}

impl Sign {
    pub(crate) fn of(failure: Option<&Failure>) -> Self {
        match failure {
            Some(Failure::TurnedAway { retry_after: None, .. }) => Self::Overloaded,
            Some(Failure::NotSent(_) | Failure::Lost(_)) => Self::Silent,
            Some(Failure::Gateway { .. } | Failure::Broken { rpc_code: None, .. }) => Self::Broken,
            _ => Self::Answered,
        }
    }

    fn is_failure(self) -> bool {
        matches!(self, Self::Silent | Self::Broken)
    }
}

/// What kind of call it was.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Write,
    Read,
    Probe,
}

/// What a write must do before it is sent.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Clearance {
    Go,
    Probe,
    WaitFor(Duration),
}

/// What other processes should be told.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum News {
    Down,
    Slowed,
    Recovered,
}

#[derive(Default)]
pub(crate) struct Health {
    /// When the last call failed, and when the last probe that was answered began.
    failed_at: Option<Instant>,
    cleared_at: Option<Instant>,
    outage: Option<Outage>,
    failed_writes: u32,
    limit: Option<Limit>,
    next_turn: Option<Instant>,
    answers: Tally,
}

struct Outage {
    since: Instant,
    next_probe: Instant,
    gap: Duration,
}

struct Limit {
    rate: f64,
    /// Calls that began earlier say nothing about this rate.
    since: Instant,
    refused_at: Option<Instant>,
    reported_at: Option<Instant>,
}

/// Answers in this second and the one before.
#[derive(Default)]
struct Tally {
    second: Option<Instant>,
    counts: [u32; 2],
}

impl Tally {
    fn add(&mut self, count: u32, now: Instant) -> u32 {
        match self.second.map(|second| (now - second).as_secs()) {
            Some(0) => {}
            Some(1) => (self.second, self.counts) = (Some(now), [0, self.counts[0]]),
            _ => (self.second, self.counts) = (Some(now), [0, 0]),
        }
        self.counts[0] += count;
        self.counts[0].max(self.counts[1])
    }
}

impl Health {
    /// For a write that has waited since `asked`. A probe that began after that is enough, whatever has failed since.
    pub(crate) fn clearance(&self, asked: Instant, now: Instant) -> Clearance {
        match &self.outage {
            Some(outage) if now < outage.next_probe => Clearance::WaitFor(outage.next_probe - now),
            Some(_) => Clearance::Probe,
            None if self.failed_at.map(|at| at.min(asked)) > self.cleared_at => Clearance::Probe,
            None => Clearance::Go,
        }
    }

    /// Takes the next turn under the `configured` rate and the learned one, or says when that will be.
    pub(crate) fn take_turn(&mut self, configured: Option<f64>, now: Instant) -> Result<(), Instant> {
        if self.next_turn.is_some_and(|turn| now > turn + IDLE) {
            self.limit.take_if(|limit| now > limit.since + IDLE);
        }
        let rates = configured
            .filter(|rate| *rate > 0.0)
            .into_iter()
            .chain(self.limit.as_ref().map(|limit| limit.rate));
        let Some(rate) = rates.reduce(f64::min) else { return Ok(()) };
        let turn = self.next_turn.filter(|turn| *turn + SLACK >= now).unwrap_or(now);
        if turn > now {
            return Err(turn);
        }
        self.next_turn = Some(turn + Duration::from_secs_f64(1.0 / rate.max(f64::from(f32::EPSILON))));
        Ok(())
    }

    /// Learns from a call that began at `began`.
    pub(crate) fn note(&mut self, kind: Kind, sign: Sign, began: Instant, now: Instant) -> Option<News> {
        if sign.is_failure() {
            return self.note_failure(kind, sign, now);
        }
        if self.outage.take_if(|outage| began >= outage.since).is_some() {
            (self.cleared_at, self.failed_writes) = (Some(began), 0);
            self.limit_to(FIRST_RATE, now);
            return Some(News::Recovered);
        }
        match (kind, sign) {
            (Kind::Probe, _) => {
                self.cleared_at = Some(began);
                if self.failed_writes >= FAILED_WRITES {
                    self.limit_to(LEAST_RATE, now);
                    return Some(News::Slowed);
                }
            }
            (_, Sign::Overloaded) => return self.slow_down(began, now),
            _ => self.speed_up(kind, now),
        }
        None
    }

    fn note_failure(&mut self, kind: Kind, sign: Sign, now: Instant) -> Option<News> {
        self.failed_at = Some(now);
        match (kind, sign) {
            (Kind::Probe, _) => {
                let (since, gap) = self.outage.as_ref().map_or((now, FIRST_PROBE_AFTER), |outage| {
                    (outage.since, LONGEST_PROBE_GAP.min(2 * outage.gap))
                });
                self.outage = Some(Outage { since, next_probe: now + gap, gap });
                Some(News::Down)
            }
            (Kind::Write, Sign::Broken) => {
                self.failed_writes += 1;
                None
            }
            _ => None,
        }
    }

    fn speed_up(&mut self, kind: Kind, now: Instant) {
        self.answers.add(1, now);
        let was_hopeless = self.failed_writes >= FAILED_WRITES;
        match kind {
            Kind::Write if was_hopeless => {
                self.next_turn = None;
                self.limit_to(FIRST_RATE, now);
            }
            _ if was_hopeless => return,
            _ => {}
        }
        if kind == Kind::Write {
            self.failed_writes = 0;
        }
        self.limit.take_if(|limit| {
            let is_near = limit.refused_at.is_some_and(|at| now < at + NEAR_A_REFUSAL);
            limit.rate += if is_near { SLOW_GROWTH } else { FAST_GROWTH };
            limit.rate >= UNLIMITED_RATE
        });
    }

    fn slow_down(&mut self, began: Instant, now: Instant) -> Option<News> {
        let answered = FIRST_RATE.max(self.answers.add(0, now).into());
        let limit = match &mut self.limit {
            Some(limit) if began < limit.since => return None,
            Some(limit) => {
                limit.rate = LEAST_RATE.max(limit.rate.min(2.0 * answered) - 1.0);
                limit
            }
            None => self.limit_to(answered, now),
        };
        limit.refused_at = Some(now);
        let is_news = limit.reported_at.is_none_or(|at| now > at + LONGEST_PROBE_GAP);
        is_news.then(|| limit.reported_at = Some(now)).map(|()| News::Slowed)
    }

    fn limit_to(&mut self, rate: f64, now: Instant) -> &mut Limit {
        self.limit.insert(Limit { rate, since: now, refused_at: None, reported_at: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(1);

    /// How many calls go out in each second, from an endless backlog, to a seller that takes `capacity` a second.
    fn drive(
        health: &mut Health,
        now: &mut Instant,
        configured: Option<f64>,
        capacity: u32,
        seconds: u32,
    ) -> Vec<u32> {
        let second = |_| {
            let mut calls = 0;
            for _ in 0..1000 {
                *now += TICK;
                if health.take_turn(configured, *now).is_ok() {
                    calls += 1;
                    let sign = if calls <= capacity { Sign::Answered } else { Sign::Overloaded };
                    health.note(Kind::Write, sign, *now, *now);
                }
            }
            calls
        };
        (0..seconds).map(second).collect()
    }

    #[test]
    fn a_failure_holds_writes_until_a_later_read_is_answered() {
        let (mut health, start) = (Health::default(), Instant::now());
        let [failed, later] = [start + TICK, start + 2 * TICK];
        health.note(Kind::Write, Sign::Silent, start, failed);
        health.note(Kind::Probe, Sign::Answered, start, later);
        assert_eq!(health.clearance(later, later), Clearance::Probe);
        assert_eq!(health.note(Kind::Probe, Sign::Answered, later, later), None);
        assert_eq!(health.clearance(later, later), Clearance::Go);
        assert_eq!(drive(&mut health, &mut { later }, None, u32::MAX, 1), [1000]);
    }

    #[test]
    fn a_seller_that_is_down_is_probed_ever_less_often_and_then_ramped_up_to_what_it_takes() {
        let (mut health, mut now) = (Health::default(), Instant::now());
        let gaps = [(); 8].map(|()| {
            assert_eq!(health.note(Kind::Probe, Sign::Broken, now, now), Some(News::Down));
            let Clearance::WaitFor(gap) = health.clearance(now, now) else { panic!("it is not held") };
            now += gap;
            gap.as_millis()
        });
        assert_eq!(gaps, [250, 500, 1000, 2000, 4000, 8000, 10_000, 10_000]);
        assert_eq!(health.note(Kind::Probe, Sign::Answered, now, now), Some(News::Recovered));
        let calls = drive(&mut health, &mut now, None, 50, 60);
        assert!(calls[0] < 20 && calls[3..].iter().all(|calls| (40..=70).contains(calls)), "{calls:?}");
        assert_eq!(drive(&mut health, &mut now, None, u32::MAX, 12).last(), Some(&1000));
    }

    #[test]
    fn refusals_slow_calls_to_one_a_second_and_a_configured_rate_is_never_passed() {
        let mut now = Instant::now();
        let calls = drive(&mut Health::default(), &mut now, None, 0, 6);
        assert!(calls[0] <= 12 && calls[5] == 1, "{calls:?}");
        assert_eq!(drive(&mut Health::default(), &mut now, Some(50.0), u32::MAX, 3), [50; 3]);
    }

    #[test]
    fn a_seller_that_answers_reads_and_fails_every_write_gets_one_a_second_until_one_works() {
        let (mut health, mut now) = (Health::default(), Instant::now());
        for _ in 0..FAILED_WRITES {
            health.note(Kind::Write, Sign::Broken, now, now);
        }
        assert_eq!(health.note(Kind::Probe, Sign::Answered, now, now), Some(News::Slowed));
        for _ in 0..100 {
            health.note(Kind::Read, Sign::Answered, now, now);
        }
        assert_eq!([(); 2].map(|()| health.take_turn(None, now)), [Ok(()), Err(now + 1000 * TICK)]);
        assert!(drive(&mut health, &mut now, None, u32::MAX, 2)[1] >= 10);
    }
}
