//! A ledger, a sandbox seller, a receiver and a worker in this process. Each role has its own
//! handle on the ledger, so they share nothing but PostgreSQL and the directory.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use adcp_ledger_core::{
    Caller, Directory, Ledger, LedgerKey, NewOperation, OperationView, Options, Principal, Role, Seller,
    State, Tenants, protocol::client::Transport,
};
use adcp_ledger_sandbox::{self as sandbox, SellerOptions, samples};
use adcp_ledger_worker::Worker;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{PATIENCE, door, new_schema, postgres};

pub const TENANT: &str = "acme";
pub const SELLER: &str = "news";

type Edit<T> = Box<dyn FnOnce(&mut T)>;

/// How a world differs from the usual one.
#[derive(Default)]
pub struct Setup {
    sandbox: SellerOptions,
    seller: Vec<Edit<Seller>>,
    options: Vec<Edit<Options>>,
    a2a: bool,
    no_worker: bool,
}

impl Setup {
    /// Changes the sandbox seller.
    pub fn sandbox(mut self, edit: impl FnOnce(&mut SellerOptions)) -> Self {
        edit(&mut self.sandbox);
        self
    }

    /// Changes what the ledger is told about the seller.
    pub fn seller(mut self, edit: impl FnOnce(&mut Seller) + 'static) -> Self {
        self.seller.push(Box::new(edit));
        self
    }

    pub fn options(mut self, edit: impl FnOnce(&mut Options) + 'static) -> Self {
        self.options.push(Box::new(edit));
        self
    }

    pub fn trusting_replay(self) -> Self {
        self.sandbox(|seller| seller.disabled_tools.push("get_media_buys".into()))
            .seller(|it| it.trust_replay = true)
    }

    /// The seller lists a buy so late that the ledger has resent its purchase by then.
    pub fn late_listing(self) -> Self {
        self.sandbox(|seller| seller.list_lag_ms = 4000)
    }

    pub fn a2a(self) -> Self {
        Self { a2a: true, ..self }
    }

    pub fn without_worker(self) -> Self {
        Self { no_worker: true, ..self }
    }

    /// No poll comes by itself, so only a callback or a cue can move a task.
    pub fn slow_polls(self) -> Self {
        self.seller(|seller| seller.poll_interval = Duration::from_secs(3600))
    }

    /// Doubt goes to review within the test.
    pub fn quick_review(self) -> Self {
        self.seller(|seller| seller.review_after = Duration::from_millis(700))
    }

    pub async fn start(self) -> World {
        let sandbox = sandbox::Seller::start(self.sandbox).await.unwrap();
        let url = if self.a2a { sandbox.url() } else { sandbox.mcp_url() };
        let mut seller = Seller::new(SELLER, url.parse().unwrap()).with_token(sandbox.token());
        seller.endpoint.transport = if self.a2a { Transport::A2a } else { Transport::Mcp };
        seller.poll_interval = Duration::from_millis(100);
        self.seller.into_iter().for_each(|edit| edit(&mut seller));

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut options = Options::new(&door().url, LedgerKey::generate());
        options.schema = new_schema();
        options.lease = Duration::from_secs(3);
        options.public_url = Some(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        self.options.into_iter().for_each(|edit| edit(&mut options));

        let directory = Arc::new(Directory::new(principals(), vec![(Tenants::All, seller.clone())]).unwrap());
        let ledger = Ledger::new(options.clone(), directory.clone()).unwrap();
        ledger.migrate().await.unwrap();
        let shutdown = CancellationToken::new();
        let world = World {
            ledger,
            sandbox,
            seller,
            directory,
            options,
            buyer: Caller::new("buyer", TENANT, Role::Buyer),
            operator: Caller::new("operator", TENANT, Role::Operator),
            events: Mutex::default(),
            _stop: shutdown.clone().drop_guard(),
            shutdown,
        };
        world.receive_on(listener);
        if !self.no_worker {
            world.start_worker();
        }
        world
    }
}

/// `buyer`, `colleague`, `viewer` and `operator` of the tenant, `rival` of another, and `admin` of all. Each one's token is `ID-token`.
pub fn principals() -> Vec<Principal> {
    let acme = || Tenants::one(TENANT);
    let all = [
        ("buyer", acme(), Role::Buyer),
        ("colleague", acme(), Role::Buyer),
        ("viewer", acme(), Role::Viewer),
        ("operator", acme(), Role::Operator),
        ("rival", Tenants::one("globex"), Role::Operator),
        ("admin", Tenants::All, Role::Operator),
    ];
    all.map(|(id, tenants, role)| Principal {
        tokens: vec![format!("{id}-token").into()],
        ..Principal::new(id, tenants, role)
    })
    .into()
}

pub struct World {
    /// The caller's handle.
    pub ledger: Ledger,
    pub sandbox: sandbox::Seller,
    /// The seller as it was configured.
    pub seller: Seller,
    pub directory: Arc<Directory>,
    pub options: Options,
    pub buyer: Caller,
    pub operator: Caller,
    /// Cancelled when the world is dropped.
    pub shutdown: CancellationToken,
    events: Mutex<Vec<Value>>,
    _stop: DropGuard,
}

impl World {
    pub async fn start() -> Self {
        Setup::default().start().await
    }

    /// A handle with its own connections and caches, as a fresh process would have.
    pub fn fresh(&self) -> Ledger {
        Ledger::new(self.options.clone(), self.directory.clone()).unwrap()
    }

    pub fn start_worker(&self) {
        tokio::spawn(Worker::new(self.fresh()).run(self.shutdown.clone()));
    }

    /// Starts another receiver and returns its origin.
    pub async fn start_replica(&self) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        self.receive_on(listener);
        origin
    }

    fn receive_on(&self, listener: TcpListener) {
        let router = adcp_ledger_receiver::router(self.fresh());
        tokio::spawn(adcp_ledger_receiver::serve(listener, router, self.shutdown.clone()));
    }

    /// Changes the seller's configuration, as a reload would.
    pub fn reconfigure(&self, edit: impl FnOnce(&mut Seller)) {
        let mut seller = self.seller.clone();
        edit(&mut seller);
        self.directory.replace(principals(), vec![(Tenants::All, seller)]).unwrap();
    }

    /// A `buy_products` whose natural key and purchase order are `order`. Its prefix picks the seller's behaviour.
    pub fn order(&self, order: &str) -> NewOperation {
        NewOperation::new(SELLER, order, samples::buy(order))
    }

    /// Stages and dispatches [`order`](Self::order), with `order` as its id too.
    pub async fn buy(&self, order: &str) -> OperationView {
        self.send(order, self.order(order)).await
    }

    /// Stages and dispatches any write.
    pub async fn send(&self, id: &str, new: NewOperation) -> OperationView {
        self.ledger.stage(&self.buyer, id, new).await.unwrap();
        self.ledger.dispatch(&self.buyer, id, None).await.unwrap()
    }

    pub async fn get(&self, id: &str) -> OperationView {
        self.ledger.get(&self.buyer, id).await.unwrap()
    }

    /// Waits for an operation to meet a condition, and shows its history if it does not.
    pub async fn until(&self, id: &str, holds: impl Fn(&OperationView) -> bool) -> OperationView {
        let started = Instant::now();
        loop {
            let operation = self.get(id).await;
            if holds(&operation) {
                return operation;
            }
            assert!(started.elapsed() < PATIENCE, "timed out on {operation:#?}\n{}", self.story(id).await);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits for an operation to be in a state. Settling in another fails at once.
    pub async fn reaches(&self, id: &str, state: State) -> OperationView {
        let operation = self.until(id, |operation| operation.is(state) || operation.settled).await;
        assert_eq!(operation.state, state.as_str(), "{id}\n{}", self.story(id).await);
        operation
    }

    /// Waits for an order to settle in `state`, and checks the seller's count and the one settlement event.
    pub async fn ends(&self, order: &str, state: State, purchases: usize) -> OperationView {
        let operation = self.reaches(order, state).await;
        assert_eq!(
            self.sandbox.purchases(order),
            purchases,
            "purchases of {order}\n{}",
            self.story(order).await
        );
        let events = self.events(order, "settled").await;
        assert_eq!(events.iter().map(|event| &event["data"]["state"]).collect::<Vec<_>>(), [state.as_str()]);
        operation
    }

    /// The history, a line an item.
    pub async fn story(&self, id: &str) -> String {
        let items = self.ledger.queries().history(&self.buyer, id).await.unwrap();
        items
            .iter()
            .map(|item| format!("{} [{}] {} {}\n", item.at, item.source, item.note, json!(item.detail)))
            .collect()
    }

    /// The tenant's events about one subject whose type ends in `kind`, pulled from the outbox.
    pub async fn events(&self, subject: &str, kind: &str) -> Vec<Value> {
        let all = self.all_events().await.into_iter();
        all.filter(|event| event["subject"] == subject && event["type"].as_str().unwrap().ends_with(kind))
            .collect()
    }

    /// Every event of the tenant so far.
    pub async fn all_events(&self) -> Vec<Value> {
        loop {
            let claim = self.ledger.claim_events(TENANT, 500, Duration::ZERO).await.unwrap();
            if claim.events.is_empty() {
                return self.events.lock().unwrap().clone();
            }
            let events =
                claim.events.iter().map(|event| serde_json::from_slice::<Value>(&event.body).unwrap());
            self.events.lock().unwrap().extend(events);
            self.ledger.ack_events(TENANT, claim.lease).await.unwrap();
        }
    }

    /// Runs SQL in the world's schema, and returns the rows as `psql` prints them unaligned.
    pub async fn sql(&self, sql: &str) -> String {
        postgres().sql(&sql.replace("@.", &format!("{}.", self.options.schema))).await.unwrap().trim().into()
    }

    /// The statuses that the seller's callbacks for an order have got, once there are `count` of them.
    pub async fn callback_statuses(&self, order: &str, count: usize) -> Vec<u16> {
        let statuses = || {
            self.sandbox
                .order(order)
                .into_iter()
                .flat_map(|it| it.webhooks)
                .filter_map(|it| it.status)
                .collect::<Vec<_>>()
        };
        super::until("the seller's callbacks", || statuses().len() >= count).await;
        statuses()
    }
}

/// An operation's result as a value.
pub fn result(operation: &OperationView) -> Value {
    json!(operation.result)
}
