//! Calls to a seller over MCP or A2A.
//!
//! A write is put on the wire at most once per call, and a [`Failure`] claims only what is proved
//! about it. Whether to send again is the caller's decision.

pub mod extract;

mod books;
mod cached;
mod card;
mod deadline;
mod endpoint;
mod event_stream;
mod exchange;
mod handshake;
mod link;
mod reads;
mod redact;
mod refusal;
mod request;
mod route;
mod token;
mod tools;

use std::{
    fmt,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use serde_json::Value;

pub(crate) use self::redact::whole_words;
pub use self::{
    books::{BuyPage, BuyQuery},
    deadline::Moment,
    endpoint::{AuthHeader, Credential, Endpoint, OAuth, Transport},
    event_stream::{EventStream, EventTooLarge},
    exchange::retry_after,
    extract::read_push,
    reads::Wording,
};
use self::{link::Link, route::Route};
use crate::{Capabilities, Failure, Reply, Secret, dialect::Complaint};

/// How long capabilities, an agent card and a tool list are trusted.
const REFRESH_AFTER: Duration = Duration::from_secs(300);
/// The life of what lasts until the seller refuses it.
const FOR_GOOD: Duration = Duration::from_secs(365 * 86_400);

/// One attempt at a write.
#[derive(Clone, Copy)]
pub struct Write<'a> {
    /// The tool's name.
    pub tool: &'a str,
    /// The frozen request, a JSON object. It is sent byte for byte.
    pub arguments: &'a [u8],
    /// The request is not sent after this moment. Its reply may come later.
    pub deadline: Instant,
    /// Registered only if the agent card offers push notifications.
    pub push: Option<NativePush<'a>>,
    /// The paused A2A Task that this write resumes.
    pub continues: Option<Continuation<'a>>,
    /// Whether the request holds `push_notification_config.authentication`, which asks for a signature.
    pub legacy_callback: bool,
    /// The W3C trace context to pass on.
    pub traceparent: Option<&'a str>,
}

/// Where an A2A seller should push the Task's updates.
#[derive(Clone, Copy)]
pub struct NativePush<'a> {
    /// Our receiver.
    pub url: &'a str,
    /// Registered both as the `token` and as Bearer authentication.
    pub secret: &'a str,
}

/// A paused A2A Task.
#[derive(Clone, Copy)]
pub struct Continuation<'a> {
    /// `Task.id`.
    pub task_id: &'a str,
    /// `contextId`.
    pub context_id: &'a str,
}

/// The client of one tenant at one endpoint. What it learns is kept per credential value, so a
/// rotated secret starts afresh.
pub struct Client {
    endpoint: Arc<Endpoint>,
    link: Mutex<Option<Arc<Link>>>,
}

impl Client {
    /// Does no I/O.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint: Arc::new(endpoint), link: Mutex::default() }
    }

    /// What it was made with.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Does all that a write needs beforehand: token, handshake or agent card, and capabilities,
    /// which last five minutes. Concurrent callers share one try, and a failure is remembered for
    /// a second. It is never `Lost`, `Gateway` or `Broken`, since no write was involved.
    pub async fn prepare(&self) -> Result<Arc<Capabilities>, Failure> {
        Ok(self.link()?.prepare().await?.0)
    }

    /// The same without calling anyone, if all of it is at hand.
    pub fn prepared(&self) -> Option<Arc<Capabilities>> {
        self.link().ok()?.prepared()
    }

    /// Puts the write on the wire at most once, and never after its deadline. A session or token
    /// that the seller refuses is forgotten and the failure returned, so that the caller can
    /// record the next attempt. A refusal in plain words becomes an error of the reply:
    /// `INVALID_REQUEST` if a framework checked the arguments, and otherwise `SELLER_ERROR`, which
    /// proves nothing.
    pub async fn write(&self, write: Write<'_>) -> Result<Reply, Failure> {
        self.link()?.write(write).await
    }

    /// Calls a read tool, with the version pin added and the reply mended. A member that only narrows
    /// or decorates the answer is left out if the seller refuses it, and an account that has moved is
    /// followed. It may renew the session or token.
    pub async fn read(&self, tool: &str, arguments: Value) -> Result<Reply, Failure> {
        self.link()?.read(tool, arguments).await
    }

    /// Like [`read`](Self::read), but a refusal in any form is a [`Failure`], with the seller's words.
    pub async fn answer(&self, tool: &str, arguments: Value) -> Result<Reply, Failure> {
        let link = self.link()?;
        let outcome = link.read(tool, arguments).await;
        match Complaint::of(&outcome) {
            Some(complaint) => Err(link.refusal(tool, &complaint, outcome).await),
            None => outcome,
        }
    }

    /// Reads a page of the seller's media buys, asking in the way that it answers. Buys that it does
    /// not know are simply absent.
    pub async fn media_buys(&self, query: BuyQuery<'_>) -> Result<BuyPage, Failure> {
        self.link()?.media_buys(query).await
    }

    /// How the seller's refusals have taught us to ask for this read.
    pub fn wording(&self, tool: &str) -> Wording {
        self.link().ok().and_then(|link| link.wordings().get(tool).cloned()).unwrap_or_default()
    }

    /// Calls a read tool with exactly these arguments, a JSON object, and mends nothing in the reply.
    /// An MCP seller's successful result is not parsed: it is in `raw`, and there is no `payload`.
    pub async fn relay(&self, tool: &str, arguments: &[u8]) -> Result<Reply, Failure> {
        let request = |route: &Route| {
            Ok(request::Request {
                is_relayed: route.card.is_none(),
                ..route.call(tool, arguments, None, None)
            })
        };
        self.link()?.ask(request, Link::reply).await
    }

    /// Asks an MCP seller for its tools, and gives them as it lists them. An A2A seller's skills are
    /// given in the same shape, with an open `inputSchema`. Empty if it publishes no list.
    pub async fn tools(&self) -> Result<Vec<Value>, Failure> {
        self.link()?.tool_list().await
    }

    /// Polls a seller's task under whichever name the seller gives that tool. The task's result
    /// is under `result`. A seller with no such tool gives `Broken` with the code -32601.
    pub async fn poll(&self, task_id: &str, account: Option<&Value>) -> Result<Reply, Failure> {
        let (_, reply) = self.link()?.poll(task_id, account).await?.ok_or_else(tools::no_poll_tool)?;
        Ok(reply)
    }

    /// The tool that [`poll`](Self::poll) uses. If none is listed, each is asked about a task that does not exist.
    pub async fn poll_tool(&self) -> Result<Option<&'static str>, Failure> {
        let link = self.link()?;
        match link.known_poll_tool().await? {
            Some(tool) => Ok(Some(tool.name())),
            None => Ok(link.poll("adcp-ledger-probe", None).await?.map(|(name, _)| name)),
        }
    }

    /// Whether the seller lists this tool; `None` if it publishes no list.
    pub async fn offers(&self, tool: &str) -> Result<Option<bool>, Failure> {
        self.link()?.offers(tool).await
    }

    /// Fetches an A2A Task. An answer about another Task is `Broken`.
    pub async fn get_task(&self, id: &str) -> Result<Reply, Failure> {
        let request = |route: &Route| match &route.card {
            Some(card) => Ok(card.get_task(id)),
            None => Err(Failure::NotSent("an MCP seller has no A2A Tasks".into())),
        };
        let reply = self.link()?.ask(request, Link::reply).await?;
        match &reply.native {
            Some(task) if task.id.as_deref() != Some(id) => {
                Err(exchange::broken("it is not the Task that we asked for".into(), None, &[]))
            }
            _ => Ok(reply),
        }
    }

    fn link(&self) -> Result<Arc<Link>, Failure> {
        let secrets = self.endpoint.secrets().map(Secret::reveal).collect::<Result<Vec<_>, _>>();
        let secrets = secrets.map_err(|error| Failure::NotSent(format!("no credential: {error}")))?;
        let mut link = self.link.lock().unwrap_or_else(PoisonError::into_inner);
        link.take_if(|link| link.secrets != secrets);
        Ok(link.get_or_insert_with(|| Arc::new(Link::new(self.endpoint.clone(), secrets))).clone())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.endpoint).finish()
    }
}
