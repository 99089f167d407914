//! A value that expires, and that one caller at a time fetches for all.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use crate::Failure;

/// Long enough for every waiter to share a failure, and for a seller that is down to get some rest.
const FAILURE_LIFE: Duration = Duration::from_secs(1);

type Outcome<T> = Result<Arc<T>, Failure>;

pub(super) struct Cached<T> {
    slot: Mutex<Option<(Instant, Outcome<T>)>>,
    flight: tokio::sync::Mutex<()>,
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self { slot: Mutex::default(), flight: tokio::sync::Mutex::default() }
    }
}

impl<T> Cached<T> {
    /// The value, from `load` if need be, which also says how long it lasts. If the caller that is
    /// loading gives up, the next in line takes over.
    pub async fn get<F>(&self, load: impl FnOnce() -> F) -> Outcome<T>
    where
        F: Future<Output = Result<(T, Duration), Failure>>,
    {
        if let Some(outcome) = self.fresh() {
            return outcome;
        }
        let _flight = self.flight.lock().await;
        if let Some(outcome) = self.fresh() {
            return outcome;
        }
        // Boxed, so that the rare path does not swell the future of every call.
        let (outcome, life) = match Box::pin(load()).await {
            Ok((value, life)) => (Ok(Arc::new(value)), life),
            Err(failure) => (Err(failure), FAILURE_LIFE),
        };
        *self.slot() = Some((Instant::now() + life, outcome.clone()));
        outcome
    }

    pub fn peek(&self) -> Option<Arc<T>> {
        self.fresh()?.ok()
    }

    pub fn holds(&self, value: &Arc<T>) -> bool {
        self.peek().is_some_and(|held| Arc::ptr_eq(&held, value))
    }

    /// Drops `value`, but not a successor that another caller has already fetched.
    pub fn forget(&self, value: &Arc<T>) {
        self.slot().take_if(|(_, held)| held.as_ref().is_ok_and(|held| Arc::ptr_eq(held, value)));
    }

    fn fresh(&self) -> Option<Outcome<T>> {
        self.slot().as_ref().filter(|(until, _)| Instant::now() < *until).map(|(_, outcome)| outcome.clone())
    }

    fn slot(&self) -> MutexGuard<'_, Option<(Instant, Outcome<T>)>> {
        self.slot.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
