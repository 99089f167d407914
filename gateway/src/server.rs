//! MCP's streamable HTTP transport, without sessions or streams.

use std::sync::Arc;

use adcp_ledger_core::{Caller, Error, Principal};
use adcp_ledger_http::{Received, answer_body};
use axum::{
    Router,
    body::Body,
    extract::{Path, Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::value::RawValue;
use url::{Host, Url};

use crate::{
    Gateway,
    gateway::Agent,
    rpc::{Fault, Message},
};

/// The most messages in one batch. Only MCP 2025-03-26 has batches.
const MAX_BATCH: usize = 16;
const MAX_BATCHED_RESULT_BYTES: usize = 256 << 10;

impl Gateway {
    /// The routes. They can be merged into any axum app.
    pub fn router(self) -> Router {
        // There is no stream to GET and no session to DELETE, and MCP's word for that is 405.
        let endpoint = post(serve).fallback(async || StatusCode::METHOD_NOT_ALLOWED);
        crate::identity::routes()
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
    let (principal, caller) = gateway.authenticate(headers)?;
    let agent = Agent {
        gateway: &gateway,
        principal: &principal,
        caller: &caller,
        relay: gateway.ledger.relay(&caller, &seller).await?,
        traceparent: text(headers, "traceparent"),
    };
    let mut received = gateway.intake.read_for(&caller.tenant, body).await?;
    let body = std::mem::take(&mut received.body);
    let (is_batch, messages) = read(headers, body, Arc::new(received))?;
    let most = if is_batch { MAX_BATCHED_RESULT_BYTES } else { usize::MAX };
    let mut replies = join_all(messages.into_iter().map(|message| message.answer(&agent, most))).await;
    let (status, json) = match replies.pop() {
        None => return Ok(StatusCode::ACCEPTED.into_response()),
        Some(reply) if !is_batch => reply,
        Some(last) => {
            let replies: Vec<_> = replies.into_iter().chain([last]).map(|(_, json)| json).collect();
            (StatusCode::OK, [&b"["[..], &replies.join(&b','), b"]"].concat())
        }
    };
    Ok(respond(status, answer_body(json)?))
}

/// Whether the body is a batch, and its messages that need a reply.
fn read(headers: &HeaderMap, body: Bytes, room: Arc<Received>) -> Result<(bool, Vec<Message>), Fault> {
    let body = str::from_utf8(&body).map_err(Fault::not_json)?.trim_start_matches('\u{feff}').trim_start();
    if !body.starts_with('[') {
        return Ok((false, Message::read(headers, body, &room).into_iter().collect()));
    }
    let mut reader = serde_json::Deserializer::from_str(body);
    let messages = serde::Deserializer::deserialize_seq(&mut reader, Batch).map_err(Fault::not_json)?;
    reader.end().map_err(Fault::not_json)?;
    Ok((true, messages.iter().filter_map(|message| Message::read(headers, message.get(), &room)).collect()))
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

pub(crate) fn respond(status: StatusCode, json: Body) -> Response {
    let mut response = Response::new(json);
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
