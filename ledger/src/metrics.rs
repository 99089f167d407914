//! What this process has done, for Prometheus. Labels are configured names and fixed words, never a seller's text.

use std::{sync::Arc, time::Instant};

use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};
use rust_decimal::prelude::ToPrimitive;

use crate::rules::money::{Charge, Period};
use crate::{Ledger, Source, State};

type Labels = Vec<(&'static str, String)>;
type Amounts = Family<Labels, Counter<f64, std::sync::atomic::AtomicU64>>;
type Counters = Family<Labels, Counter>;

#[derive(Clone)]
pub(crate) struct Metrics(Arc<Inner>);

struct Inner {
    registry: Registry,
    commits: Counter,
    decisions: Counter,
    settlements: Counters,
    events: Counters,
    committed: Amounts,
    freed: Amounts,
    limit_refusals: Counters,
    acknowledged: Counter,
    refused: Counter,
    callbacks: Counters,
    refused_callbacks: Counters,
    first_seen_keys: Counters,
    key_moves: Counters,
    calls: Family<Labels, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("adcp_ledger");
        let r = &mut registry;
        let seconds: fn() -> Histogram =
            || Histogram::new([0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0]);
        Self(Arc::new(Inner {
            commits: add(r, "commits", "Commits of decisions", Counter::default()),
            decisions: add(r, "decisions", "Decisions, of which many share a commit", Counter::default()),
            settlements: add(r, "settlements", "Operations settled", Family::default()),
            events: add(r, "events", "Events put in the outbox", Family::default()),
            committed: add(r, "committed", "Money that writes have committed", Family::default()),
            freed: add(r, "freed", "Money that was committed and no longer is", Family::default()),
            limit_refusals: add(r, "limit_refusals", "Writes that a limit refused", Family::default()),
            acknowledged: add(r, "acknowledged_events", "Events that a consumer took", Counter::default()),
            refused: add(r, "refused_events", "Failed attempts to deliver an event", Counter::default()),
            callbacks: add(
                r,
                "callbacks",
                "Authenticated callbacks, by how they were taken",
                Family::default(),
            ),
            refused_callbacks: add(r, "refused_callbacks", "Callbacks refused, by reason", Family::default()),
            first_seen_keys: add(
                r,
                "first_seen_keys",
                "Signing key ids seen for the first time",
                Family::default(),
            ),
            key_moves: add(r, "key_location_changes", "Times that a seller's keys moved", Family::default()),
            calls: add(r, "seller_call_seconds", "Calls to sellers", Family::new_with_constructor(seconds)),
            registry,
        }))
    }
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
}

impl Metrics {
    pub(crate) fn committed(&self, decisions: usize) {
        self.0.commits.inc();
        self.0.decisions.inc_by(decisions as u64);
    }

    pub(crate) fn settled(&self, seller: &str, state: State, source: Source) {
        let labels = labels([("seller", seller), ("state", state.as_str()), ("source", source.as_str())]);
        self.0.settlements.get_or_create(&labels).inc();
    }

    pub(crate) fn charged(&self, seller: &str, charges: &[Charge]) {
        for Charge { currency, committed, .. } in charges.iter().filter(|it| !it.committed.is_zero()) {
            let counters = if committed.is_sign_positive() { &self.0.committed } else { &self.0.freed };
            let labels = labels([("seller", seller), ("currency", currency.as_str())]);
            counters.get_or_create(&labels).inc_by(committed.abs().to_f64().unwrap_or_default());
        }
    }

    pub(crate) fn limit_refused(&self, period: Period) {
        self.0.limit_refusals.get_or_create(&labels([("period", period.as_str())])).inc();
    }

    pub(crate) fn event(&self, kind: &str) {
        self.0.events.get_or_create(&labels([("type", kind)])).inc();
    }

    pub(crate) fn acknowledged(&self, events: usize) {
        self.0.acknowledged.inc_by(events as u64);
    }

    pub(crate) fn refused(&self, events: usize) {
        self.0.refused.inc_by(events as u64);
    }

    pub(crate) fn callback(&self, seller: &str, outcome: &str) {
        self.0.callbacks.get_or_create(&labels([("seller", seller), ("outcome", outcome)])).inc();
    }

    pub(crate) fn refused_callback(&self, seller: &str, reason: &str) {
        self.0.refused_callbacks.get_or_create(&labels([("seller", seller), ("reason", reason)])).inc();
    }

    pub(crate) fn first_seen_key(&self, seller: &str, moved: bool) {
        let labels = labels([("seller", seller)]);
        self.0.first_seen_keys.get_or_create(&labels).inc();
        self.0.key_moves.get_or_create(&labels).inc_by(moved.into());
    }

    /// Times one call to a seller.
    pub(crate) async fn call<T>(&self, seller: &str, call: &str, future: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let output = future.await;
        let labels = labels([("seller", seller), ("call", call)]);
        self.0.calls.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
        output
    }
}

impl Ledger {
    /// This process's counters and histograms. It reads no database.
    pub fn metrics(&self) -> &Registry {
        &self.metrics.0.registry
    }
}
