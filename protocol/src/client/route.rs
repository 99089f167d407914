//! Where calls go and how they are worded, found by the MCP handshake or from the A2A agent card.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue};
use serde_json::json;
use url::Url;

use super::{
    Continuation, FOR_GOOD, NativePush, REFRESH_AFTER, Transport,
    card::Card,
    exchange::{self, Answer, METHOD_NOT_FOUND, SESSION_HEADER},
    extract,
    link::{Extras, Link},
    redact,
    request::Request,
    token::Token,
};
use crate::{Failure, Reply, json};

const MCP_VERSION: &str = "2025-11-25";

pub(super) struct Route {
    pub url: Url,
    pub http: reqwest::Client,
    pub headers: HeaderMap,
    /// `None` over MCP.
    pub card: Option<Card>,
}

impl Route {
    /// A session is kept until the seller forgets it, so that we leave no trail of idle ones. The
    /// regular call for capabilities finds that out before a write would.
    pub async fn open(link: &Link, token: &Arc<Token>) -> Result<(Self, Duration), Failure> {
        match link.endpoint.transport {
            Transport::Mcp => Ok((Self::handshake(link, token).await?, FOR_GOOD)),
            Transport::A2a => Ok((Self::discover(link, token).await?, REFRESH_AFTER)),
        }
    }

    pub fn call<'a>(
        &self,
        tool: &'a str,
        arguments: &[u8],
        push: Option<NativePush<'_>>,
        continues: Option<Continuation<'_>>,
    ) -> Request<'a> {
        match &self.card {
            Some(card) => card.send_message(tool, arguments, push, continues),
            None => Request::new("tools/call", Some(tool), |out| {
                out.raw(r#"{"name":"#).value(tool).raw(r#","arguments":"#).raw(arguments).raw("}");
            }),
        }
    }

    pub fn reply(&self, answer: Answer) -> Result<Reply, Failure> {
        match answer {
            Answer::Error(reply) => Ok(*reply),
            Answer::Result { raw, result, .. } if self.card.is_none() => Ok(extract::mcp(raw, result)),
            Answer::Result { raw, result, .. } => extract::a2a(raw.clone(), result).ok_or_else(|| {
                exchange::broken("it is neither an A2A Task nor a Message".into(), None, &raw)
            }),
        }
    }

    async fn handshake(link: &Link, token: &Arc<Token>) -> Result<Self, Failure> {
        let url = &link.endpoint.url;
        let http = client_for(link, url)?;
        let route = |headers: &HeaderMap| Self {
            url: url.clone(),
            http: http.clone(),
            headers: headers.clone(),
            card: None,
        };
        let mut headers = HeaderMap::new();
        headers.insert("accept", HeaderValue::from_static("application/json, text/event-stream"));
        let client = json!({"name": "adcp-ledger", "version": env!("CARGO_PKG_VERSION")});
        let params = json!({"protocolVersion": MCP_VERSION, "capabilities": {}, "clientInfo": client});
        let hello = Request::plain("initialize", params);
        let (result, session) =
            match link.send(token, &route(&headers).into(), hello, Extras::default()).await {
                Ok(Answer::Result { result, session, .. }) => (result, session),
                Ok(Answer::Error(reply)) => return Err(link.failure_of("initialize", &reply)),
                Err(Failure::Broken { rpc_code: Some(METHOD_NOT_FOUND), .. }) => return Ok(route(&headers)),
                Err(failure) => return Err(failure),
            };
        let version = result["protocolVersion"].as_str().and_then(|version| version.parse().ok());
        headers.insert("mcp-protocol-version", version.unwrap_or(HeaderValue::from_static(MCP_VERSION)));
        if let Some(mut session) = session {
            session.set_sensitive(true);
            headers.insert(SESSION_HEADER, session);
        }
        let ready = Request::notification("notifications/initialized");
        match link.send(token, &route(&headers).into(), ready, Extras::default()).await {
            // Servers that keep no state have no use for the notification, and some refuse it.
            Ok(_) | Err(Failure::Broken { .. }) => Ok(route(&headers)),
            Err(failure) => Err(failure),
        }
    }

    async fn discover(link: &Link, token: &Arc<Token>) -> Result<Self, Failure> {
        let card = fetch_card(link, token).await?;
        if token.value.is_some() && card.url.origin() != link.endpoint.url.origin() {
            return Err(Failure::NotSent(format!(
                "the agent card points to {}, but the credential may go only to {}; \
                 if that address is the seller's, configure it as the seller's URL",
                redact::url(&card.url),
                link.endpoint.url.origin().ascii_serialization(),
            )));
        }
        let http = client_for(link, &card.url)?;
        Ok(Self { url: card.url.clone(), http, headers: card.headers(), card: Some(card) })
    }
}

async fn fetch_card(link: &Link, token: &Arc<Token>) -> Result<Card, Failure> {
    let mut wants_credential = false;
    for location in Card::locations(&link.endpoint.url) {
        let unusable =
            |why: String| Failure::NotSent(format!("the agent card {} {why}", redact::url(&location)));
        let request = client_for(link, &location)?.get(location.clone()).headers(token.headers.clone());
        let (status, body) = exchange::fetch(request, link.endpoint.timeout)
            .await
            .map_err(|cause| unusable(format!("cannot be fetched: {cause}")))?;
        match (status.as_u16(), json::parse(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body))) {
            (200, Ok(card)) if card.is_object() => {
                return Card::parse(&card, &location)
                    .ok_or_else(|| unusable("names no JSON-RPC interface for A2A 1.0 or 0.3".into()));
            }
            // The next location may describe another agent, so a passing fault must not lead there.
            (status @ (408 | 429 | 500..), _) => return Err(unusable(format!("answered HTTP {status}"))),
            (status, _) => wants_credential |= status == 401,
        }
    }
    if wants_credential {
        link.refused(token);
        return Err(Failure::Unauthenticated("HTTP 401 for the agent card".into()));
    }
    Err(Failure::NotSent(format!(
        "{} has no agent card at /.well-known/agent-card.json or agent.json; redirects are not followed",
        redact::url(&link.endpoint.url)
    )))
}

fn client_for(link: &Link, url: &Url) -> Result<reqwest::Client, Failure> {
    let refused = |error| Failure::NotSent(format!("{} may not be called: {error}", redact::url(url)));
    link.fetcher.client_for(url).map_err(refused)
}
