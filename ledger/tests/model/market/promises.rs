//! What must hold in every state of a market, and wherever healthy steps lead from it.

use std::{collections::HashMap, sync::Mutex};

use adcp_ledger_core::rules::machine::{Operation, Source, State};
use stateright::{Model, Property};

use super::{
    Listing, Scenario, Write,
    seller::{Approval, Buy, FIRST_BUDGET, buy_id},
    world::{Step, World},
};
use crate::search::{self, fingerprint};

/// A healthy system comes to rest within this many steps of any state.
const MAX_HEALTHY_STEPS: usize = 200;

/// Where healthy steps lead.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Rest {
    Sound,
    /// It goes round without time passing, or an operation waits for ever with nobody told.
    Never,
    /// The live buy differs from the last instruction, and nothing shows that.
    Undone,
    /// A buy could be found by its marker or its terms, and a person is asked.
    NeedlessReview,
}

pub struct Check {
    scenario: Scenario,
    rests: Mutex<HashMap<u64, Rest>>,
}

impl Check {
    /// Follows healthy steps, without any callback or reviewer, until a state repeats.
    fn rest(&self, start: &World) -> Rest {
        let mut rests = self.rests.lock().unwrap();
        let (mut path, mut later) = (Vec::<(u64, Step)>::new(), None);
        let rest = loop {
            let world = later.as_ref().unwrap_or(start);
            let id = fingerprint(world);
            if let Some(known) = rests.get(&id) {
                break *known;
            }
            if let Some(first) = path.iter().position(|(earlier, _)| *earlier == id) {
                let takes_time = path[first..].iter().any(|(_, step)| *step == Step::Tick);
                break if takes_time { self.judge_rest(world) } else { Rest::Never };
            }
            if path.len() > MAX_HEALTHY_STEPS {
                break Rest::Never;
            }
            let step = world.healthy_steps(&self.scenario)[0];
            path.push((id, step));
            later = Some(world.after(step, &self.scenario));
        };
        rests.extend(path.into_iter().map(|(id, _)| (id, rest)));
        rest
    }

    fn judge_rest(&self, world: &World) -> Rest {
        let (ledger, seller) = (&world.ledger, &world.seller);
        if ledger.ops().any(|(_, op)| !op.is_settled() && !op.is_in_review()) {
            return Rest::Never;
        }
        let is_findable = |buy: &Buy| match self.scenario.listing {
            Listing::Marked => !world.record.person_erred,
            Listing::Unmarked => ledger.rows.len() == 1 && buy.approval == Approval::Given,
            Listing::None => false,
        };
        if seller.buys.iter().any(|buy| is_findable(buy) && ledger.op(buy.write).is_in_review()) {
            return Rest::NeedlessReview;
        }
        let asked: Vec<_> = ledger.rows.range(..self.scenario.writes.len()).map(|(_, row)| row).collect();
        let budget = asked.iter().rev().find(|row| matches!(row.kind, Write::Budget(_)));
        let status = asked.iter().rev().find(|row| matches!(row.kind, Write::Pause | Write::Resume));
        let is_in_force = |kind| match kind {
            Write::Budget(budget) => seller.budget == budget,
            kind => seller.is_running == (kind == Write::Resume),
        };
        let is_shown = ledger.ops().any(|(_, op)| op.is_in_review() || op.is_disputed())
            || ledger
                .rows
                .range(self.scenario.writes.len()..)
                .any(|(_, row)| row.op.state() == State::Failed);
        let mut last = budget.into_iter().chain(status).filter(|row| row.op.state() != State::Failed);
        if is_shown || world.record.landed_unawaited || last.all(|row| is_in_force(row.kind)) {
            Rest::Sound
        } else {
            Rest::Undone
        }
    }

    fn live_buys<'a>(&'a self, world: &'a World) -> impl Iterator<Item = (usize, &'a Buy, Write)> {
        let live = world.seller.buys.iter().enumerate().filter(|(_, buy)| buy.approval != Approval::Refused);
        live.map(|(number, buy)| (number, buy, self.scenario.writes[buy.write]))
    }

    /// Whether somebody has said what is not so, where the ledger has no way to find that out.
    fn was_misled(&self, world: &World) -> bool {
        let has_been_told_wrong = world.record.person_erred || world.seller.denied != 0;
        has_been_told_wrong && self.scenario.listing == Listing::None
    }

    fn bought_each_order_once(&self, world: &World) -> bool {
        let orders: Vec<_> = self.live_buys(world).map(|(_, _, kind)| kind.order()).collect();
        (1..orders.len()).all(|place| !orders[..place].contains(&orders[place])) || self.was_misled(world)
    }

    fn outcome_is_true(&self, world: &World, write: usize, op: &Operation) -> bool {
        let (kind, seller) = (world.ledger.rows[&write].kind, &world.seller);
        let Some(winner) = op.settlement().filter(|_| !world.record.person_erred) else { return true };
        let was_done = seller.done & (1 << write) != 0;
        match (kind, winner.state) {
            (Write::Purchase { .. }, State::Completed) => {
                self.live_buys(world).any(|(number, buy, bought)| {
                    let is_named = winner.media_buy_id == Some(buy_id(number));
                    is_named && buy.approval == Approval::Given && bought.order() == kind.order()
                })
            }
            _ if seller.denied & (1 << write) != 0 => true,
            (Write::Purchase { .. }, _) => {
                !self.live_buys(world).any(|(_, buy, _)| buy.write == write)
                    && !seller.queued().any(|it| it == write)
            }
            // The buy may have shown a pause or a resume already, and a superseded one need only not be in force.
            (Write::Pause | Write::Resume, _) if matches!(winner.source, Source::Readback) => true,
            (_, state) => was_done == (state == State::Completed),
        }
    }

    fn is_within_the_limit(&self, world: &World) -> bool {
        let bought = self
            .live_buys(world)
            .map(|(_, _, kind)| kind.request()["packages"][0]["budget"].as_u64().unwrap());
        let raised = world.seller.budget.saturating_sub(FIRST_BUDGET) + world.seller.added_packages;
        self.scenario.limit.is_none_or(|limit| bought.sum::<u64>() + u64::from(raised) <= limit.into())
    }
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
            always("each order is bought at most once", Self::bought_each_order_once),
            always("a package is added at most once", |_, it| it.seller.added_packages <= 1),
            always("no outcome is false", |check, it| {
                it.ledger.ops().all(|(write, op)| check.outcome_is_true(it, write, op))
            }),
            always("a buy has one owner", |_, it| {
                let undisputed = it.ledger.rows.values().filter(|row| {
                    row.kind.order().is_some()
                        && row.op.settlement().is_some_and(|it| it.dispute.rivals.is_empty())
                });
                let buys: Vec<_> = undisputed.filter_map(|row| row.op.media_buy_id()).collect();
                (1..buys.len()).all(|place| !buys[..place].contains(&buys[place]))
            }),
            always("nothing is sent under a key that another purchase holds", |_, it| {
                !it.record.sent_under_a_held_key
            }),
            always("no write is sent after a later one", |_, it| !it.record.sent_after_a_later_write),
            always("no person gives a buy a second owner", |_, it| !it.record.resolved_with_anothers_buy),
            always("only stops are sent during a freeze", |_, it| !it.record.sent_while_frozen),
            always("a stop waits for nothing", |_, it| !it.record.stop_waited),
            always("the limit is not passed", Self::is_within_the_limit),
            always("healthy steps reach settlement or review", |check, it| check.rest(it) != Rest::Never),
            always("the last instruction wins", |check, it| check.rest(it) != Rest::Undone),
            always("a buy that can be found needs no person", |check, it| {
                check.rest(it) != Rest::NeedlessReview
            }),
        ];
        all.extend(self.scenario.reaches.iter().map(|(name, test)| Property::sometimes(name, *test)));
        all
    }
}

pub fn check(scenario: Scenario) {
    let faults = search::faults(scenario.faults);
    search::explore(Check { scenario: Scenario { faults, ..scenario }, rests: Mutex::default() }, faults);
}
