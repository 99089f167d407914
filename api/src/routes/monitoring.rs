//! Health, readiness and metrics. They need no token, so they show no tenant, order or operation.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use adcp_ledger_core::{Error, Ledger, LimitUsage, Overview, Tenants};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use jiff::Timestamp;
use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use tokio::{sync::Mutex, time::Instant};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::problem::Problem;

/// Anyone may scrape, so the database is asked at most this often.
const GAUGE_LIFETIME: Duration = Duration::from_secs(3);

/// Well inside Prometheus's default timeout, so that the counters arrive when the database does not answer.
const DATABASE_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Monitor {
    ledger: Ledger,
    gauges: Mutex<Option<(Instant, String)>>,
}

pub(crate) fn routes() -> OpenApiRouter<Arc<Monitor>> {
    OpenApiRouter::new().routes(routes!(health)).routes(routes!(readiness)).routes(routes!(metrics))
}

pub(crate) fn router(ledger: Ledger) -> Router {
    Router::from(routes()).with_state(Arc::new(Monitor { ledger, gauges: Mutex::default() }))
}

/// Whether the process is alive
#[utoipa::path(
    get, path = "/healthz", tag = "monitoring",
    responses((status = 200, description = "It is", body = String)),
)]
async fn health() -> &'static str {
    "ok\n"
}

/// Whether the database answers and its schema is usable
#[utoipa::path(
    get, path = "/readyz", tag = "monitoring",
    responses((status = 200, description = "It does", body = String), (status = 503, description = "It does not")),
)]
async fn readiness(State(monitor): State<Arc<Monitor>>) -> Result<&'static str, Problem> {
    let not_ready = |code, why| Problem::new(StatusCode::SERVICE_UNAVAILABLE, code, why);
    match tokio::time::timeout(DATABASE_PATIENCE, monitor.ledger.ready()).await {
        Ok(Ok(())) => Ok("ok\n"),
        Ok(Err(error)) => Err(not_ready(error.code(), error.to_string())),
        Err(_) => Err(not_ready("unavailable", "the database did not answer in time".into())),
    }
}

/// Prometheus metrics
#[utoipa::path(
    get, path = "/metrics", tag = "monitoring",
    responses((status = 200, description = "The metrics", body = String, content_type = "application/openmetrics-text")),
)]
async fn metrics(State(monitor): State<Arc<Monitor>>) -> Response {
    let mut text = monitor.gauges().await;
    encode_registry(&mut text, monitor.ledger.metrics())
        .and_then(|()| encode_eof(&mut text))
        .expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response()
}

impl Monitor {
    async fn gauges(&self) -> String {
        let mut cached = self.gauges.lock().await;
        if let Some((_, text)) = cached.as_ref().filter(|(read_at, _)| read_at.elapsed() < GAUGE_LIFETIME) {
            return text.clone();
        }
        let queries = self.ledger.queries();
        let read = async {
            Ok::<_, Error>((queries.overview(&Tenants::All).await?, queries.freezes(&Tenants::All).await?))
        };
        let overview = tokio::time::timeout(DATABASE_PATIENCE, read).await;
        let overview = overview
            .ok()
            .and_then(|read| read.inspect_err(|error| tracing::warn!(%error, "cannot read the gauges")).ok());
        let mut gauges = Gauges(Registry::with_prefix("adcp_ledger"));
        gauges.one(
            "database_up",
            "Whether the gauges could be read from the database",
            overview.is_some().into(),
        );
        if let Some((overview, freezes)) = &overview {
            gauges.describe(overview);
            gauges.one("freezes", "Freezes in force", freezes.len() as u64);
            let limits =
                tokio::time::timeout(DATABASE_PATIENCE, self.ledger.money().limits(&Tenants::All)).await;
            gauges.describe_limits(&limits.ok().and_then(Result::ok).unwrap_or_default());
        }
        let mut text = String::new();
        encode_registry(&mut text, &gauges.0).expect("writing to a string cannot fail");
        cached.insert((Instant::now(), text)).1.clone()
    }
}

type Labels = Vec<(&'static str, String)>;

struct Gauges(Registry);

impl Gauges {
    fn one(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value as i64);
        self.0.register(name, help, gauge);
    }

    /// A gauge per set of labels. `merge` joins the values of the tenants that share a seller.
    fn many(
        &mut self,
        name: &str,
        help: &str,
        merge: fn(u64, u64) -> u64,
        values: impl Iterator<Item = (Labels, u64)>,
    ) {
        let mut merged = BTreeMap::new();
        for (labels, value) in values {
            merged.entry(labels).and_modify(|sum| *sum = merge(*sum, value)).or_insert(value);
        }
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in merged {
            family.get_or_create(&labels).set(value as i64);
        }
        self.0.register(name, help, family);
    }

    fn describe_limits(&mut self, limits: &[LimitUsage]) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (period, allowance) in limits.iter().flat_map(|it| [("day", it.per_day), ("month", it.per_month)])
        {
            // A limit of zero is full on purpose.
            let Some(share) = allowance.and_then(|it| it.used.checked_div(it.limit)) else { continue };
            let gauge = family.get_or_create(&vec![("period", period.to_owned())]);
            gauge.set(gauge.get().max(share.round_dp(4).try_into().unwrap_or_default()));
        }
        self.0.register("limit_used_ratio", "The share that is used of the fullest limit", family);
    }

    fn describe(&mut self, overview: &Overview) {
        let age = |since: Option<Timestamp>| {
            since.map_or(0, |since| overview.now.duration_since(since).as_secs().max(0).unsigned_abs())
        };
        let of = |seller: &str| vec![("seller", seller.to_owned())];
        let queues = || {
            overview
                .queues
                .iter()
                .map(|it| (vec![("seller", it.seller.clone()), ("state", it.state.clone())], it))
        };
        let (sum, sellers) = (u64::saturating_add, || overview.sellers.iter().map(|it| (of(&it.seller), it)));
        self.many(
            "open_operations",
            "Operations not settled",
            sum,
            queues().map(|(labels, it)| (labels, it.count)),
        );
        self.many(
            "oldest_open_operation_age_seconds",
            "Time since the oldest operation in a state was staged",
            u64::max,
            queues().map(|(labels, it)| (labels, age(Some(it.oldest)))),
        );
        self.many(
            "overdue_seconds",
            "How long due work has waited for a worker",
            u64::max,
            sellers().map(|(labels, it)| (labels, age(it.overdue_since))),
        );
        self.many(
            "open_disputes",
            "Disputes not reviewed",
            sum,
            sellers().map(|(labels, it)| (labels, it.disputed)),
        );
        self.many(
            "seller_outage",
            "Sellers found down, or slowed for refusing calls, in the last two minutes",
            u64::max,
            overview.outages.iter().map(|it| {
                (
                    vec![
                        ("seller", it.seller.clone()),
                        ("state", if it.is_down { "down" } else { "slowed" }.into()),
                    ],
                    1,
                )
            }),
        );
        self.many(
            "key_location_change_age_seconds",
            "Time since a seller's callback keys last moved, for seven days",
            u64::min,
            overview.key_moves.iter().map(|it| (of(&it.seller), age(Some(it.at)))),
        );
        self.one("waiting_events", "Events not yet acknowledged", overview.outbox.waiting);
        self.one(
            "oldest_waiting_event_age_seconds",
            "Age of the oldest waiting event",
            age(overview.outbox.oldest),
        );
        self.one("dead_events", "Events that wait for a person to retry them", overview.outbox.dead);
    }
}
