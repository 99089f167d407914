//! A seller that keeps the protocol badly. It knows the truth: what was bought, and how the live buy stands.

use adcp_ledger_core::{
    protocol::AdcpError,
    rules::{
        ids::{Digest, MediaBuyId},
        machine::{Channel, Commitment, Observation, State, Word},
    },
};
use serde_json::{Value, json};

use super::{Listing, Scenario, Write, marker};
use crate::clock::NOW;

/// The buy that changes are about. It was bought before the run.
pub const LIVE_BUY: &str = "live";
pub const FIRST_BUDGET: u8 = 10;

/// What the seller does with a write, other than carry it out and say so.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mishap {
    Refuses,
    /// It answers `submitted`, and carries the write out at some later time.
    Queues,
    /// It lists the buy at once, and confirms or rejects it at some later time.
    AsksForApproval,
    ActsThenErrs,
    ActsThenRefuses,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Approval {
    Given,
    Pending,
    Refused,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Buy {
    /// The write that made it.
    pub write: usize,
    pub approval: Approval,
    /// Whether the list has yet to catch up with it.
    is_hidden: bool,
}

/// What the seller would say of a write that it has taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Answer {
    Queued,
    Bought(usize),
    Changed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Taken {
    write: usize,
    kind: Write,
    answer: Answer,
    is_task: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Seller {
    pub buys: Vec<Buy>,
    pub budget: u8,
    pub is_running: bool,
    pub added_packages: u8,
    /// A bit for each write that it has carried out, and for each of those that it then refused.
    pub done: u8,
    pub denied: u8,
    /// The writes that it has answered without an error, and so can replay or be asked about.
    taken: Vec<Taken>,
}

pub fn buy_id(buy: usize) -> MediaBuyId {
    format!("buy-{buy}").into()
}

fn error(code: &str) -> Word {
    Word::Ended { state: State::Failed, error: Some(AdcpError::new(code, "")) }
}

impl Seller {
    pub fn new(is_running: bool) -> Self {
        let (buys, taken) = Default::default();
        Self { buys, budget: FIRST_BUDGET, is_running, added_packages: 0, done: 0, denied: 0, taken }
    }

    pub fn tick(&mut self) {
        self.buys.iter_mut().for_each(|buy| buy.is_hidden = false);
    }

    /// Whether a write that arrives now would be answered from memory.
    pub fn would_replay(&self, write: usize, kind: Write, scenario: &Scenario) -> bool {
        let is_replayed = scenario.replays_changes || matches!(kind, Write::Purchase { .. });
        self.taken.iter().any(|it| it.write == write && (is_replayed || it.is_task))
    }

    /// Errors are not remembered, so a write that drew one runs again.
    pub fn take(
        &mut self,
        write: usize,
        kind: Write,
        mishap: Option<Mishap>,
        scenario: &Scenario,
        to: Channel,
    ) -> Observation {
        if mishap.is_none() && self.would_replay(write, kind, scenario) {
            return Observation { replayed: true, ..self.tell(write, to) };
        }
        let answer = match mishap {
            Some(Mishap::Refuses) => return Observation::new(to, error("BUDGET_TOO_LOW")),
            Some(Mishap::Queues) => Answer::Queued,
            Some(Mishap::AsksForApproval) => self.carry_out(write, kind, Approval::Pending),
            _ => self.carry_out(write, kind, Approval::Given),
        };
        match mishap {
            Some(Mishap::ActsThenErrs) => Observation::new(to, error("SERVICE_UNAVAILABLE")),
            Some(Mishap::ActsThenRefuses) => {
                self.denied |= 1 << write;
                Observation::new(to, error("CREATIVE_REJECTED"))
            }
            _ => {
                self.taken.retain(|it| it.write != write);
                self.taken.push(Taken { write, kind, answer, is_task: answer == Answer::Queued });
                self.taken.sort_by_key(|it| it.write);
                self.tell(write, to)
            }
        }
    }

    fn carry_out(&mut self, write: usize, kind: Write, approval: Approval) -> Answer {
        self.done |= 1 << write;
        match kind {
            Write::Purchase { .. } => {
                self.buys.push(Buy { write, approval, is_hidden: true });
                return Answer::Bought(self.buys.len() - 1);
            }
            Write::Budget(budget) => self.budget = budget,
            Write::AddPackage => self.added_packages += 1,
            Write::Pause => self.is_running = false,
            Write::Resume => self.is_running = true,
        }
        Answer::Changed
    }

    pub fn queued(&self) -> impl Iterator<Item = usize> {
        self.taken.iter().filter(|it| it.answer == Answer::Queued).map(|it| it.write)
    }

    pub fn finish(&mut self, write: usize) {
        let place = self.taken.iter().position(|it| it.write == write).expect("it is queued");
        self.taken[place].answer = self.carry_out(write, self.taken[place].kind, Approval::Given);
    }

    /// The writes whose outcome it has called back about.
    pub fn finished(&self) -> impl Iterator<Item = usize> {
        self.taken.iter().filter(|it| it.answer != Answer::Queued).map(|it| it.write)
    }

    /// What it says of a write that it has taken. A replay of a task's reply is always `submitted`.
    pub fn tell(&self, write: usize, to: Channel) -> Observation {
        let taken = self.taken.iter().find(|it| it.write == write).expect("the seller has taken it");
        let completed = |buy| {
            let fingerprint = Digest([write as u8 + 1; 32]);
            Word::Completed(Commitment { fingerprint, media_buy_id: Some(buy), ..Commitment::default() })
        };
        let word = match taken.answer {
            _ if taken.is_task && matches!(to, Channel::Reply { .. }) => Word::Open(State::Submitted),
            Answer::Queued => Word::Open(State::Submitted),
            Answer::Changed => completed(LIVE_BUY.into()),
            Answer::Bought(buy) => match self.buys[buy].approval {
                Approval::Given => completed(buy_id(buy)),
                Approval::Refused if !matches!(to, Channel::Reply { .. }) => {
                    Word::Ended { state: State::Rejected, error: None }
                }
                Approval::Pending | Approval::Refused => Word::Unconfirmed(buy_id(buy)),
            },
        };
        Observation { task_id: taken.is_task.then(|| write.to_string().into()), ..Observation::new(to, word) }
    }

    /// What `get_media_buys` shows of the purchases.
    pub fn list(&self, scenario: &Scenario) -> impl Iterator<Item = Value> {
        self.buys.iter().enumerate().filter(|(_, buy)| !buy.is_hidden).map(|(number, buy)| {
            let mut listed = json!({
                "media_buy_id": buy_id(number),
                "status": if buy.approval == Approval::Refused { "rejected" } else { "pending_start" },
                "created_at": NOW,
                "confirmed_at": (buy.approval == Approval::Given).then_some(NOW),
                "packages": scenario.writes[buy.write].request()["packages"],
            });
            if scenario.listing == Listing::Marked {
                listed["context"] = json!({"adcp_ledger": {"operation": marker(buy.write)}});
            }
            listed
        })
    }

    /// What it shows of the live buy.
    pub fn live_buy(&self) -> Value {
        let added =
            (0..self.added_packages).map(|it| json!({"package_id": it, "product_id": "added", "budget": 1}));
        let first = json!({"package_id": "first", "product_id": "first", "budget": self.budget});
        json!({
            "media_buy_id": LIVE_BUY,
            "status": if self.is_running { "active" } else { "paused" },
            "packages": added.chain([first]).collect::<Value>(),
        })
    }
}
