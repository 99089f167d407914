//! Sending. An attempt is committed before its first byte leaves, and only that commit makes a [`Permit`].

use std::time::Duration;

use adcp_ledger_protocol::{
    Failure, Replay, Reply,
    client::{Continuation, NativePush, Write},
    json,
};
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::Value;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};
use tracing::Instrument;

use crate::{
    AccessError, Callbacks, Caller, Error, Ledger, OperationView, Reason, Role, State,
    operations::commit::Change,
    rules::machine::{Action, Channel, Input, Purpose, Verdict},
    rules::request::within,
    sellers::peers::Peer,
    store::Find,
    store::snapshot::{Snapshot, parse},
};

/// How long a reply, which exists only in this process, is offered to a database that is down.
const PERSISTENCE: Duration = Duration::from_secs(60);

/// The right to put one operation's request on the wire once.
///
/// Dropping it is safe: the lease runs out, and the attempt counts as one that may have arrived.
pub struct Permit {
    ledger: Ledger,
    snapshot: Snapshot,
    peer: Peer,
    lease: u64,
    channel: Channel,
    request: Bytes,
    deadline: Instant,
}

impl Permit {
    /// A permit, if the committed snapshot shows this lease.
    pub(crate) fn new(
        ledger: &Ledger,
        mut snapshot: Snapshot,
        peer: Peer,
        lease: u64,
        decided: Instant,
    ) -> Option<Self> {
        let frozen = snapshot.request.take()?;
        let held = snapshot.op.lease.filter(|held| held.id == lease)?;
        // Half the lease is left for the first renewal, so a send that starts in time is covered throughout.
        let mut good_for = peer.policy.lease / 2;
        let (channel, request) = match held.purpose {
            Purpose::Attempt(attempt) => {
                let time_left = snapshot.op.send_before.duration_since(held.until - peer.policy.lease);
                good_for = good_for.min(time_left.try_into().unwrap_or_default());
                (Channel::Reply { attempt }, frozen)
            }
            Purpose::Resume => {
                let input = snapshot.op.continuation.as_ref()?.input.as_ref()?;
                (Channel::Resume { lease }, json::canonical(&with_members(&frozen, input).ok()?).into())
            }
        };
        let deadline = decided + good_for;
        Some(Self { ledger: ledger.clone(), snapshot, peer, lease, channel, request, deadline })
    }

    /// Sends through the host's own transport, renews the lease meanwhile, and records the reply.
    ///
    /// `send` gets the exact JSON of the tool's arguments and a deadline. It must put them on the wire
    /// at most once, not after the deadline, and give up within the seller's `timeout`.
    pub async fn send_with<F>(
        self,
        send: impl FnOnce(Bytes, std::time::Instant) -> F,
    ) -> Result<OperationView, Error>
    where
        F: Future<Output = Result<Reply, Failure>>,
    {
        let reply = self.leased(send(self.request.clone(), self.deadline.into_std())).await;
        Ok(self.record(reply).await?.view())
    }

    pub(crate) async fn send(self) -> Result<Snapshot, Error> {
        let (binding, op) = (&self.snapshot.binding, &self.snapshot.op);
        let is_resume = matches!(self.channel, Channel::Resume { .. });
        let push = binding
            .push_url(self.snapshot.key)
            .filter(|_| !is_resume)
            .map(|url| (url, self.snapshot.secrets.push()));
        let task = op.continuation.as_ref().filter(|_| is_resume);
        let write = Write {
            tool: &binding.tool,
            arguments: &self.request,
            deadline: self.deadline.into_std(),
            push: push.as_ref().map(|(url, secret)| NativePush { url, secret }),
            continues: task.map(|task| Continuation {
                task_id: &task.task_id,
                context_id: task.context_id.as_deref().unwrap_or_default(),
            }),
            legacy_callback: binding.public_url.is_some()
                && matches!(binding.callbacks, Callbacks::Hmac | Callbacks::Bearer),
            traceparent: binding.traceparent.as_deref(),
        };
        let name = if is_resume { "resume" } else { "write" };
        // Each wrapper would hold two copies of it.
        let call = Box::pin(self.peer.connection.client.write(write)).instrument(binding.call_span(name));
        let reply = self.leased(self.ledger.metrics.call(&binding.seller, name, call)).await;
        self.record(reply).await
    }

    async fn leased(&self, call: impl Future<Output = Result<Reply, Failure>>) -> Result<Reply, Failure> {
        crate::failpoint::crash("before-send");
        if Instant::now() >= self.deadline {
            return Err(Failure::NotSent("the permit ran out before the send began".into()));
        }
        let renew = async {
            let (mut snapshot, renewal) = (None, Change::new(Input::Renew { lease: self.lease }));
            loop {
                tokio::time::sleep(self.peer.policy.lease / 4).await;
                let known = snapshot.take().unwrap_or_else(|| self.snapshot.clone());
                match Box::pin(self.ledger.apply(known, &self.peer.policy, &renewal)).await {
                    Ok(applied) if applied.verdict != Verdict::Permit => return std::future::pending().await,
                    applied => snapshot = applied.ok().map(|applied| applied.snapshot),
                }
            }
        };
        let reply = tokio::select! { biased; reply = call => reply, never = renew => never };
        crate::failpoint::crash("after-send");
        reply
    }

    async fn record(self, reply: Result<Reply, Failure>) -> Result<Snapshot, Error> {
        drop(self.request);
        let change = self.snapshot.hear(&self.peer.seller, self.channel, reply)?;
        Ok(self
            .ledger
            .apply_patiently(self.snapshot, &self.peer.policy, &change, PERSISTENCE)
            .await?
            .snapshot)
    }
}

/// The frozen request with some members put in place.
pub(crate) fn with_members(frozen: &[u8], members: &Value) -> Result<Value, Error> {
    let mut request: Value = parse(frozen)?;
    for (name, value) in members.as_object().into_iter().flatten() {
        match (name.as_str(), value.as_object(), request[name].as_object_mut()) {
            // The marker lives in the context, so that is added to and never replaced.
            ("context", Some(added), Some(context)) => context.extend(added.clone()),
            _ => request[name] = value.clone(),
        }
    }
    Ok(request)
}

/// Whether a seller may be called for an operation now.
pub(crate) enum Reach {
    Open(Peer, OwnedSemaphorePermit),
    /// No, and the operation now says why.
    Blocked(Box<Snapshot>),
}

impl From<AccessError> for Error {
    fn from(error: AccessError) -> Self {
        match error {
            AccessError::Unavailable(why) => Self::Unavailable(why),
            denial => Self::Forbidden(denial.to_string()),
        }
    }
}

impl Ledger {
    /// Sends a staged operation and returns once its reply is recorded. A held one is released
    /// first, with `governance_context` put in its request if one is given.
    ///
    /// It is safe to call at any time and from many processes: an operation that is not waiting to
    /// be sent is returned as it is. Dropping the future does not interrupt the send.
    pub async fn dispatch(
        &self,
        caller: &Caller,
        id: &str,
        governance_context: Option<&str>,
    ) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let mut snapshot = self.load(Find::id(caller, id), true).await?;
        if !snapshot.op.is_settled() && (snapshot.op.held || governance_context.is_some()) {
            let peer = self.peer(snapshot.binding.access()).await?;
            let request = governance_context.map(|token| governed(&snapshot, token)).transpose()?;
            let release = Change {
                actor: Some(caller.principal.clone()),
                request,
                ..Change::new(Input::Acted(Action::Release))
            };
            snapshot = self.apply(snapshot, &peer.policy, &release).await?.snapshot;
        }
        if !snapshot.is_waiting_for_its_caller() {
            return Ok(snapshot.view());
        }
        let ledger = self.clone();
        let sent = self.sends.spawn(async move { ledger.send(snapshot, false).await }).await;
        Ok(sent.map_err(|_| Error::Unavailable("the ledger is shutting down".into()))??.view())
    }

    /// Records an attempt for a host that sends through its own transport. `replay` is what the
    /// seller declares. There is no permit if the operation may not be sent now.
    pub async fn begin(&self, caller: &Caller, id: &str, replay: Replay) -> Result<Option<Permit>, Error> {
        caller.require(Role::Buyer)?;
        let snapshot = self.load(Find::id(caller, id), true).await?;
        let Reach::Open(peer, _slot) = self.reach(&snapshot, false).await? else { return Ok(None) };
        Ok(self.permit(snapshot, peer, Some(replay)).await?.ok())
    }

    /// Queues a send that no caller waits on. Past the queue's bound it is left to the workers.
    pub(crate) async fn send_if_there_is_room(
        &self,
        mut snapshot: Snapshot,
        peer: &Peer,
    ) -> Result<(), Error> {
        if snapshot.is_waiting_for_its_caller()
            && let Ok(_place) = peer.connection.queue.try_acquire()
        {
            snapshot.request = None;
            self.send(snapshot, false).await?;
        }
        Ok(())
    }

    /// Sends the frozen request, or else the stored resume input.
    pub(crate) async fn send(&self, mut snapshot: Snapshot, is_resume: bool) -> Result<Snapshot, Error> {
        let (peer, _slot) = match self.reach(&snapshot, false).await? {
            Reach::Open(peer, slot) => (peer, slot),
            Reach::Blocked(snapshot) => return Ok(*snapshot),
        };
        let replay = match peer.connection.client.prepare().await {
            Ok(capabilities) => capabilities.replay,
            Err(failure) => {
                let (reason, wait) = match failure {
                    Failure::Unauthenticated(_) => (Reason::CredentialRefused, None),
                    Failure::TurnedAway { retry_after, .. } => (Reason::SellerBusy, retry_after),
                    _ => (Reason::SellerUnreachable, None),
                };
                let now = self.store.db.now().await?;
                let detail = snapshot.describe(&peer.seller, &failure);
                return self.block(snapshot, reason, wait.map(|wait| now + wait), Some(detail)).await;
            }
        };
        if snapshot.request.is_none() {
            snapshot = self.load(Find::Key(snapshot.key), true).await?;
        }
        match self.permit(snapshot, peer, (!is_resume).then_some(replay)).await? {
            Ok(permit) => permit.send().await,
            Err(snapshot) => Ok(*snapshot),
        }
    }

    /// Begins an attempt under this replay declaration, or without one a resume.
    async fn permit(
        &self,
        snapshot: Snapshot,
        peer: Peer,
        replay: Option<Replay>,
    ) -> Result<Result<Permit, Box<Snapshot>>, Error> {
        let lease = rand::random();
        let begin = replay.map_or(Input::BeginResume { lease }, |replay| Input::Begin {
            lease,
            replay,
            account_held_until: None,
        });
        let begin = Change::new(begin);
        // A commit whose acknowledgement was lost may have granted the lease, and giving that up leaves needless doubt.
        let applied = self.apply_patiently(snapshot, &peer.policy, &begin, peer.policy.lease).await?;
        let permit = (applied.verdict == Verdict::Permit)
            .then(|| Permit::new(self, applied.snapshot.clone(), peer, lease, applied.decided));
        Ok(permit.flatten().ok_or_else(|| Box::new(applied.snapshot)))
    }

    /// Waits for a slot at the seller, and authorizes after the wait. Only a readback may follow a seller that has moved.
    pub(crate) async fn reach(&self, snapshot: &Snapshot, may_have_moved: bool) -> Result<Reach, Error> {
        let mut waited_for = None;
        let (reason, detail) = loop {
            let peer = match self.peer(snapshot.binding.access()).await {
                Ok(peer) if may_have_moved || snapshot.binding.is_at(&peer.seller) => peer,
                Ok(_) => break (Reason::SellerMoved, None),
                Err(AccessError::Unavailable(why)) => return Err(Error::Unavailable(why)),
                Err(denial) => break (Reason::NotAuthorized, Some(denial.to_string())),
            };
            let slots = peer.connection.slots.clone();
            match waited_for.take().or_else(|| slots.clone().try_acquire_owned().ok()) {
                Some(slot) => return Ok(Reach::Open(peer, slot)),
                None => waited_for = slots.acquire_owned().await.ok(),
            }
        };
        Ok(Reach::Blocked(Box::new(self.block(snapshot.clone(), reason, None, detail).await?)))
    }

    pub(crate) async fn block(
        &self,
        snapshot: Snapshot,
        reason: Reason,
        until: Option<Timestamp>,
        detail: Option<String>,
    ) -> Result<Snapshot, Error> {
        let policy = self.policy(&snapshot.binding).await;
        let change = Change { detail, ..Change::new(Input::Blocked { reason, until }) };
        Ok(self.apply(snapshot, &policy, &change).await?.snapshot)
    }
}

impl Snapshot {
    fn is_waiting_for_its_caller(&self) -> bool {
        self.op.state == State::Staged && !self.op.held && self.newer_state.is_none()
    }
}

/// The token is outside the seller's idempotency hash, so it may differ between attempts.
fn governed(snapshot: &Snapshot, token: &str) -> Result<Bytes, Error> {
    let frozen = snapshot.request.as_deref().unwrap_or_default();
    let request = with_members(frozen, &serde_json::json!({ "governance_context": token }))?;
    snapshot.binding.tool()?.check_request(&request).map_err(|violations| within("", violations))?;
    Ok(json::canonical(&request).into())
}
