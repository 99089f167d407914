//! MCP's streamable HTTP transport, without sessions or streams.

use std::sync::Arc;

use adcp_ledger_core::{Caller, Error, Principal};
use axum::{
    Router,
    extract::{Path, Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::future::join_all;
use serde_json::value::RawValue;
use url::{Host, Url};

use crate::{
    Gateway,
    gateway::Agent,
    rpc::{self, Fault},
};

/// The most messages in one batch. Only MCP 2025-03-26 has batches.
const MAX_BATCH: usize = 16;

impl Gateway {
    /// The routes. They can be merged into any axum app.
    pub fn router(self) -> Router {
        // There is no stream to GET and no session to DELETE, and MCP's word for that is 405.
        let endpoint = post(serve).fallback(async || StatusCode::METHOD_NOT_ALLOWED);
        Router::new()
            .route("/mcp/{seller}", endpoint.clone())
            .route("/mcp/{seller}/", endpoint)
            .with_state(Arc::new(self))
    }

    /// A page on another site must not use a browser to reach the gateway.
    fn check_origin(&self, headers: &HeaderMap) -> Result<(), Fault> {
        let is_ours = |origin: &HeaderValue| {
            let Some(origin) = origin.to_str().ok().and_then(|text| Url::parse(text).ok()) else {
                return false;
            };
            match (&self.public_url, origin.host()) {
                (Some(public), _) => public.origin() == origin.origin(),
                (None, Some(Host::Ipv4(address))) => address.is_loopback(),
                (None, Some(Host::Ipv6(address))) => address.is_loopback(),
                (None, host) => host == Some(Host::Domain("localhost")),
            }
        };
        match headers.get_all(header::ORIGIN).iter().all(is_ours) {
            true => Ok(()),
            false => Err(Fault::http(StatusCode::FORBIDDEN, "the Origin header is not the gateway's own")),
        }
    }

    fn authenticate(&self, headers: &HeaderMap) -> Result<(Arc<Principal>, Caller), Fault> {
        let bearer = text(headers, "authorization")
            .and_then(|value| value.split_once(' '))
            .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token));
        let mut tokens = bearer.into_iter().chain(text(headers, "x-adcp-auth")).map(str::trim);
        let principal = tokens.find_map(|token| self.directory.authenticate(token)).ok_or_else(|| {
            let why = "send a principal's token as `Authorization: Bearer TOKEN` or in `x-adcp-auth`";
            Fault::http(StatusCode::UNAUTHORIZED, why)
        })?;
        // Two headers join into a name that no tenant has, so neither is picked by chance.
        let named = headers.get_all("x-tenant").iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        let tenant = named.map(String::from).reduce(|first, next| first + "," + &next);
        match principal.caller(tenant.as_deref()) {
            Ok(caller) => Ok((principal, caller)),
            Err(Error::Invalid(_)) => {
                Err(Fault::http(StatusCode::BAD_REQUEST, "name one of this principal's tenants in X-Tenant"))
            }
            Err(error) => Err(error.into()),
        }
    }
}

async fn serve(
    State(gateway): State<Arc<Gateway>>,
    Path(seller): Path<String>,
    request: Request,
) -> Result<Response, Fault> {
    let (head, body) = request.into_parts();
    let headers = &head.headers;
    gateway.check_origin(headers)?;
    let (_principal, caller) = gateway.authenticate(headers)?;
    let agent = Agent {
        gateway: &gateway,
        caller: &caller,
        relay: gateway.ledger.relay(&caller, &seller).await?,
        traceparent: text(headers, "traceparent"),
    };
    let received = gateway.intake.read(body).await?;
    let body = received.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&received.body);
    let body = str::from_utf8(body).map_err(Fault::not_json)?;
    let reply = match body.trim_start().starts_with('[') {
        true => batch(&agent, headers, body).await?.map(|json| (StatusCode::OK, json)),
        false => rpc::answer(&agent, headers, body).await,
    };
    Ok(reply.map_or(StatusCode::ACCEPTED.into_response(), |(status, json)| respond(status, json)))
}

async fn batch(agent: &Agent<'_>, headers: &HeaderMap, body: &str) -> Result<Option<Vec<u8>>, Fault> {
    let mut reader = serde_json::Deserializer::from_str(body);
    let messages = serde::Deserializer::deserialize_seq(&mut reader, Batch).map_err(Fault::not_json)?;
    reader.end().map_err(Fault::not_json)?;
    let replies = join_all(messages.iter().map(|message| rpc::answer(agent, headers, message.get()))).await;
    let replies: Vec<_> = replies.into_iter().flatten().map(|(_, json)| json).collect();
    Ok((!replies.is_empty()).then(|| [&b"["[..], &replies.join(&b','), b"]"].concat()))
}

/// Reads a batch, and stops as soon as it is too long.
struct Batch;

impl<'de> serde::de::Visitor<'de> for Batch {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "a batch of 1 to {MAX_BATCH} messages")
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let messages = std::iter::from_fn(|| items.next_element().transpose());
        let messages: Self::Value = messages.take(MAX_BATCH + 1).collect::<Result<_, _>>()?;
        match messages.len() {
            1..=MAX_BATCH => Ok(messages),
            length => Err(serde::de::Error::invalid_length(length, &self)),
        }
    }
}

pub(crate) fn respond(status: StatusCode, json: Vec<u8>) -> Response {
    let mut response = Response::new(json.into());
    *response.status_mut() = status;
    let mut set = |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
    set(header::CONTENT_TYPE, "application/json");
    match status {
        StatusCode::UNAUTHORIZED => set(header::WWW_AUTHENTICATE, "Bearer realm=\"adcp-ledger\""),
        StatusCode::SERVICE_UNAVAILABLE => set(header::RETRY_AFTER, "1"),
        _ => None,
    };
    response
}

pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}
