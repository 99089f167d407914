//! Opening the way to an MCP seller: by a handshake, or without one in the stateless revision.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use url::Url;

use super::{
    exchange::{Answer, METHOD_NOT_FOUND, SESSION_HEADER},
    extract::items,
    link::{Extras, Link},
    redact,
    request::Request,
    route::{Route, client_for},
    token::Token,
};
use crate::{Failure, json};

const WITH_HANDSHAKE: &str = "2025-11-25";
/// The revision with no handshake and no session.
const STATELESS: &str = "2026-07-28";
const VERSION_HEADER: &str = "mcp-protocol-version";

/// What every request of the stateless revision says of its sender, as `params._meta`.
pub(super) fn stateless_meta() -> Value {
    json!({
        "io.modelcontextprotocol/protocolVersion": STATELESS,
        "io.modelcontextprotocol/clientCapabilities": {},
        "io.modelcontextprotocol/clientInfo": client_info(),
    })
}

fn client_info() -> Value {
    json!({"name": "adcp-ledger", "version": env!("CARGO_PKG_VERSION")})
}

/// The handshake comes first, because a session's broken stream can be resumed.
pub(super) async fn open(link: &Link, token: &Arc<Token>) -> Result<Route, Failure> {
    let mut route = plain(link, &link.endpoint.url)?;
    let (result, session) = match initialize(link, token, &route).await {
        Ok(Answer::Result { result, session, .. }) => (result, session),
        Ok(Answer::Error(reply)) => return Err(link.failure_of("initialize", &reply)),
        Err(failure) => return without_handshake(link, token, route, failure).await,
    };
    if result["protocolVersion"] == STATELESS {
        return Ok(stateless(route));
    }
    let version = result["protocolVersion"].as_str().and_then(|version| version.parse().ok());
    route.headers.insert(VERSION_HEADER, version.unwrap_or(HeaderValue::from_static(WITH_HANDSHAKE)));
    if let Some(mut session) = session {
        session.set_sensitive(true);
        route.headers.insert(SESSION_HEADER, session);
    }
    match send(link, token, &route, Request::notification("notifications/initialized")).await {
        // Servers that keep no state have no use for the notification, and some refuse it.
        Ok(_) | Err(Failure::Broken { .. }) => Ok(route),
        Err(failure) => Err(failure),
    }
}

async fn without_handshake(
    link: &Link,
    token: &Arc<Token>,
    route: Route,
    failure: Failure,
) -> Result<Route, Failure> {
    let (rpc_code, raw) = match &failure {
        Failure::Broken { rpc_code, raw, .. } => (*rpc_code, raw.clone()),
        Failure::Lost(detail) if detail.contains("redirects") => Default::default(),
        _ => return Err(failure),
    };
    let modern = stateless(route.clone());
    let lists_it = |versions: &Value| items(versions).iter().any(|version| version == STATELESS);
    if lists_it(&json::parse(&raw).unwrap_or_default()["error"]["data"]["supported"]) {
        return Ok(modern);
    }
    if let Ok(Answer::Result { result, .. }) =
        send(link, token, &modern, modern.plain("server/discover", json!({}))).await
        && lists_it(&result["supportedVersions"])
    {
        return Ok(modern);
    }
    match rpc_code {
        Some(METHOD_NOT_FOUND) => Ok(route),
        Some(_) => Err(failure),
        None => Err(misspelled(link, token).await.unwrap_or(failure)),
    }
}

/// Servers differ on whether a trailing slash counts. The other spelling is named and never used,
/// since keys and signatures are bound to the configured one.
async fn misspelled(link: &Link, token: &Arc<Token>) -> Option<Failure> {
    let url = &link.endpoint.url;
    let mut twin = url.clone();
    twin.set_path(&url.path().strip_suffix('/').map_or_else(|| format!("{}/", url.path()), Into::into));
    let route = plain(link, &twin).ok().filter(|_| twin != *url)?;
    matches!(initialize(link, token, &route).await, Ok(Answer::Result { .. })).then(|| {
        let (url, twin) = (redact::url(url), redact::url(&twin));
        Failure::NotSent(format!("{url} is no MCP endpoint, but {twin} is: the trailing slash counts"))
    })
}

fn plain(link: &Link, url: &Url) -> Result<Route, Failure> {
    let mut headers = HeaderMap::new();
    headers.insert("accept", HeaderValue::from_static("application/json, text/event-stream"));
    Ok(Route { url: url.clone(), http: client_for(link, url)?, headers, card: None, is_stateless: false })
}

fn stateless(mut route: Route) -> Route {
    route.headers.insert(VERSION_HEADER, HeaderValue::from_static(STATELESS));
    Route { is_stateless: true, ..route }
}

async fn initialize(link: &Link, token: &Arc<Token>, route: &Route) -> Result<Answer, Failure> {
    let params = json!({"protocolVersion": WITH_HANDSHAKE, "capabilities": {}, "clientInfo": client_info()});
    send(link, token, route, Request::plain("initialize", params)).await
}

async fn send(
    link: &Link,
    token: &Arc<Token>,
    route: &Route,
    request: Request<'_>,
) -> Result<Answer, Failure> {
    link.send(token, &Arc::new(route.clone()), request, Extras::default()).await
}
