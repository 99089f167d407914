//! The orders and the faults, drawn from a seed.

use std::time::Duration;

use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

/// How much of everything.
pub struct Form {
    orders: usize,
    kills: usize,
    database_crashes: usize,
    /// Of each other kind of fault.
    others: usize,
    /// The mean time between orders.
    pace: Duration,
    /// How long the ledger has after the last fault.
    pub recovery: Duration,
}

pub const SHORT: Form = Form {
    orders: 200,
    kills: 15,
    database_crashes: 2,
    others: 2,
    pace: Duration::from_millis(70),
    recovery: Duration::from_secs(90),
};

pub const FULL: Form = Form {
    orders: 10_000,
    kills: 500,
    database_crashes: 20,
    others: 25,
    pace: Duration::from_millis(20),
    recovery: Duration::from_secs(150),
};

/// A sandbox behaviour, its weight, and the outcome that the seller gives it.
///
/// Each of these replays a key that it has acted on. `garble`, `unavailable`, `forget` and `double_book`
/// do not, and would buy twice by their own fault, so they are left out and every second buy is the ledger's.
type Behaviour = (&'static str, u32, &'static str);

const EVERYWHERE: &[Behaviour] = &[
    ("sync", 20, "completed"),
    ("async", 16, "completed"),
    ("silent", 5, "completed"),
    ("slow", 8, "completed"),
    ("fail", 4, "failed"),
    ("fail_reworded", 1, "failed"),
    ("reject", 4, "failed"),
    ("task_canceled", 2, "canceled"),
    ("task_rejected", 2, "rejected"),
    ("hang", 1, "completed"),
    ("drop", 3, "completed"),
    ("lost_reply", 4, "completed"),
    ("lost_async", 3, "completed"),
    ("rate_limit", 1, "completed"),
    ("resend_in_flight", 1, "completed"),
    ("resend_unavailable", 1, "completed"),
    ("resend_invalid", 2, "completed"),
    ("internal_error", 1, "completed"),
    ("early_callback", 2, "completed"),
    ("bad_signature", 1, "completed"),
    ("no_task_id", 1, "completed"),
    ("no_result", 1, "completed"),
];

const OVER_A2A: &[Behaviour] = &[
    ("pause", 6, "completed"),
    ("pause2", 6, "completed"),
    ("lost_resume2", 2, "completed"),
    ("open_task", 5, "completed"),
    ("late_artifact", 2, "completed"),
    ("cancel_race", 2, "canceled"),
];

/// The sellers' ids, which are also their protocols.
pub const SELLERS: [&str; 2] = ["mcp", "a2a"];
pub const ROLES: [&str; 3] = ["api", "receiver", "worker"];
pub const REPLICAS: usize = 2;

#[derive(Debug, Clone)]
pub struct Order {
    /// Its natural key and purchase order, which starts with the behaviour.
    pub name: String,
    pub behaviour: &'static str,
    pub outcome: &'static str,
    pub seller: usize,
    pub account: u32,
    /// Whether its caller waits for the outcome.
    pub waits: bool,
    /// Whether its caller, left without an answer, plans again under another operation id.
    pub plans_again: bool,
}

/// A way between two parties.
#[derive(Debug, Clone, Copy)]
pub enum Link {
    Seller(usize),
    Database,
    Callbacks,
    Sink,
}

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// SIGKILL for one of the processes.
    Kill(usize),
    /// SIGSTOP for longer than a lease.
    Freeze(usize),
    Cut(Link),
    Stall(Link),
    LoseCommitAcknowledgement,
    CrashDatabase,
    Failover,
}

pub enum Step {
    Order(Order),
    Fault(Fault),
    Wait(Duration),
}

pub struct Plan(pub Vec<Step>);

impl Plan {
    pub fn draw(seed: u64, form: &Form) -> Self {
        let rng = &mut StdRng::seed_from_u64(seed);
        let links = [Link::Seller(0), Link::Database, Link::Seller(1), Link::Callbacks, Link::Sink];
        let link = |rng: &mut StdRng| *links.choose(rng).unwrap();
        let process = |rng: &mut StdRng| rng.random_range(0..ROLES.len() * REPLICAS);
        let mut faults = vec![Fault::CrashDatabase; form.database_crashes];
        faults.extend((0..form.kills).map(|_| Fault::Kill(process(rng))));
        for _ in 0..form.others {
            faults.extend([Fault::Freeze(process(rng)), Fault::Cut(link(rng)), Fault::Stall(link(rng))]);
            faults.push(Fault::LoseCommitAcknowledgement);
        }
        faults.shuffle(rng);
        faults.insert(faults.len() * 2 / 3, Fault::Failover);

        // Faults are spread evenly among the orders, and each comes hard on the heels of one.
        let (mut steps, total) = (Vec::new(), faults.len());
        for number in 0..form.orders {
            steps.push(Step::Order(Order::draw(rng, number)));
            steps.push(Step::Wait(form.pace.mul_f64(rng.random_range(0.0..2.0))));
            let left = total - total * (number + 1) / form.orders;
            let due = faults.len() - left;
            steps.extend(faults.drain(..due).map(Step::Fault));
        }
        Self(steps)
    }
}

impl Order {
    fn draw(rng: &mut StdRng, number: usize) -> Self {
        let seller = rng.random_range(0..SELLERS.len());
        let behaviours = [EVERYWHERE, if SELLERS[seller] == "a2a" { OVER_A2A } else { &[] }].concat();
        let (behaviour, _, outcome) = *behaviours.choose_weighted(rng, |it| it.1).unwrap();
        Self {
            name: format!("{behaviour}-{number}"),
            behaviour,
            outcome,
            seller,
            account: rng.random_range(0..50),
            waits: rng.random(),
            // An order that fails frees its natural key, so a second plan for it would rightly be sent too.
            plans_again: outcome == "completed" && rng.random(),
        }
    }

    pub fn pauses(&self) -> bool {
        matches!(self.behaviour, "pause" | "pause2" | "lost_resume2")
    }
}
