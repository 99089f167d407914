//! A semaphore that no one party can use up.

use std::{
    collections::{HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::oneshot;

tokio::task_local! {
    static CURRENT: Party;
}

/// Whom room is taken for, such as a tenant or a seller.
#[derive(Debug, Clone, Copy, Default)]
pub struct Party {
    key: u64,
    pub(super) is_urgent: bool,
}

impl Party {
    /// The party with this name.
    pub fn named(name: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        Self { key: hasher.finish(), is_urgent: false }
    }

    /// The same party, for work that must not wait for modest amounts of memory.
    pub fn urgent(self, is_urgent: bool) -> Self {
        Self { is_urgent, ..self }
    }

    /// Runs `work` with this as the [`current`](Self::current) party.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// The party that this task works for. Tasks that have named none count as one.
    pub fn current() -> Self {
        CURRENT.try_with(|party| *party).unwrap_or_default()
    }
}

/// A limited amount of something, such as bytes or calls in flight.
///
/// A party that already holds some gets more only while as much stays free as it would hold. So one that never
/// gives anything back ends up with half, two with a third each, and a newcomer still finds room. Among
/// the parties that may take more, the longest wait goes first.
#[derive(Clone)]
pub struct Pool(Arc<Mutex<State>>);

/// A part of a [`Pool`], given back when it is dropped.
pub struct Share {
    pool: Pool,
    party: u64,
    ticket: u64,
    amount: usize,
}

struct State {
    capacity: usize,
    free: usize,
    tickets: u64,
    held: HashMap<u64, usize>,
    waiting: HashMap<u64, VecDeque<Waiter>>,
}

struct Waiter {
    ticket: u64,
    amount: usize,
    wake: oneshot::Sender<()>,
}

impl Pool {
    /// A pool of this much.
    pub fn new(capacity: usize) -> Self {
        let (held, waiting) = (HashMap::new(), HashMap::new());
        Self(Arc::new(Mutex::new(State { capacity, free: capacity, tickets: 0, held, waiting })))
    }

    /// Waits for `amount`, or for the whole pool if that is less.
    pub async fn take(&self, party: Party, amount: usize) -> Share {
        let (share, granted) = self.ask(party, amount);
        drop(granted.await);
        share
    }

    /// The same, if it can be had at once.
    pub fn try_take(&self, party: Party, amount: usize) -> Option<Share> {
        let (share, mut granted) = self.ask(party, amount);
        granted.try_recv().is_ok().then_some(share)
    }

    /// How much is taken.
    pub fn in_use(&self) -> usize {
        let state = self.lock();
        state.capacity - state.free
    }

    fn ask(&self, Party { key: party, .. }: Party, amount: usize) -> (Share, oneshot::Receiver<()>) {
        let ((wake, granted), mut state) = (oneshot::channel(), self.lock());
        state.tickets += 1;
        let (ticket, amount) = (state.tickets, amount.min(state.capacity));
        state.waiting.entry(party).or_default().push_back(Waiter { ticket, amount, wake });
        state.grant();
        (Share { pool: self.clone(), party, ticket, amount }, granted)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn grant(&mut self) {
        loop {
            let heads = self.waiting.iter().map(|(party, queue)| (*party, &queue[0]));
            let within_share = heads.filter(|(party, head)| {
                self.held.get(party).is_none_or(|held| held + 2 * head.amount <= self.free)
            });
            let next = within_share.min_by_key(|(_, head)| head.ticket);
            // Nothing passes one that does not fit yet, or it might wait for ever.
            let Some((party, head)) = next.filter(|(_, head)| head.amount <= self.free) else { return };
            let Some(waiter) = self.leave_queue(party, head.ticket) else { return };
            self.free -= waiter.amount;
            *self.held.entry(party).or_default() += waiter.amount;
            let _ = waiter.wake.send(());
        }
    }

    fn leave_queue(&mut self, party: u64, ticket: u64) -> Option<Waiter> {
        let queue = self.waiting.get_mut(&party)?;
        let waiter = queue.remove(queue.binary_search_by_key(&ticket, |waiter| waiter.ticket).ok()?);
        if queue.is_empty() {
            self.waiting.remove(&party);
        }
        waiter
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        if state.leave_queue(self.party, self.ticket).is_none() {
            state.free += self.amount;
            match state.held.get_mut(&self.party) {
                Some(held) if *held > self.amount => *held -= self.amount,
                _ => drop(state.held.remove(&self.party)),
            }
        }
        state.grant();
    }
}

#[cfg(test)]
mod tests {
    use std::{
        iter::from_fn,
        pin::pin,
        task::{Context, Poll, Waker},
    };

    use super::*;

    fn poll<T>(future: std::pin::Pin<&mut impl Future<Output = T>>) -> Poll<T> {
        future.poll(&mut Context::from_waker(Waker::noop()))
    }

    #[test]
    fn each_greedy_party_leaves_half_of_what_it_finds() {
        let pool = Pool::new(64);
        let greed = |name| from_fn(|| pool.try_take(Party::named(name), 1)).collect::<Vec<_>>();
        let shares = ["a", "b", "c"].map(greed);
        assert_eq!(shares.each_ref().map(Vec::len), [32, 16, 8]);
        drop(shares);
        assert_eq!(pool.in_use(), 0);
        assert!(pool.lock().held.is_empty() && pool.lock().waiting.is_empty());
    }

    #[test]
    fn a_large_wait_is_not_passed_and_one_that_is_given_up_holds_nobody_back() {
        let (pool, [a, b, c]) = (Pool::new(10), ["a", "b", "c"].map(Party::named));
        let first = pool.try_take(a, 5).unwrap();
        let mut small = pin!(pool.take(c, 1));
        {
            let mut large = pin!(pool.take(b, 99));
            assert!(poll(large.as_mut()).is_pending() && poll(small.as_mut()).is_pending());
        }
        assert!(poll(small).is_ready());
        let mut large = pin!(pool.take(b, 99));
        assert!(poll(large.as_mut()).is_pending());
        drop(first);
        assert!(poll(large).is_ready());
        assert_eq!(pool.in_use(), 0);
    }
}
