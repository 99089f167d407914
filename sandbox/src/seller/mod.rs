//! A scriptable AdCP seller.
//!
//! A call comes in through `mcp` or `a2a`, is checked in `tools`, and is played by `script`. `effects`
//! changes the `book`; `tasks` and `callbacks` do what happens after the reply.

mod a2a;
mod audit;
mod behaviour;
mod book;
mod callbacks;
mod changes;
mod control;
mod effects;
mod identity;
mod mcp;
mod native;
mod options;
mod prebid;
mod reads;
mod routes;
mod rpc;
mod script;
mod tasks;
mod tools;

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
};

use axum::http::HeaderMap;
use serde_json::Value;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
    task::JoinHandle,
};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::{
    audit::{BuyAudit, Delivery, OrderAudit, Totals},
    behaviour::Behaviour,
    callbacks::Callback,
    options::{A2aVersion, DeliveryDefault, Dialect, OAuth, PollTool, Replay, SellerOptions},
    tasks::Outcome,
};
use self::{book::Book, identity::Identity};
use crate::{listener::Listener, lock};

const NAME: &str = "adcp-ledger-sandbox";
const MAX_CALLBACKS_AT_ONCE: usize = 256;

/// Why the seller could not do what was asked.
#[derive(Debug, thiserror::Error)]
pub enum SellerError {
    /// An option or argument that makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The address is taken, or not ours.
    #[error("the sandbox seller cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// Something was named that the seller does not have.
    #[error("the sandbox seller has no {0}")]
    NotFound(String),
    /// A callback got no HTTP answer.
    #[error("the callback was not answered")]
    Unanswered(#[source] reqwest::Error),
}

/// A running seller. Its state is in memory, and it stops when dropped.
///
/// Where a method takes an order reference that several keys have used, it means the newest.
pub struct Seller {
    shared: Arc<Shared>,
    listener: Listener,
    _stop: DropGuard,
}

struct Shared {
    options: SellerOptions,
    book: Mutex<Book>,
    identity: Mutex<Identity>,
    replies: Gate,
    callbacks: Gate,
    deliveries: Semaphore,
    runtime: Handle,
    stop: CancellationToken,
}

/// Holds back whatever passes it while it is shut.
#[derive(Default)]
struct Gate(watch::Sender<bool>);

impl Gate {
    fn set(&self, shut: bool) {
        self.0.send_replace(shut);
    }

    async fn pass(&self) {
        if *self.0.borrow() {
            let _ = self.0.subscribe().wait_for(|shut| !shut).await;
        }
    }
}

impl Shared {
    fn book(&self) -> MutexGuard<'_, Book> {
        lock(&self.book)
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<Option<()>> {
        self.runtime.spawn(self.stop.clone().run_until_cancelled_owned(work))
    }
}

impl Seller {
    /// Starts listening, on the current runtime.
    pub async fn start(options: SellerOptions) -> Result<Self, SellerError> {
        options.check()?;
        let (address, stop) = (options.listen, CancellationToken::new());
        let shared = Arc::new(Shared {
            book: Mutex::new(Book::new(&options)),
            identity: Mutex::new(Identity::new(&options.token)),
            replies: Gate::default(),
            callbacks: Gate::default(),
            deliveries: Semaphore::new(MAX_CALLBACKS_AT_ONCE),
            runtime: Handle::current(),
            stop: stop.clone(),
            options,
        });
        let listener = Listener::http(address, routes::router(shared.clone()));
        let listener = listener.map_err(|cause| SellerError::Listen(address, cause))?;
        Ok(Self { shared, listener, _stop: stop.drop_guard() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// Its origin, with no trailing slash. This is the URL for A2A.
    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// The URL for MCP.
    pub fn mcp_url(&self) -> String {
        format!("{}/mcp{}", self.url(), if self.shared.options.is_prebid() { "/" } else { "" })
    }

    /// The URL of its keys.
    pub fn jwks_url(&self) -> String {
        format!("{}/.well-known/jwks.json", self.url())
    }

    /// The URL of its OAuth token endpoint.
    pub fn token_url(&self) -> String {
        format!("{}/oauth/token", self.url())
    }

    /// The token that it takes.
    pub fn token(&self) -> String {
        lock(&self.shared.identity).token.clone()
    }

    /// What happened under each idempotency key.
    pub fn audit(&self) -> BTreeMap<String, OrderAudit> {
        self.shared.book().audit()
    }

    /// What happened to one order, if any write has named it.
    pub fn order(&self, order_ref: &str) -> Option<OrderAudit> {
        let book = self.shared.book();
        Some(book.order_audit(*book.references.get(order_ref)?.orders.last()?))
    }

    /// A buy as it stands.
    pub fn buy(&self, media_buy_id: &str) -> Option<BuyAudit> {
        let book = self.shared.book();
        Some(book.buy_audit(book.find(book::BUY, media_buy_id)?))
    }

    /// Every buy as it stands, oldest first, apart from [`add_buys`](Self::add_buys).
    pub fn buys(&self) -> Vec<BuyAudit> {
        self.shared.book().buy_audits()
    }

    /// How many buys were made for an order reference, under any key.
    pub fn purchases(&self, order_ref: &str) -> usize {
        self.shared.book().references.get(order_ref).map_or(0, |reference| reference.purchases)
    }

    /// How many buys were made in all, apart from [`add_buys`](Self::add_buys).
    pub fn total_purchases(&self) -> usize {
        self.totals().purchases
    }

    /// Counts of everything else.
    pub fn totals(&self) -> Totals {
        self.shared.book().totals
    }

    /// Moves an order's open task, and calls back or pushes as registered.
    pub fn finish(&self, order_ref: &str, outcome: Outcome) -> Result<(), SellerError> {
        self.shared.finish(order_ref, outcome, true)
    }

    /// Moves an order's open task, and tells nobody.
    pub fn finish_silently(&self, order_ref: &str, outcome: Outcome) -> Result<(), SellerError> {
        self.shared.finish(order_ref, outcome, false)
    }

    /// A callback with the order's present state and a new delivery key.
    pub fn callback(&self, order_ref: &str) -> Result<Callback, SellerError> {
        self.shared.book().present_callback(order_ref)
    }

    /// A native push with the present state of the order's A2A Task.
    pub fn push(&self, order_ref: &str) -> Result<Callback, SellerError> {
        let book = self.shared.book();
        let push =
            book.latest(order_ref)?.tasks.last().and_then(|task| book.push(*task, &self.shared.options));
        push.ok_or_else(|| control::lacks(order_ref, "A2A Task with a push URL"))
    }

    /// Sends a callback once, authenticated as registered, and returns the HTTP status.
    pub async fn send(&self, callback: &Callback) -> Result<u16, SellerError> {
        self.shared.send(callback).await
    }

    /// The headers that [`send`](Self::send) would put on `callback` if its body were these bytes.
    pub fn headers(&self, callback: &Callback, body: &[u8]) -> Result<HeaderMap, SellerError> {
        self.shared.headers(callback, body)
    }

    /// The headers of an RFC 9421 callback of `body` to `url`, under a new nonce.
    pub fn sign(&self, url: &str, body: &[u8]) -> Result<HeaderMap, SellerError> {
        self.shared.sign(url, body)
    }

    /// Posts exactly these headers and bytes, and returns the HTTP status.
    pub async fn post(
        &self,
        url: &str,
        headers: HeaderMap,
        body: impl Into<Vec<u8>>,
    ) -> Result<u16, SellerError> {
        self.shared.post(url, headers, body.into()).await
    }

    /// Sets a buy's status, such as `active` or `completed`, which raises its revision.
    pub fn set_status(&self, media_buy_id: &str, status: &str) -> Result<(), SellerError> {
        self.shared.book().set_status(media_buy_id, status)
    }

    /// Sets a buy's delivery totals.
    pub fn set_delivery(&self, media_buy_id: &str, spend: f64, impressions: u64) -> Result<(), SellerError> {
        self.shared.book().set_delivery(media_buy_id, spend, impressions)
    }

    /// Makes what a buy has delivered so far older than 30 days.
    pub fn age_delivery(&self, media_buy_id: &str) -> Result<(), SellerError> {
        self.shared.book().age_delivery(media_buy_id)
    }

    /// Marks a buy's packages as final, for a seller with `package_finality`.
    pub fn finalize_delivery(&self, media_buy_id: &str) -> Result<(), SellerError> {
        self.shared.book().buy(media_buy_id).map(|buy| buy.finalized = true)
    }

    /// Marks a buy as impaired, and returns the notice to [`send`](Self::send).
    pub fn impair(&self, media_buy_id: &str) -> Result<Callback, SellerError> {
        self.shared.book().impair(media_buy_id)
    }

    /// Changes the behaviour of requests that name none.
    pub fn set_behaviour(&self, behaviour: Behaviour) {
        self.shared.book().behaviour = Some(behaviour);
    }

    /// Answers every call with this HTTP status, and this `Retry-After` in seconds, as a balancer would.
    pub fn start_outage(&self, status: u16, retry_after: Option<u32>) -> Result<(), SellerError> {
        self.shared.book().start_outage(status, retry_after)
    }

    /// Takes calls again.
    pub fn end_outage(&self) {
        self.shared.book().outage = None;
    }

    /// Adds buys that nobody ordered, for a readback to page through.
    pub fn add_buys(&self, account_id: &str, count: usize) {
        self.shared.book().add_buys(account_id, count);
    }

    /// Forgets every MCP session, as a restart would.
    pub fn forget_sessions(&self) {
        self.shared.book().sessions.clear();
    }

    /// Forgets every idempotency key, so that a resend runs again.
    pub fn forget_keys(&self) {
        self.shared.book().forget_keys();
    }

    /// Goes on carrying out writes and resumes, but withholds their replies.
    pub fn hold_replies(&self) {
        self.shared.replies.set(true);
    }

    /// Sends the withheld replies.
    pub fn release_replies(&self) {
        self.shared.replies.set(false);
    }

    /// Goes on finishing tasks, but withholds their callbacks and pushes.
    pub fn hold_callbacks(&self) {
        self.shared.callbacks.set(true);
    }

    /// Sends the withheld callbacks and pushes.
    pub fn release_callbacks(&self) {
        self.shared.callbacks.set(false);
    }

    /// Closes every connection and refuses new ones. Tasks run on, and nothing is forgotten.
    pub async fn go_down(&self) {
        self.listener.down().await;
    }

    /// Listens again on the same port.
    pub async fn come_back(&self) -> Result<(), SellerError> {
        self.listener.up().await.map_err(|cause| SellerError::Listen(self.address(), cause))
    }

    /// Takes only this token from now on.
    pub fn set_token(&self, token: &str) {
        lock(&self.shared.identity).token = token.into();
    }

    /// Stops taking the OAuth tokens issued so far.
    pub fn expire_tokens(&self) {
        lock(&self.shared.identity).issued.clear();
    }

    /// The published keys, as a JWKS.
    pub fn jwks(&self) -> Value {
        lock(&self.shared.identity).jwks()
    }

    /// The id of the key that signs.
    pub fn key_id(&self) -> String {
        lock(&self.shared.identity).current().signer.key_id().into()
    }

    /// Signs with a new key from now on, and returns its id. The old ones stay published.
    pub fn rotate_key(&self) -> String {
        lock(&self.shared.identity).rotate()
    }

    /// Stops publishing every key but the one that signs.
    pub fn retire_old_keys(&self) {
        let mut identity = lock(&self.shared.identity);
        identity.keys = vec![identity.current()];
    }

    /// Puts a key on the revocation list. It stays published, and goes on signing until the next rotation.
    pub fn revoke_key(&self, key_id: &str) {
        self.shared.revoke_key(key_id);
    }
}
