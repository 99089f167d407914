//! Where calls go and how they are worded, found by the MCP handshake or from the A2A agent card.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, header};
use serde_json::Value;
use url::Url;

use super::{
    Continuation, FOR_GOOD, NativePush, REFRESH_AFTER, Transport,
    card::Card,
    exchange::{self, Answer},
    extract, handshake,
    link::Link,
    redact,
    request::Request,
    token::Token,
};
use crate::{Failure, Reply, json};

#[derive(Clone)]
pub(super) struct Route {
    pub url: Url,
    pub http: reqwest::Client,
    pub headers: HeaderMap,
    /// `None` over MCP.
    pub card: Option<Card>,
    /// Whether it is MCP's revision without a handshake, where each request introduces itself.
    pub is_stateless: bool,
}

impl Route {
    /// A session is kept until the seller forgets it, so that we leave no trail of idle ones. The
    /// regular call for capabilities finds that out before a write would.
    pub async fn open(link: &Link, token: &Arc<Token>) -> Result<(Self, Duration), Failure> {
        match link.endpoint.transport {
            Transport::Mcp => Ok((handshake::open(link, token).await?, FOR_GOOD)),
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
                out.raw(r#"{"name":"#).value(tool).raw(r#","arguments":"#).raw(arguments);
                if self.is_stateless {
                    out.raw(r#","_meta":"#).value(handshake::stateless_meta());
                }
                out.raw("}");
            }),
        }
    }

    /// An MCP request that calls no tool.
    pub fn plain(&self, method: &'static str, mut params: Value) -> Request<'static> {
        if self.is_stateless {
            params["_meta"] = handshake::stateless_meta();
        }
        Request::plain(method, params)
    }

    /// The headers of one request. The stateless revision repeats its method and tool there.
    pub fn headers_for(&self, request: &Request<'_>) -> HeaderMap {
        let mut headers = self.headers.clone();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if self.is_stateless {
            headers.insert("mcp-method", HeaderValue::from_static(request.method));
            if let Some(Ok(tool)) = request.tool.map(HeaderValue::from_str) {
                headers.insert("mcp-name", tool);
            }
        }
        headers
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

    async fn discover(link: &Link, token: &Arc<Token>) -> Result<Self, Failure> {
        let card = fetch_card(link, token).await?;
        if !token.values.is_empty() && card.url.origin() != link.endpoint.url.origin() {
            return Err(Failure::NotSent(format!(
                "the agent card points to {}, but the credential may go only to {}; \
                 if that address is the seller's, configure it as the seller's URL",
                redact::url(&card.url),
                link.endpoint.url.origin().ascii_serialization(),
            )));
        }
        let http = client_for(link, &card.url)?;
        Ok(Self {
            url: card.url.clone(),
            http,
            headers: card.headers(),
            card: Some(card),
            is_stateless: false,
        })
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
                let card = Card::parse(&card, &location)
                    .ok_or_else(|| unusable("names no JSON-RPC interface for A2A 1.0 or 0.3".into()))?;
                return match card.describes(&link.endpoint.url, &location) {
                    true => Ok(card),
                    false => Err(unusable(format!(
                        "is for the agent at {}, and {} has no card of its own; set url to the address of \
                         the right agent's card",
                        redact::url(&card.url),
                        redact::url(&link.endpoint.url),
                    ))),
                };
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

pub(super) fn client_for(link: &Link, url: &Url) -> Result<reqwest::Client, Failure> {
    let refused = |error| Failure::NotSent(format!("{} may not be called: {error}", redact::url(url)));
    link.fetcher.client_for(url).map_err(refused)
}
