//! The store, as far as rules span operations: each commit is one step, on what is true at that moment.

use std::collections::BTreeMap;

use adcp_ledger_core::{
    protocol::Release,
    rules::{
        ids::{MediaBuyId, OperationId},
        intent,
        line::{Line, Place},
        listing,
        machine::{
            Around, Decision, Finding, Holds, Input, Intent, Open, Operation, Staging, State, Verdict,
            WantedStop, decide,
        },
        matching::{self, Listed, Purchase, Scan, Search, Terms},
        money::{self, Ask, Budget, Commitment, Limit, Standing, Usage},
        natural_key::{self, Holder},
    },
};
use serde_json::json;

use super::{
    Listing, POLICY, Scenario, Write, marker,
    seller::{FIRST_BUDGET, LIVE_BUY, Seller},
};
use crate::clock::{self, NEVER, NOW, in_ticks};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Row {
    pub kind: Write,
    pub op: Operation,
    /// What it counts against the limit, in a scenario that has one.
    commitment: Option<Commitment>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Ledger {
    /// The scenario's writes under their numbers, and after them the ledger's own stops.
    pub rows: BTreeMap<usize, Row>,
    pub is_frozen: bool,
    /// The live buy's.
    line: Line,
    owners: BTreeMap<MediaBuyId, usize>,
}

fn id(write: usize) -> OperationId {
    write.to_string().into()
}

impl Ledger {
    pub fn op(&self, write: usize) -> &Operation {
        &self.rows[&write].op
    }

    pub fn ops(&self) -> impl Iterator<Item = (usize, &Operation)> {
        self.rows.iter().map(|(write, row)| (*write, &row.op))
    }

    /// The other purchases under a purchase's natural key.
    pub fn others_of_its_order(&self, write: usize) -> impl Iterator<Item = (usize, &Operation)> {
        let order = self.rows[&write].kind.order();
        self.ops().filter(move |(other, _)| {
            *other != write && order.is_some() && self.rows[other].kind.order() == order
        })
    }

    pub fn around(&self, write: usize) -> Around {
        let holders = self.others_of_its_order(write).map(|(other, op)| Holder {
            id: id(other),
            place: op.key_place.number,
            state: op.shown_state(),
            media_buy_id: op.media_buy_id().cloned(),
            grip: op.grip(),
            doubtfully_refused_at: op.doubtfully_refused_at(),
        });
        let own = self.op(write).place.map_or(i64::MAX, |place| place.number);
        let blocking =
            self.ops().filter_map(|(other, op)| Some((op.place.filter(|it| it.blocks)?.number, other)));
        let ahead = blocking.filter(|(number, _)| *number < own).max().map(|(_, other)| id(other));
        let has_line = self.op(write).intent.changes_a_buy();
        let owned = self.owners.iter().filter(|(_, owner)| **owner != write);
        Around {
            holders: holders.collect(),
            lines: has_line.then(|| Line { ahead, ..self.line.clone() }).into_iter().collect(),
            owned: owned.map(|(buy, owner)| (buy.clone(), Some(id(*owner)))).collect(),
            is_frozen: self.is_frozen,
            ..Around::default()
        }
    }

    pub fn commit(&mut self, write: usize, input: &Input) -> Verdict {
        let Decision { mut next, verdict, lines, effects } =
            decide(self.op(write), &self.around(write), input, &POLICY, NOW);
        if let Some(line) = lines.into_iter().next() {
            self.line = Line { ahead: None, ..line };
        }
        effects.disowns.map(|buy| self.owners.remove(&buy));
        for buy in effects.owns {
            assert_eq!(*self.owners.entry(buy).or_insert(write), write, "a decision took another's buy");
        }
        clock::shift(&mut next, 0);
        self.rows.get_mut(&write).expect("it is staged").op = next;
        verdict
    }

    /// Returns whether the write was stored.
    pub fn stage(&mut self, write: usize, scenario: &Scenario) -> bool {
        let kind = scenario.writes[write];
        let tool = if kind.order().is_some() { "create_media_buy" } else { "update_media_buy" };
        let tool = Release::V3_2.tool(tool).expect("3.2 has both");
        let intent = intent::of_request(tool, &kind.request(), kind.order().is_none());
        let holds = Holds { dispatch: scenario.held == Some(write), ..Holds::default() };
        let op = Operation::new(intent, Open { holds, ..Open::default() }, in_ticks(NEVER), NOW);
        let commitment = scenario.limit.map(|_| self.commitment(kind));
        let fits =
            scenario.limit.zip(commitment.as_ref()).is_none_or(|(limit, asked)| self.fits(asked, limit));
        fits && self.insert(write, Row { kind, op, commitment })
    }

    /// Stages the stop that an operation wants.
    pub fn stage_stop(&mut self, wanted_by: usize, scenario: &Scenario) -> usize {
        let WantedStop { stop, place } = self.op(wanted_by).wanted_stop.expect("it wants one");
        let write = self.rows.keys().map(|write| write + 1).fold(scenario.writes.len(), usize::max);
        let mut op =
            Operation::new(Intent::Stop { stop, is_ledgers: true }, Open::default(), in_ticks(NEVER), NOW);
        op.place = place.map(|number| Place { number, blocks: true });
        self.insert(write, Row { kind: Write::Pause, op, commitment: None });
        self.commit(wanted_by, &Input::StopStaged { stop, ids: vec![id(write)], others: usize::MAX });
        write
    }

    fn insert(&mut self, write: usize, row: Row) -> bool {
        self.rows.insert(write, row);
        let is_refused =
            matches!(self.commit(write, &Input::Stage(Staging::default())), Verdict::KeyRefused(_));
        if is_refused {
            self.rows.remove(&write);
        }
        !is_refused
    }

    /// A change counts by its rise over the budget that the seller last confirmed.
    fn commitment(&self, kind: Write) -> Commitment {
        let currency = "USD".parse().ok();
        if kind.order().is_some() {
            return Commitment::of_purchase(&kind.request(), currency);
        }
        let mut confirmed = self.rows.values().rev().filter(|row| row.op.state() == State::Completed);
        let budget = confirmed.find_map(|row| if let Write::Budget(it) = row.kind { Some(it) } else { None });
        let package = json!({"package_id": "first", "budget": budget.unwrap_or(FIRST_BUDGET)});
        Commitment::of_change(&kind.request(), &Budget::listed(&json!({"packages": [package]})), currency)
    }

    fn fits(&self, commitment: &Commitment, amount: u8) -> bool {
        let counted = self.rows.values().filter_map(|Row { op, commitment, .. }| {
            let standing = match op.settlement() {
                None => Standing::Open,
                Some(_) if op.had_no_effect() => Standing::NoEffect,
                Some(_) => Standing::Completed,
            };
            Some(commitment.as_ref()?.counted(standing)?.amount)
        });
        let usage = Usage { used: counted.sum(), ..Usage::default() };
        let adds = commitment.asked().expect("each write has an amount");
        let mut limit = Limit::new(adds.currency);
        limit.per_day = Some(amount.into());
        let on_top_of = commitment.on_top_of();
        let ask = Ask {
            tenant: "",
            principal: "",
            seller: "",
            account: None,
            at: NOW,
            adds: Some(adds),
            on_top_of,
        };
        money::admit(&ask, &[limit]).caps.iter().all(|cap| cap.check(&usage, adds.amount).is_ok())
    }

    /// The operations that a readback for `write` looks for: itself last, after any refused ones that it replaces.
    pub fn sought_by(&self, write: usize) -> Vec<usize> {
        let (op, holders) = (self.op(write), self.around(write).holders);
        let replaced = natural_key::replaced(&holders, op.key_place).filter(|_| op.state() == State::Staged);
        replaced.map(|holder| holder.id.parse().expect("a number")).chain([write]).collect()
    }

    pub fn look_for(&self, write: usize, seller: &Seller, scenario: &Scenario) -> Finding {
        let kind = self.rows[&write].kind;
        if scenario.listing == Listing::None {
            return Finding::Impossible;
        }
        if kind.order().is_none() {
            let packages = ["first".to_owned()];
            return Finding::Shown(listing::compare(
                LIVE_BUY.into(),
                &kind.request(),
                &seller.live_buy(),
                Some(&packages),
            ));
        }
        if self.op(write).state() == State::Staged {
            let replaced = self.sought_by(write).into_iter().filter(|it| *it != write);
            let findings: Vec<_> = replaced.map(|it| self.look_for(it, seller, scenario)).collect();
            return matching::of_replacement(Finding::Nothing, &findings);
        }
        let mut search = Search::new(self.purchase(write));
        for listed in seller.list(scenario) {
            search.consider(&Listed::read(&listed).expect("it has an id"));
        }
        let may_have_bought = |op: &Operation| !op.is_settled() && op.state() != State::Staged;
        let open: Vec<_> =
            self.ops().filter(|(_, op)| may_have_bought(op)).map(|(it, _)| self.purchase(it)).collect();
        let is_owned = |buy: &MediaBuyId| self.owners.get(buy).is_some_and(|owner| *owner != write);
        search.conclude(&Scan {
            is_whole: true,
            has_moved: false,
            open_purchases: Some(&open),
            is_owned: &is_owned,
        })
    }

    fn purchase(&self, write: usize) -> Purchase {
        let Row { kind, op, .. } = &self.rows[&write];
        let named_buy = op.open().and_then(|open| open.named_buy.clone());
        Purchase {
            key: marker(write),
            staged_at: Some(NOW),
            named_buy,
            terms: Terms::of_request(&kind.request()),
        }
    }
}
