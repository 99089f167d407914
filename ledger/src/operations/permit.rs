//! One sending. An attempt is committed before its first byte leaves, and only that commit makes a [`Permit`].

use std::time::{Duration, Instant};

use adcp_ledger_protocol::{
    Failure, Reply,
    client::{Continuation, Moment, NativePush, Write},
    json,
};
use bytes::Bytes;
use tracing::Instrument;

use crate::{
    Error,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{
        ids::LeaseId,
        incoming::Incoming,
        machine::{Channel, Input, Purpose, Verdict},
        parties::Callbacks,
        request::with_members,
        snapshot::Snapshot,
    },
    sellers::peers::Peer,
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
    lease: LeaseId,
    channel: Channel,
    request: Bytes,
    decided: Moment,
    good_for: Duration,
}

impl Permit {
    /// A permit, if the committed snapshot shows this lease.
    pub(crate) fn new(
        ledger: &Ledger,
        mut snapshot: Snapshot,
        peer: Peer,
        lease: LeaseId,
        decided: Moment,
    ) -> Option<Self> {
        let held = snapshot.op.lease().filter(|held| held.id == lease)?;
        let frozen = snapshot.request.clone()?;
        snapshot.forget_large_request();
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
                (
                    Channel::Resume { lease },
                    json::canonical(&with_members(serde_json::from_slice(&frozen).ok()?, input)).into(),
                )
            }
        };
        Some(Self { ledger: ledger.clone(), snapshot, peer, lease, channel, request, decided, good_for })
    }

    /// The time left to begin sending in, which also runs out while the machine is suspended.
    fn time_left(&self) -> Duration {
        self.good_for.saturating_sub(self.decided.elapsed())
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
        let reply = self.leased(send(self.request.clone(), Instant::now() + self.time_left())).await;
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
            deadline: Instant::now() + self.time_left(),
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
        let call = self.peer.write(op.intent.is_stop(), call);
        let reply = self.leased(self.ledger.metrics.call(&binding.seller, name, call)).await;
        self.record(reply).await
    }

    async fn leased(&self, call: impl Future<Output = Result<Reply, Failure>>) -> Result<Reply, Failure> {
        crate::failpoint::crash("before-send");
        if self.time_left().is_zero() {
            return Err(Failure::NotSent("the permit ran out before the send began".into()));
        }
        let renew = async {
            let (mut snapshot, renewal) = (None, Incoming::new(Input::Renew { lease: self.lease }));
            loop {
                tokio::time::sleep(self.peer.policy.lease / 4).await;
                let known = snapshot.take().unwrap_or_else(|| self.snapshot.clone());
                match Box::pin(self.ledger.commit(known, &renewal, (&self.peer.seller).into())).await {
                    Ok(committed) if committed.verdict != Verdict::Permit => {
                        return std::future::pending().await;
                    }
                    committed => snapshot = committed.ok().map(|committed| committed.snapshot),
                }
            }
        };
        let reply = tokio::select! { biased; reply = call => reply, never = renew => never };
        crate::failpoint::crash("after-send");
        reply
    }

    async fn record(self, reply: Result<Reply, Failure>) -> Result<Snapshot, Error> {
        drop(self.request);
        let incoming = self.snapshot.hear(&self.peer.seller, self.channel, reply)?;
        Ok(self
            .ledger
            .commit_patiently(self.snapshot, &incoming, &self.peer.seller, PERSISTENCE)
            .await?
            .snapshot)
    }
}
