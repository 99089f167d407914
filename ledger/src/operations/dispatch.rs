//! Getting a staged write, or a stored answer, past the gate and onto the wire.

use adcp_ledger_protocol::{Failure, Replay};
use jiff::Timestamp;

use super::permit::Permit;
use crate::{
    Error,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{
        ids::LeaseId,
        incoming::Incoming,
        intent::governance_token,
        machine::{Action, Begin, Input, Open, Reason, State, Verdict},
        parties::{Caller, Role},
        request,
        snapshot::Snapshot,
    },
    sellers::{
        gate::{Call, Closed, Pass, Visit},
        peers::Peer,
    },
    store::Find,
};

/// Whether a seller may be called for an operation now.
pub(crate) enum Reach {
    Open(Pass),
    /// No, and the operation now says why.
    Blocked(Box<Snapshot>),
}

/// How an operation's request passes the gate.
pub(super) fn call_to_send(snapshot: &Snapshot) -> Call {
    if snapshot.op.intent.is_stop() { Call::Stop } else { Call::Write }
}

/// How a question about an operation passes it.
pub(super) fn call_to_ask(snapshot: &Snapshot) -> Call {
    let guards_a_stop = snapshot.op.intent.resumes() && snapshot.op.is_settled();
    if snapshot.op.intent.is_stop() || guards_a_stop { Call::Stop } else { Call::Follow }
}

/// Whether all that it lacks is for its caller to send it.
fn is_ready(snapshot: &Snapshot) -> bool {
    snapshot.op.state() == State::Staged && !snapshot.op.holds().any() && snapshot.newer_state.is_none()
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
        let mut snapshot = self.store.load_to_send(Find::id(caller, id), &caller.tenant).await?;
        let needs_a_word = |open: &Open| {
            let is_stuck = open.barred.is_some() || open.obstacle == Some(Reason::CheckingRefusal);
            open.holds.any() || is_stuck || governance_context.is_some()
        };
        if snapshot.op.open().is_some_and(needs_a_word) {
            let peer = self.gate.authorize(Visit::of(&snapshot.binding, call_to_send(&snapshot))).await?;
            let request = governance_context.map(|token| request::governed(&snapshot, token)).transpose()?;
            let (by_operator, token) =
                (caller.role == Role::Operator, governance_context.map(governance_token));
            let release = Incoming {
                request,
                ..Incoming::action(&caller.principal, Action::Release { by_operator, token })
            };
            snapshot = self.commit(snapshot, &release, (&peer.seller).into()).await?.snapshot;
        }
        Ok(self.send_if_ready(snapshot).await?.view())
    }

    /// Records an attempt for a host that sends through its own transport. `replay` is what the
    /// seller declares. There is no permit if the operation may not be sent now.
    pub async fn begin(&self, caller: &Caller, id: &str, replay: Replay) -> Result<Option<Permit>, Error> {
        caller.require(Role::Buyer)?;
        let snapshot = self.store.load(Find::id(caller, id), true).await?;
        let Reach::Open(pass) = self.reach(&snapshot, call_to_send(&snapshot)).await? else {
            return Ok(None);
        };
        Ok(self.permit(snapshot, pass.peer, Some(replay)).await?.ok())
    }

    pub(crate) async fn send_if_ready(&self, mut snapshot: Snapshot) -> Result<Snapshot, Error> {
        if !is_ready(&snapshot) {
            return Ok(snapshot);
        }
        snapshot.forget_large_request();
        let ledger = self.clone();
        let sent = self.sends.spawn(async move { ledger.send_first(snapshot).await }).await;
        sent.map_err(|_| Error::Unavailable("the ledger is shutting down".into()))?
    }

    /// Queues a send that no caller waits on. Past the queue's bound it is left to the workers.
    pub(crate) async fn send_if_there_is_room(
        &self,
        mut snapshot: Snapshot,
        peer: &Peer,
    ) -> Result<(), Error> {
        let place = peer.connection.queue.try_acquire();
        if is_ready(&snapshot)
            && snapshot.op.reason().is_none()
            && (place.is_ok() || snapshot.op.intent.is_stop())
        {
            snapshot.request = None;
            self.send_first(snapshot).await?;
        }
        Ok(())
    }

    /// A purchase that replaces a refused one has that one read back first.
    async fn send_first(&self, mut snapshot: Snapshot) -> Result<Snapshot, Error> {
        if snapshot.op.agenda.ask.read_back {
            let key = snapshot.key;
            Box::pin(self.read_back(snapshot, ())).await?;
            snapshot = self.store.load(Find::Key(key), false).await?;
            if snapshot.op.agenda.ask.read_back {
                return Ok(snapshot);
            }
        }
        self.send(snapshot, false).await
    }

    /// Sends the frozen request, or else the stored resume input.
    pub(crate) async fn send(&self, mut snapshot: Snapshot, is_resume: bool) -> Result<Snapshot, Error> {
        let pass = match self.reach(&snapshot, call_to_send(&snapshot)).await? {
            Reach::Open(pass) => pass,
            Reach::Blocked(snapshot) => return Ok(*snapshot),
        };
        let replay = match pass.peer.prepare().await {
            Ok(capabilities) => capabilities.replay,
            Err(failure) => {
                let (reason, wait) = match failure {
                    Failure::Unauthenticated(_) => (Reason::CredentialRefused, None),
                    Failure::TurnedAway { retry_after, .. } => (Reason::SellerBusy, retry_after),
                    _ => (Reason::SellerUnreachable, None),
                };
                let now = self.store.db.now().await?;
                let detail = snapshot.describe(&pass.peer.seller, &failure);
                return self.block(snapshot, reason, wait.map(|wait| now + wait), Some(detail)).await;
            }
        };
        if snapshot.request.is_none() {
            snapshot = self.store.load_to_send(Find::Key(snapshot.key), &snapshot.binding.tenant).await?;
        }
        match self.permit(snapshot, pass.peer.clone(), (!is_resume).then_some(replay)).await? {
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
        let lease = LeaseId(rand::random());
        let begin =
            replay.map_or(Input::BeginResume { lease }, |replay| Input::Begin(Begin { lease, replay }));
        // A commit whose acknowledgement was lost may have granted the lease, and giving that up leaves needless doubt.
        let committed =
            self.commit_patiently(snapshot, &Incoming::new(begin), &peer.seller, self.lease).await?;
        let permit = (committed.verdict == Verdict::Permit)
            .then(|| Permit::new(self, committed.snapshot.clone(), peer, lease, committed.decided));
        Ok(permit.flatten().ok_or_else(|| Box::new(committed.snapshot)))
    }

    /// Passes the gate for a call to the address that an operation was staged for.
    pub(crate) async fn reach(&self, snapshot: &Snapshot, call: Call) -> Result<Reach, Error> {
        match self.reach_anywhere(snapshot, call).await? {
            Reach::Open(pass) if !snapshot.binding.is_at(&pass.peer.seller) => Ok(Reach::Blocked(Box::new(
                self.block(snapshot.clone(), Reason::SellerMoved, None, None).await?,
            ))),
            reach => Ok(reach),
        }
    }

    /// The same for a readback, which may follow a seller that has moved.
    pub(crate) async fn reach_anywhere(&self, snapshot: &Snapshot, call: Call) -> Result<Reach, Error> {
        let (reason, until, detail) = match self.gate.enter(Visit::of(&snapshot.binding, call)).await {
            Ok(pass) => return Ok(Reach::Open(pass)),
            Err(Closed::Unavailable(error)) => return Err(error),
            Err(Closed::Denied(denial)) => (Reason::NotAuthorized, None, Some(denial.to_string())),
            Err(Closed::Down(error, until)) => (Reason::SellerUnreachable, Some(until), Some(error)),
            Err(Closed::Backoff(until)) => (Reason::SellerBusy, Some(until), None),
        };
        Ok(Reach::Blocked(Box::new(self.block(snapshot.clone(), reason, until, detail).await?)))
    }

    pub(crate) async fn block(
        &self,
        snapshot: Snapshot,
        reason: Reason,
        until: Option<Timestamp>,
        detail: Option<String>,
    ) -> Result<Snapshot, Error> {
        let incoming = Incoming { detail, ..Incoming::new(Input::Blocked { reason, until }) };
        Ok(self.apply(snapshot, &incoming).await?.snapshot)
    }
}
