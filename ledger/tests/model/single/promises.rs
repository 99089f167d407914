//! What must hold in every state, and the search that checks it.

use std::{collections::HashMap, sync::Mutex};

use adcp_ledger_core::rules::machine::{Resume, State};
use stateright::{Model, Property};

use super::{
    Scenario,
    seller::{Memory, buy_id},
    world::{Step, World},
};
use crate::search::{self, fingerprint};

/// A healthy system settles, or comes to rest in review, within this many steps of any state.
const MAX_HEALTHY_STEPS: usize = 100;

/// Where healthy steps lead.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Rest {
    Settled,
    /// Review, because the truth is out of the ledger's reach.
    UnavoidableReview,
    NeedlessReview,
    /// It goes round without time passing, or waits for ever with nobody told.
    Never,
}

/// A scenario under search.
pub struct Check {
    scenario: Scenario,
    /// Each state's rest, and how many steps away it is.
    rests: Mutex<HashMap<u64, (Rest, usize)>>,
}

impl Check {
    /// Follows healthy steps, without any callback or push, until a state repeats.
    fn rest(&self, start: &World) -> Rest {
        let mut rests = self.rests.lock().unwrap();
        let (mut path, mut later) = (Vec::<(u64, Step)>::new(), None);
        let (rest, distance) = loop {
            let world = later.as_ref().unwrap_or(start);
            if world.op.is_settled() && world.op.due_at().is_none() {
                break (Rest::Settled, 0);
            }
            let id = fingerprint(world);
            if let Some(known) = rests.get(&id) {
                break *known;
            }
            if let Some(first) = path.iter().position(|(earlier, _)| *earlier == id) {
                let takes_time = path[first..].iter().any(|(_, step)| *step == Step::Tick);
                break (if takes_time && world.op.is_in_review() { review(world) } else { Rest::Never }, 0);
            }
            if path.len() > MAX_HEALTHY_STEPS {
                break (Rest::Never, 0);
            }
            let step = world.healthy_steps()[0];
            path.push((id, step));
            later = Some(world.after(step, &self.scenario));
        };
        let length = distance + path.len();
        rests.extend(path.into_iter().enumerate().map(|(taken, (id, _))| (id, (rest, length - taken))));
        if length > MAX_HEALTHY_STEPS { Rest::Never } else { rest }
    }
}

fn review(world: &World) -> Rest {
    let World { op, seller, record, .. } = world;
    let unanswerable = op.pause().is_some_and(|it| matches!(it.resume, Resume::Sent | Resume::Expired));
    let refusal_proves_too_little = seller.has_refused && record.attempt_in_doubt;
    let too_late_to_resend = record.window_used_up || op.send_before <= crate::clock::NOW;
    let has_cause = unanswerable || refusal_proves_too_little || too_late_to_resend;
    if has_cause && seller.buys == 0 { Rest::UnavoidableReview } else { Rest::NeedlessReview }
}

impl Model for Check {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::new(&self.scenario)]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        steps.extend(world.steps(&self.scenario));
    }

    fn next_state(&self, world: &World, step: Step) -> Option<World> {
        Some(world.after(step, &self.scenario))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let always = Property::<Self>::always;
        let mut all = vec![
            always("at most one purchase", |check, it| {
                it.seller.buys <= 1 || check.scenario.memory == Memory::Lies
            }),
            always("each answer arrives at most once", |_, it| {
                it.seller.answers.iter().all(|count| *count <= 1)
            }),
            always("one settlement event", |_, it| {
                it.record.settlement_events == u8::from(it.op.is_settled())
            }),
            always("the winner never changes", |_, it| !it.record.winner_changed),
            always("no effect means nothing bought", |check, it| {
                let is_true = it.seller.buys == 0 && !it.seller.has_open_task();
                !it.op.had_no_effect() || is_true || check.scenario.memory == Memory::Lies
            }),
            always("completed names a real buy", |_, it| {
                let named = it.op.settlement().and_then(|winner| winner.media_buy_id.clone());
                it.op.state() != State::Completed
                    || (1..=it.seller.buys).any(|buy| named == Some(buy_id(buy)))
            }),
            always("a buy that is not the winner's is disputed", |_, it| {
                let is_contradicted =
                    it.record.buys_heard_of.count_ones() > u32::from(!it.op.had_no_effect());
                !(it.op.is_settled() && is_contradicted)
                    || (it.op.is_disputed() && it.record.dispute_published)
            }),
            always("an honest seller is never disputed", |check, it| {
                !it.op.is_disputed() || check.scenario.memory == Memory::Lies
            }),
            always("no permit after send_before", |_, it| !it.record.sent_too_late),
            always("open states never go backwards", |_, it| !it.record.went_backwards),
            always("unsettled means due or in review", |_, it| {
                it.op.is_settled() || it.op.is_in_review() || it.op.due_at().is_some()
            }),
            always("healthy steps reach settlement or review", |check, it| check.rest(it) != Rest::Never),
        ];
        if self.scenario.memory == Memory::Replays && self.scenario.can_be_read_back {
            all.push(always("review has a cause", |check, it| check.rest(it) != Rest::NeedlessReview));
        }
        all.extend(self.scenario.reaches.iter().map(|(name, test)| Property::sometimes(name, *test)));
        all
    }
}

pub fn check(scenario: Scenario) {
    let faults = search::faults(scenario.faults);
    search::explore(Check { scenario: Scenario { faults, ..scenario }, rests: Mutex::default() }, faults);
}
