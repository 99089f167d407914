//! Everything that the seller remembers. Records are never removed, so an id is a position.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use adcp_ledger_protocol::{TaskStatus, Tool, json};
use axum::http::StatusCode;
use jiff::Timestamp;
use serde_json::Value;

use super::{A2aVersion, Behaviour, SellerOptions, Totals};
use crate::goods::Goods;

/// A request's bytes, compressed against the first one seen. Requests are much alike, so little remains.
#[derive(Clone, PartialEq)]
pub(super) struct Packed(Arc<[u8]>);

/// A write as it was received.
#[derive(Clone)]
pub(super) struct Write {
    pub(super) order: usize,
    pub(super) tool: &'static Tool,
    pub(super) behaviour: Behaviour,
    pub(super) request: Packed,
}

/// Everything that happened under one idempotency key.
#[derive(Default)]
pub(super) struct Order {
    pub(super) key: Arc<str>,
    pub(super) account: usize,
    pub(super) bodies: Vec<Packed>,
    /// The latest write that ran, and its answer.
    pub(super) last: Option<(Write, Answer)>,
    pub(super) replay: Option<Remembered>,
    pub(super) calls: u32,
    pub(super) executions: u32,
    pub(super) polls: u32,
    pub(super) buys: Vec<usize>,
    pub(super) tasks: Vec<usize>,
    pub(super) resumes: Vec<Packed>,
    /// The status of each attempt, and whether it was a native push.
    pub(super) deliveries: Vec<(Option<u16>, bool)>,
}

/// Makes an order's last answer replayable.
pub(super) struct Remembered {
    pub(super) hash: [u8; 32],
    /// When the answer is ready, which is when the window starts.
    pub(super) from: Instant,
}

/// What a reply or a task has to say, in a form that is small until it is rendered.
#[derive(Clone)]
pub(super) enum Answer {
    Bought(usize),
    Done(Arc<Value>),
    Error(Arc<Value>),
    /// The AdCP task at this position has the work.
    Submitted(usize),
    /// The A2A Task at this position has it.
    Native(usize),
    /// A status with no result.
    Bare(TaskStatus),
}

/// An AdCP task, or with `native` an A2A Task.
pub(super) struct Task {
    pub(super) write: Write,
    pub(super) answer: Answer,
    pub(super) created: Timestamp,
    pub(super) updated: Timestamp,
    pub(super) revision: u32,
    pub(super) pauses: u8,
    pub(super) late_artifact: bool,
    pub(super) native: Option<Box<Native>>,
}

#[derive(Clone)]
pub(super) struct Native {
    pub(super) version: A2aVersion,
    pub(super) context_id: Option<String>,
    pub(super) push: Option<Value>,
}

pub(super) struct Buy {
    pub(super) tool: &'static Tool,
    pub(super) request: Packed,
    pub(super) account: usize,
    pub(super) created: Timestamp,
    pub(super) status: &'static str,
    /// When each revision after the first was made, and by what action.
    pub(super) history: Vec<(Timestamp, &'static str)>,
    /// The members of the buy's listing that changes have replaced.
    pub(super) changed: serde_json::Map<String, Value>,
    /// The order that bought it, unless nobody did.
    pub(super) order: Option<usize>,
    /// The orders whose changes it took, oldest first.
    pub(super) changed_by: Vec<usize>,
    pub(super) confirmed: Option<Timestamp>,
    pub(super) delivered: Delivered,
    /// The part of that which is older than 30 days.
    pub(super) delivered_earlier: Delivered,
    pub(super) finalized: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Delivered {
    pub(super) spend: f64,
    pub(super) impressions: u64,
}

/// What happened under one order reference.
#[derive(Default)]
pub(super) struct Reference {
    pub(super) orders: Vec<usize>,
    pub(super) purchases: usize,
}

#[derive(Default)]
pub(super) struct Book {
    /// Part of every id, so that no two sellers share one.
    run: u32,
    dictionary: Vec<u8>,
    account_positions: HashMap<Vec<u8>, usize>,
    order_positions: HashMap<(usize, Arc<str>), usize>,
    /// The buys of each account.
    pub(super) accounts: Vec<Vec<usize>>,
    /// How requests name each account.
    pub(super) account_references: Vec<Value>,
    pub(super) references: HashMap<Box<str>, Reference>,
    pub(super) orders: Vec<Order>,
    pub(super) tasks: Vec<Task>,
    pub(super) buys: Vec<Buy>,
    pub(super) creatives: HashMap<(usize, String), [u8; 32]>,
    /// Where a seller in Prebid's dialect pushes the outcome of each order that came over A2A.
    pub(super) push_routes: HashMap<usize, Value>,
    pub(super) sessions: HashSet<String>,
    pub(super) totals: Totals,
    pub(super) currency: String,
    pub(super) checks_revisions: bool,
    /// Replaces the behaviour in the options.
    pub(super) behaviour: Option<Behaviour>,
    /// The HTTP status and `Retry-After` that every call gets.
    pub(super) outage: Option<(StatusCode, Option<u32>)>,
}

/// The kinds of id, as their prefixes.
pub(super) const BUY: &str = "mb";
pub(super) const TASK: &str = "task";
pub(super) const NATIVE: &str = "a2a";

/// What a request calls its order.
pub(super) fn order_ref(request: &Value) -> Option<&str> {
    let places = [&request["purchase_order_ref"], &request["po_number"], &request["context"]["sandbox"]];
    places.into_iter().find_map(Value::as_str)
}

/// Most lists here hold one item for good, and a first push would make room for four.
pub(super) fn push_sparingly<T>(list: &mut Vec<T>, item: T) {
    list.reserve_exact(list.is_empty().into());
    list.push(item);
}

impl Book {
    pub(super) fn new(options: &SellerOptions) -> Self {
        let (currency, checks_revisions) = (options.currency.clone(), options.check_revisions);
        Self { run: rand::random(), currency, checks_revisions, ..Self::default() }
    }

    pub(super) fn id(&self, kind: &str, position: usize) -> String {
        format!("{kind}_{:08x}_{position}", self.run)
    }

    /// The position of the record that `id` names.
    pub(super) fn find(&self, kind: &str, id: &str) -> Option<usize> {
        let position: usize = id.rsplit('_').next()?.parse().ok()?;
        let exists = match kind {
            BUY => position < self.buys.len(),
            _ => self.tasks.get(position).is_some_and(|task| kind == TASK || task.native.is_some()),
        };
        (exists && self.id(kind, position) == id).then_some(position)
    }

    pub(super) fn pack(&mut self, request: &[u8]) -> Packed {
        if self.dictionary.is_empty() {
            self.dictionary = request.into();
        }
        Packed(lz4_flex::block::compress_prepend_size_with_dict(request, &self.dictionary).into())
    }

    pub(super) fn bytes(&self, packed: &Packed) -> Vec<u8> {
        lz4_flex::block::decompress_size_prepended_with_dict(&packed.0, &self.dictionary)
            .expect("we packed it")
    }

    pub(super) fn unpack(&self, packed: &Packed) -> Value {
        serde_json::from_slice(&self.bytes(packed)).expect("it parsed when it arrived")
    }

    pub(super) fn account(&mut self, reference: &Value) -> usize {
        *self.account_positions.entry(json::canonical(reference)).or_insert_with(|| {
            self.accounts.push(Vec::new());
            self.account_references.push(reference.clone());
            self.accounts.len() - 1
        })
    }

    /// Counts a call, and returns its order and its packed bytes.
    pub(super) fn receive(&mut self, key: &str, request: &Value, bytes: &[u8]) -> (usize, Packed) {
        let (account, key) = (self.account(&request["account"]), Arc::<str>::from(key));
        let position = *self.order_positions.entry((account, key.clone())).or_insert_with(|| {
            self.orders.push(Order { key, account, ..Order::default() });
            self.orders.len() - 1
        });
        let packed = self.pack(bytes);
        let order = &mut self.orders[position];
        order.calls += 1;
        self.totals.writes += 1;
        if !order.bodies.contains(&packed) {
            push_sparingly(&mut order.bodies, packed.clone());
            if let Some(reference) = order_ref(request) {
                let orders = &mut self.references.entry(reference.into()).or_default().orders;
                if orders.last() != Some(&position) {
                    push_sparingly(orders, position);
                }
            }
        }
        (position, packed)
    }

    pub(super) fn add_buy(&mut self, tool: &'static Tool, request: Packed, account: usize) -> usize {
        self.accounts[account].push(self.buys.len());
        let created = Timestamp::now();
        self.buys.push(Buy {
            tool,
            request,
            account,
            created,
            status: "pending_creatives",
            history: Vec::new(),
            changed: serde_json::Map::new(),
            order: None,
            changed_by: Vec::new(),
            confirmed: Some(created),
            delivered: Delivered::default(),
            delivered_earlier: Delivered::default(),
            finalized: false,
        });
        self.buys.len() - 1
    }

    pub(super) fn add_task(&mut self, write: &Write, answer: Answer, native: Option<Native>) -> usize {
        let now = Timestamp::now();
        self.tasks.push(Task {
            write: write.clone(),
            answer,
            created: now,
            updated: now,
            revision: 1,
            pauses: 0,
            late_artifact: false,
            native: native.map(Box::new),
        });
        self.tasks.len() - 1
    }

    /// Adds a task that does an order's work, as opposed to an A2A Task that only wraps a reply.
    pub(super) fn open_task(&mut self, write: &Write, status: TaskStatus, native: Option<Native>) -> usize {
        let task = self.add_task(write, Answer::Bare(status), native);
        push_sparingly(&mut self.orders[write.order].tasks, task);
        task
    }
}

impl Task {
    pub(super) fn status(&self) -> TaskStatus {
        self.answer.status()
    }

    pub(super) fn set(&mut self, answer: Answer) {
        self.pauses = self.pauses.saturating_add(answer.status().is_pause().into());
        (self.answer, self.updated) = (answer, Timestamp::now());
        self.revision += 1;
    }
}

impl Answer {
    pub(super) fn status(&self) -> TaskStatus {
        match self {
            Self::Bought(_) | Self::Done(_) => TaskStatus::Completed,
            Self::Error(_) => TaskStatus::Failed,
            Self::Submitted(_) | Self::Native(_) => TaskStatus::Submitted,
            Self::Bare(status) => *status,
        }
    }
}

impl Buy {
    pub(super) fn revision(&self) -> u64 {
        self.history.len() as u64 + 1
    }

    pub(super) fn revise(&mut self, action: &'static str) {
        self.history.push((Timestamp::now(), action));
    }

    pub(super) fn goods<'a>(&self, request: &'a Value, id: &'a str, currency: &'a str) -> Goods<'a> {
        Goods { tool: self.tool, request, id, at: self.created, currency }
    }
}
