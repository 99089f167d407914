//! Claiming due operations, and doing what each one is due for.

use adcp_ledger_protocol::{Failure, Reply};
use tracing::Instrument;
use uuid::Uuid;

use crate::{
    Caller, Error, Ledger, OperationView, Reason, Role, Wake,
    operations::commit::Change,
    operations::dispatch::Reach,
    rules::machine::{Channel, Input, Verdict, Work},
    store::snapshot::Snapshot,
    store::{Find, Topic},
};

/// An operation that this process has claimed. If it is not advanced, the claim lapses with the lease.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Due {
    key: Uuid,
    /// Its tenant.
    pub tenant: String,
    /// Its seller.
    pub seller: String,
}

impl Ledger {
    /// Claims up to `total` due operations, evenly among sellers. No seller gets more than `share`,
    /// counting those in `in_hand` (tenant, seller, how many), so a slow one delays no other.
    pub async fn claim_due(
        &self,
        total: usize,
        share: usize,
        in_hand: &[(&str, &str, usize)],
    ) -> Result<Vec<Due>, Error> {
        let claimed = self.store.claim_due(self.lease, total, share, in_hand).await?;
        Ok(claimed.into_iter().map(|(key, tenant, seller)| Due { key, tenant, seller }).collect())
    }

    /// Claims one operation if it is due, for a caller that sees its own write through with no worker.
    pub async fn claim_if_due(&self, caller: &Caller, id: &str) -> Result<Option<Due>, Error> {
        caller.require(Role::Buyer)?;
        let claimed = self.store.claim_if_due(&caller.tenant, id, self.lease).await?;
        Ok(claimed.map(|(key, tenant, seller)| Due { key, tenant, seller }))
    }

    /// Wakes when an operation may have become due.
    pub fn wake_for_work(&self) -> Wake {
        self.store.notifier.subscribe(Topic::Work)
    }

    /// Fires a claimed operation's timers, and makes the one call that is due: a send, a resume, a poll or a readback.
    ///
    /// `place` is dropped as soon as the operation costs the seller nothing of its own, which for a
    /// readback is while it waits for its account's shared scan.
    pub async fn advance(&self, due: &Due, place: impl Send) -> Result<(), Error> {
        let snapshot = self.load(Find::Key(due.key), false).await?;
        let (snapshot, work) = self.fire_timers(snapshot).await?;
        if let Some(work) = work {
            let id = snapshot.binding.id.clone();
            let done = self.perform(snapshot, work, place).await;
            done.inspect_err(
                |error| tracing::warn!(operation = id, ?work, %error, "the work will be tried again"),
            )?;
        }
        Ok(())
    }

    /// Fires a claimed operation's timers, and puts any call that is due back in the queue for a
    /// moment. It is for an operation that this process is already calling about.
    pub async fn postpone(&self, due: &Due) -> Result<(), Error> {
        let (snapshot, work) = self.fire_timers(self.load(Find::Key(due.key), false).await?).await?;
        if work.is_some() {
            self.store.postpone(due.key, snapshot.version).await?;
        }
        Ok(())
    }

    pub(crate) async fn fire_timers(&self, snapshot: Snapshot) -> Result<(Snapshot, Option<Work>), Error> {
        let policy = self.policy(&snapshot.binding).await;
        let applied = self.apply(snapshot, &policy, &Change::new(Input::Timer)).await?;
        Ok((applied.snapshot, if let Verdict::Work(work) = applied.verdict { Some(work) } else { None }))
    }

    pub(crate) async fn perform(
        &self,
        snapshot: Snapshot,
        work: Work,
        place: impl Send,
    ) -> Result<(), Error> {
        crate::failpoint::crash("after-claim");
        // The commit that begins an attempt checks this itself.
        if work != Work::Send
            && let Some(until) = self.store.backoff_until(&snapshot.binding, false).await?
        {
            return self.block(snapshot, Reason::SellerBusy, Some(until), None).await.map(drop);
        }
        match work {
            Work::Send | Work::Resume => self.send(snapshot, work == Work::Resume).await.map(drop),
            Work::Poll | Work::GetTask => self.ask(snapshot, work).await,
            Work::ReadBack => {
                let span = snapshot.binding.call_span("readback");
                self.read_back(snapshot, place).instrument(span).await
            }
        }
    }

    async fn ask(&self, snapshot: Snapshot, work: Work) -> Result<(), Error> {
        let Reach::Open(peer, slot) = self.reach(&snapshot, false).await? else { return Ok(()) };
        let (binding, op, client) = (&snapshot.binding, &snapshot.op, &peer.connection.client);
        let (channel, reply) = match (work, &op.seller_task_id, &op.continuation) {
            (Work::Poll, Some(task_id), _) => {
                let call = client.poll(task_id, binding.account()).instrument(binding.call_span("poll"));
                (Channel::Poll { epoch: op.epoch }, self.metrics.call(&binding.seller, "poll", call).await)
            }
            (Work::GetTask, _, Some(task)) => {
                let call = client.get_task(&task.task_id).instrument(binding.call_span("get_task"));
                (
                    Channel::GetTask { epoch: op.epoch },
                    self.metrics.call(&binding.seller, "get_task", call).await,
                )
            }
            (Work::Poll, ..) => {
                (Channel::Poll { epoch: op.epoch }, Err(Failure::NotSent("there is no task".into())))
            }
            _ => (Channel::GetTask { epoch: op.epoch }, Err(Failure::NotSent("there is no Task".into()))),
        };
        drop(slot);
        crate::failpoint::crash("after-poll");
        let snapshot = self.ready_to_scrub(snapshot, reply.as_ref().map_or(&[], |reply| &reply.raw)).await?;
        let change = snapshot.hear(&peer.seller, channel, reply)?;
        self.apply(snapshot, &peer.policy, &change).await.map(drop)
    }

    /// Records the answer to a poll that the host made through its own transport.
    pub async fn record_poll(&self, caller: &Caller, id: &str, reply: Reply) -> Result<OperationView, Error> {
        caller.require(Role::Buyer)?;
        let find = Find::id(caller, id);
        // Any other answer counts only if it is newer than the last news, which a guess may have missed.
        let is_completed = reply.payload.as_ref().is_some_and(|payload| payload["status"] == "completed");
        let guess =
            self.recent.guess(&find).filter(|guess| is_completed && guess.op.seller_task_id.is_some());
        let snapshot = match guess {
            Some(guess) => guess,
            None => self.load(find, false).await?,
        };
        let peer = self.peer(snapshot.binding.access()).await?;
        if snapshot.op.seller_task_id.is_none() {
            return Err(Error::Conflict {
                action: "record a poll of",
                id: id.into(),
                why: "it has no seller task",
            });
        }
        let change = snapshot.hear(&peer.seller, Channel::Poll { epoch: snapshot.op.epoch }, Ok(reply))?;
        Ok(self.apply(snapshot, &peer.policy, &change).await?.snapshot.view())
    }
}
