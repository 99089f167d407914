//! Claiming due operations, and doing what each one is due for.

use tracing::Instrument;

use crate::{
    Error,
    ledger::Ledger,
    rules::{
        ids::OperationKey,
        incoming::Incoming,
        machine::{Input, Verdict, Work},
        parties::{Caller, Role},
        snapshot::Snapshot,
    },
    store::{Find, Topic, Wake},
};

/// An operation that this process has claimed. If it is not advanced, the claim lapses with the lease.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Due {
    key: OperationKey,
    /// Its tenant.
    pub tenant: String,
    /// Its seller.
    pub seller: String,
}

/// What a worker does to a ledger. It comes from [`Ledger::work`].
#[derive(Clone, Copy)]
pub struct Plumbing<'a> {
    pub(crate) ledger: &'a Ledger,
}

impl Plumbing<'_> {
    /// Claims up to `total` due operations, evenly among sellers. No seller gets more than `share`,
    /// counting those in `in_hand` (tenant, seller, how many), so a slow one delays no other.
    pub async fn claim_due(
        &self,
        total: usize,
        share: usize,
        in_hand: &[(&str, &str, usize)],
    ) -> Result<Vec<Due>, Error> {
        let claimed = self.ledger.store.claim_due(self.ledger.lease, total, share, in_hand).await?;
        Ok(claimed.into_iter().map(|(key, tenant, seller)| Due { key, tenant, seller }).collect())
    }

    /// Claims one operation if it is due, for a caller that sees its own write through with no worker.
    pub async fn claim_if_due(&self, caller: &Caller, id: &str) -> Result<Option<Due>, Error> {
        caller.require(Role::Buyer)?;
        let claimed = self.ledger.store.claim_if_due(&caller.tenant, id, self.ledger.lease).await?;
        Ok(claimed.map(|(key, tenant, seller)| Due { key, tenant, seller }))
    }

    /// Wakes when an operation may have become due.
    pub fn wake_for_work(&self) -> Wake {
        self.ledger.store.notifier.subscribe(Topic::Work)
    }

    /// Fires a claimed operation's timers, and makes the one call that is due: a send, a resume, a poll or a readback.
    ///
    /// `place` is dropped as soon as the operation costs the seller nothing of its own, which for a
    /// readback is while it waits for its account's shared scan.
    pub async fn advance(&self, due: &Due, place: impl Send) -> Result<(), Error> {
        let snapshot = self.ledger.store.load(Find::Key(due.key), false).await?;
        let (snapshot, work) = self.ledger.fire_timers(snapshot).await?;
        if let Some(work) = work {
            let id = snapshot.binding.id.clone();
            let done = self.ledger.perform(snapshot, work, place).await;
            done.inspect_err(
                |error| tracing::warn!(operation = &*id, ?work, %error, "the work will be tried again"),
            )?;
        }
        Ok(())
    }

    /// Fires a claimed operation's timers, and puts any call that is due back in the queue for a
    /// moment. It is for an operation that this process is already calling about.
    pub async fn postpone(&self, due: &Due) -> Result<(), Error> {
        let (snapshot, work) =
            self.ledger.fire_timers(self.ledger.store.load(Find::Key(due.key), false).await?).await?;
        if work.is_some() {
            self.ledger.store.postpone(due.key, snapshot.version).await?;
        }
        Ok(())
    }
}

impl Ledger {
    /// The plumbing of `adcp-ledger-worker`. It may change in any release.
    #[doc(hidden)]
    pub fn work(&self) -> Plumbing<'_> {
        Plumbing { ledger: self }
    }

    pub(crate) async fn fire_timers(&self, snapshot: Snapshot) -> Result<(Snapshot, Option<Work>), Error> {
        let fired = self.apply(snapshot, &Incoming::new(Input::Timer)).await?;
        Ok((fired.snapshot, if let Verdict::Work(work) = fired.verdict { Some(work) } else { None }))
    }

    pub(crate) async fn perform(
        &self,
        snapshot: Snapshot,
        work: Work,
        place: impl Send,
    ) -> Result<(), Error> {
        crate::failpoint::crash("after-claim");
        match work {
            Work::Send | Work::Resume => self.send(snapshot, work == Work::Resume).await.map(drop),
            Work::Poll | Work::GetTask => self.ask(snapshot, work).await,
            Work::Stop => self.stage_wanted_stop(snapshot).await,
            Work::ReadBack => {
                let span = snapshot.binding.call_span("readback");
                self.read_back(snapshot, place).instrument(span).await
            }
        }
    }
}
