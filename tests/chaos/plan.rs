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
/// `garble`, `unavailable` and `forget` book again whenever they are sent again. None books twice for one
/// call, so every second buy is the ledger's.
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
    ("garble", 3, "completed"),
    ("unavailable", 3, "completed"),
    ("forget", 3, "completed"),
    ("http_503", 2, "completed"),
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

/// How the seller takes a change to a buy, and the weight of that. Each makes the change in the end.
const FOR_CHANGES: &[(&str, u32)] = &[
    ("sync", 20),
    ("async", 5),
    ("silent", 1),
    ("slow", 4),
    ("drop", 3),
    ("http_503", 3),
    ("lost_reply", 3),
    ("lost_async", 1),
    ("forget", 2),
    ("unavailable", 2),
    ("rate_limit", 1),
];

/// The sellers' ids. `careless` speaks AdCP 3.0 over MCP. It lists late and without markers, replays no
/// change, and ignores `revision`.
pub const SELLERS: [&str; 3] = ["mcp", "a2a", "careless"];
/// The tenants share the sellers and their accounts. Their events go to HTTP, a table and NATS.
pub const TENANTS: [&str; 3] = ["acme", "globex", "initech"];
/// The tenant with a limit.
pub const LIMITED: usize = 1;
pub const ROLES: [&str; 3] = ["api", "receiver", "worker"];
pub const REPLICAS: usize = 2;

#[derive(Debug, Clone)]
pub struct Order {
    /// Its natural key and purchase order, which starts with the behaviour.
    pub name: String,
    pub behaviour: &'static str,
    pub outcome: &'static str,
    pub seller: usize,
    pub tenant: usize,
    pub account: u32,
    /// No two orders have the same, as few real ones do.
    pub budget: u32,
    /// Whether its caller waits for the outcome.
    pub waits: bool,
    /// Whether its caller, left without an answer, plans again under another operation id.
    pub plans_again: bool,
    /// What its caller then does to the buy. Each is staged as soon as the one before it is acknowledged.
    pub changes: Vec<Change>,
}

#[derive(Debug, Clone)]
pub struct Change {
    /// Its operation's id, which starts with the behaviour.
    pub name: String,
    pub instruction: Instruction,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Instruction {
    Budget(u32),
    Pause,
    Resume,
}

/// A way between two parties.
#[derive(Debug, Clone, Copy)]
pub enum Link {
    Seller(usize),
    Database,
    Callbacks,
    Sink,
    Broker,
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

pub struct Plan {
    pub steps: Vec<Step>,
    /// The limited tenant's limit, which its orders reach about two thirds of the way through.
    pub limit: u64,
}

impl Plan {
    pub fn draw(seed: u64, form: &Form) -> Self {
        let rng = &mut StdRng::seed_from_u64(seed);
        let sellers = (0..SELLERS.len()).map(Link::Seller);
        let links: Vec<_> =
            sellers.chain([Link::Database, Link::Callbacks, Link::Sink, Link::Broker]).collect();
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
        let (mut steps, total, mut limit) = (Vec::new(), faults.len(), 0);
        for number in 0..form.orders {
            let order = Order::draw(rng, number);
            if order.tenant == LIMITED && order.outcome == "completed" && number < form.orders * 2 / 3 {
                limit += u64::from(order.budget);
            }
            steps.push(Step::Order(order));
            steps.push(Step::Wait(form.pace.mul_f64(rng.random_range(0.0..2.0))));
            let left = total - total * (number + 1) / form.orders;
            let due = faults.len() - left;
            steps.extend(faults.drain(..due).map(Step::Fault));
        }
        Self { steps, limit }
    }
}

impl Order {
    fn draw(rng: &mut StdRng, number: usize) -> Self {
        let seller = rng.random_range(0..SELLERS.len());
        let behaviours = [EVERYWHERE, if SELLERS[seller] == "a2a" { OVER_A2A } else { &[] }].concat();
        let (behaviour, _, outcome) = *behaviours.choose_weighted(rng, |it| it.1).unwrap();
        let (tenant, budget) = (rng.random_range(0..TENANTS.len()), 1000 + number as u32);
        let changes =
            if outcome == "completed" && rng.random_ratio(1, 8) { rng.random_range(2..=6) } else { 0 };
        Self {
            name: format!("{behaviour}-{number}"),
            behaviour,
            outcome,
            seller,
            tenant,
            budget,
            account: rng.random_range(0..50),
            waits: rng.random(),
            // An order that fails frees its natural key, so a second plan for it would rightly be sent too.
            // A refusal at the limit would leave its caller unsure whether the other plan was stored.
            plans_again: outcome == "completed" && tenant != LIMITED && rng.random(),
            changes: (0..changes).map(|place| Change::draw(rng, number, place, budget)).collect(),
        }
    }

    pub fn pauses(&self) -> bool {
        matches!(self.behaviour, "pause" | "pause2" | "lost_resume2")
    }
}

impl Change {
    fn draw(rng: &mut StdRng, order: usize, place: u32, budget: u32) -> Self {
        let (behaviour, _) = FOR_CHANGES.choose_weighted(rng, |it| it.1).unwrap();
        // No two budgets of one buy are the same, so the seller's figure says which change it took last.
        let budget = Instruction::Budget(budget + rng.random_range(0..100) * 10 + place + 1 - 500);
        let instruction = *[budget, budget, Instruction::Pause, Instruction::Resume].choose(rng).unwrap();
        Self { name: format!("{behaviour}-{order}.{place}"), instruction }
    }
}
