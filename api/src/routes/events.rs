//! The routes under `/v1/events`.

use std::{num::NonZeroUsize, time::Duration};

use adcp_ledger_core::{Error, EventLease, OutboxFilter, OutboxItem, Role};
use axum::{
    body::Body,
    extract::State,
    http::{StatusCode, Uri},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::Instant;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{
    app::{App, Shared},
    auth::Auth,
    problem::{Problem, Reply, ok},
    query::{Paging, Params, patience},
};

const DEFAULT_CLAIM: usize = 100;

/// A claim that was dropped in mid-query would strand events until its lease lapsed, so a long
/// wait is made of short ones, and a shutdown is noticed between them.
const WAIT_STEP: Duration = Duration::from_secs(1);

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(claim_events))
        .routes(routes!(ack_events))
        .routes(routes!(list_events))
        .routes(routes!(retry_events))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Claim {
    /// The most events to take: 100 by default, and never more than 1000.
    #[schema(value_type = Option<usize>, minimum = 1)]
    limit: Option<NonZeroUsize>,
    /// How many seconds to wait for there to be any.
    #[schema(minimum = 0)]
    wait: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct Claimed<'a> {
    /// CloudEvents. Deduplicate on their `id`.
    #[schema(value_type = Vec<Object>)]
    items: Vec<&'a RawValue>,
    /// What acknowledges them. It is null if there are none.
    lease: Option<String>,
}

/// Claim events
///
/// They are handed out again unless they are acknowledged within `worker.lease`. It needs the buyer role.
#[utoipa::path(
    post, path = "/v1/events/claim", tag = "events", request_body = Option<Claim>,
    responses((status = 200, description = "The events that were due", body = Claimed)),
)]
async fn claim_events(State(app): State<App>, auth: Auth, uri: Uri, body: Body) -> Reply {
    let caller = auth.acting_as(Role::Buyer)?;
    Params::none(&uri)?;
    let (Claim { limit, wait }, _) = app.read(&caller, body).await?;
    let limit = limit.map_or(DEFAULT_CLAIM, usize::from);
    let wait = patience(wait.unwrap_or_default())
        .ok_or_else(|| Error::invalid("/wait", "must be a number of seconds from 0"))?;
    let deadline = Instant::now() + wait;
    let claim = loop {
        let step = deadline.saturating_duration_since(Instant::now()).min(WAIT_STEP);
        let claim = app.ledger.claim_events(&caller.tenant, limit, step).await?;
        if !claim.events.is_empty() || Instant::now() >= deadline || app.shutdown.is_cancelled() {
            break claim;
        }
    };
    let items: Result<Vec<_>, _> = claim.events.iter().map(|it| serde_json::from_slice(&it.body)).collect();
    let items = items.map_err(|_| Error::Unreadable("an event is not JSON".into()))?;
    ok(&Claimed { lease: (!items.is_empty()).then(|| claim.lease.0.to_string()), items })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Ack {
    /// The claim's lease. Null, the lease of an empty claim, acknowledges nothing.
    #[schema(value_type = Option<String>, format = "uuid", required)]
    #[serde(deserialize_with = "Option::deserialize")]
    lease: Option<Uuid>,
}

#[derive(Serialize, ToSchema)]
struct Acknowledged {
    /// How many events have left the outbox.
    acknowledged: usize,
}

/// Acknowledge a claim
#[utoipa::path(
    post, path = "/v1/events/ack", tag = "events", request_body = Ack,
    responses(
        (status = 200, description = "The events will not be handed out again", body = Acknowledged),
        (status = 409, description = "`lease_lapsed`: no event is under this lease any more"),
    ),
)]
async fn ack_events(State(app): State<App>, auth: Auth, uri: Uri, body: Body) -> Reply {
    let caller = auth.acting_as(Role::Buyer)?;
    Params::none(&uri)?;
    let (Ack { lease: Some(lease) }, _) = app.read(&caller, body).await? else {
        return ok(&Acknowledged { acknowledged: 0 });
    };
    match app.ledger.ack_events(&caller.tenant, EventLease(lease)).await? {
        0 => Err(Problem::new(
            StatusCode::CONFLICT,
            "lease_lapsed",
            "no event is under this lease: it was acknowledged already, or it lapsed and they were claimed again",
        )),
        acknowledged => ok(&Acknowledged { acknowledged }),
    }
}

/// One page of the outbox.
#[derive(Serialize, ToSchema)]
pub(crate) struct EventPage {
    /// The events, oldest first, without their content.
    pub(crate) items: Vec<OutboxItem>,
    /// What fetches the next page. It is null on the last.
    pub(crate) next_cursor: Option<String>,
}

impl Shared {
    /// The page of the outbox that `params` ask for.
    pub(crate) async fn event_page(&self, auth: &Auth, mut params: Params) -> Result<EventPage, Problem> {
        let (dead, cursor, size) =
            (params.flag("dead")?.filter(|dead| *dead), params.cursor(), params.page_size()?);
        let stream = params.text("stream");
        params.finish()?;
        let after = cursor.map(|cursor| cursor.parse()).transpose();
        let after = after.map_err(|_| Error::invalid("/cursor", "is not a next_cursor of this list"))?;
        let filter = OutboxFilter { dead, stream, after_seq: after };
        let mut items = self.ledger.events().list(&auth.tenants()?, &filter, size + 1).await?;
        let next_cursor = (items.len() > size).then(|| items[size - 1].seq.to_string());
        items.truncate(size);
        Ok(EventPage { items, next_cursor })
    }
}

/// List the events that no consumer has acknowledged
#[utoipa::path(
    get, path = "/v1/events", tag = "events",
    params(
        ("dead" = Option<bool>, Query, nullable = false, description = "Whether to list only dead letters"),
        ("stream" = Option<String>, Query, nullable = false, description = "Only those in this stream"),
        Paging,
    ),
    responses((status = 200, description = "One page", body = EventPage)),
)]
async fn list_events(State(app): State<App>, auth: Auth, uri: Uri) -> Reply {
    ok(&app.event_page(&auth, Params::of(&uri)).await?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Retry {
    /// One event's id. Without it, every dead letter of the tenant is retried.
    id: Option<String>,
    /// Only in this stream.
    stream: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Retried {
    /// How many events are due again.
    retried: u64,
}

/// Retry dead letters
///
/// It needs the operator role.
#[utoipa::path(
    post, path = "/v1/events/retry", tag = "events", request_body = Option<Retry>,
    responses((status = 200, description = "They are due again", body = Retried)),
)]
async fn retry_events(State(app): State<App>, auth: Auth, uri: Uri, body: Body) -> Reply {
    let caller = auth.acting_as(Role::Operator)?;
    Params::none(&uri)?;
    let (Retry { id, stream }, _room) = app.read(&caller, body).await?;
    ok(&Retried { retried: app.ledger.events().retry(&caller, stream.as_deref(), id.as_deref()).await? })
}
