//! What becomes of an operation's times when the clock has been put back.

use std::borrow::Cow;

use jiff::Timestamp;

use super::{Doubt, Operation, Phase, Policy, Progress, Resend, timing::add};
use crate::rules::request::DEFAULT_SEND_WITHIN;

impl Operation {
    /// The operation as it must be taken once the clock has been put back `setbacks` times in all.
    ///
    /// Nobody knows how long ago its stored times really were. So no wait lasts longer than a fresh one would,
    /// and a replay window that may have ended is over. Only a stop, which is harmless twice, keeps its window.
    pub fn after_setbacks(&self, setbacks: u32, policy: &Policy, now: Timestamp) -> Cow<'_, Self> {
        if setbacks <= self.setbacks {
            return Cow::Borrowed(self);
        }
        let mut op = Self { setbacks, ..self.clone() };
        let within = |time: &mut Timestamp, wait| *time = add(now, wait).min(*time);
        if op.send_before == add(op.created_at, DEFAULT_SEND_WITHIN) {
            within(&mut op.send_before, DEFAULT_SEND_WITHIN);
        }
        op.agenda.next_try.iter_mut().for_each(|at| within(at, policy.poll_interval));
        if let Phase::Open(open) = &mut op.phase {
            open.lease.iter_mut().for_each(|lease| within(&mut lease.until, policy.lease));
            open.refusals_listed_by.iter_mut().for_each(|at| within(at, policy.poll_interval));
            if let Some(Doubt::Recent { since, .. }) = &mut open.doubt {
                *since = now.min(*since);
            }
            match &mut open.progress {
                Progress::Uncertain(uncertain) => {
                    uncertain.listed_by.iter_mut().for_each(|at| within(at, policy.poll_interval));
                    if !op.intent.is_stop() {
                        uncertain.resend = Resend::Never;
                    }
                }
                Progress::Paused(pause) => within(&mut pause.expires_at, policy.pause_ttl),
                _ => {}
            }
        }
        Cow::Owned(op)
    }
}
