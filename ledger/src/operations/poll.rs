//! Asking a seller about its task.

use adcp_ledger_protocol::{Failure, Reply};
use tracing::Instrument;

use super::dispatch::{Reach, call_to_ask};
use crate::{
    Error,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{
        machine::{Channel, Work},
        parties::{Caller, Role},
        redact,
        snapshot::Snapshot,
    },
    sellers::gate::{Call, Visit},
    store::Find,
};

impl Ledger {
    /// Records the answer to a poll that the host made through its own transport.
    pub async fn record_poll(&self, caller: &Caller, id: &str, reply: Reply) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let snapshot = self.store.load(Find::id(caller, id), false).await?;
        let peer = self.gate.authorize(Visit::of(&snapshot.binding, Call::Follow)).await?;
        if snapshot.op.seller_task_id.is_none() {
            return Err(Error::Conflict {
                action: "record a poll of",
                id: id.into(),
                why: "it has no seller task",
            });
        }
        let incoming =
            snapshot.hear(&peer.seller, Channel::Poll { epoch: snapshot.op.agenda.epoch }, Ok(reply))?;
        Ok(self.commit(snapshot, &incoming, (&peer.seller).into()).await?.snapshot.view())
    }

    /// Polls the seller's task, or fetches the A2A Task.
    pub(super) async fn ask(&self, snapshot: Snapshot, work: Work) -> Result<(), Error> {
        let Reach::Open(pass) = self.reach(&snapshot, call_to_ask(&snapshot)).await? else { return Ok(()) };
        let (binding, op, peer) = (&snapshot.binding, &snapshot.op, pass.peer.clone());
        let (client, epoch) = (&peer.connection.client, op.agenda.epoch);
        let reply = match (work, &op.seller_task_id, &op.continuation) {
            (Work::Poll, Some(task_id), _) => {
                let call = client.poll(task_id, binding.account()).instrument(binding.call_span("poll"));
                self.metrics.call(&binding.seller, "poll", pass.read(call)).await
            }
            (Work::GetTask, _, Some(task)) => {
                let call = client.get_task(&task.task_id).instrument(binding.call_span("get_task"));
                self.metrics.call(&binding.seller, "get_task", pass.read(call)).await
            }
            _ => Err(Failure::NotSent("there is no task".into())),
        };
        drop(pass);
        crate::failpoint::crash("after-poll");
        let channel = if work == Work::Poll { Channel::Poll { epoch } } else { Channel::GetTask { epoch } };
        let snapshot = self.ready_to_scrub(snapshot, reply.as_ref().map_or(&[], |reply| &reply.raw)).await?;
        let incoming = snapshot.hear(&peer.seller, channel, reply)?;
        self.commit(snapshot, &incoming, (&peer.seller).into()).await.map(drop)
    }

    /// Adds the frozen request if `raw` may echo its governance token, which only the request holds.
    pub(super) async fn ready_to_scrub(&self, mut snapshot: Snapshot, raw: &[u8]) -> Result<Snapshot, Error> {
        if redact::may_hold_a_token(raw) {
            self.store.consult_request(&mut snapshot).await?;
        }
        Ok(snapshot)
    }
}
