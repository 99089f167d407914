//! All that is known of a seller under one credential value, and the calls made with it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Duration,
};

use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};

use super::{
    Credential, Endpoint, REFRESH_AFTER, Write,
    cached::Cached,
    deadline::Deadline,
    exchange::{self, Answer, Exchange, METHOD_NOT_FOUND, SESSION_HEADER},
    reads::Wording,
    request::Request,
    route::Route,
    token::Token,
    tools::{Listing, PollTool},
};
use crate::{Capabilities, Failure, Reply, capabilities::Demand, dialect::Complaint, json, net::Fetcher};

const CAPABILITIES_TOOL: &str = "get_adcp_capabilities";

pub(super) struct Link {
    pub endpoint: Arc<Endpoint>,
    /// The values of the endpoint's secrets, in its order.
    pub secrets: Vec<Arc<str>>,
    pub issuer_wants_form: AtomicBool,
    pub fetcher: Fetcher,
    pub listing: Cached<Option<Listing>>,
    pub poll_tool: Mutex<Option<PollTool>>,
    pub wordings: Mutex<HashMap<String, Wording>>,
    /// The current reference of each account that the seller says has moved.
    pub moved_accounts: Mutex<HashMap<Value, Value>>,
    /// The statuses that a list may ask for, once the seller has refused one.
    pub statuses: Cached<Vec<&'static str>>,
    pub token: Cached<Token>,
    route: Cached<Route>,
    capabilities: Cached<Capabilities>,
}

/// What a write, or a seller that verifies signatures, adds to a request.
#[derive(Default)]
pub(super) struct Extras {
    headers: HeaderMap,
    deadline: Option<Deadline>,
}

impl Link {
    pub fn new(endpoint: Arc<Endpoint>, secrets: Vec<Arc<str>>) -> Self {
        Self {
            fetcher: Fetcher::new(&endpoint.url),
            endpoint,
            secrets,
            issuer_wants_form: AtomicBool::new(false),
            moved_accounts: Mutex::default(),
            listing: Cached::default(),
            poll_tool: Mutex::default(),
            wordings: Mutex::default(),
            statuses: Cached::default(),
            token: Cached::default(),
            route: Cached::default(),
            capabilities: Cached::default(),
        }
    }

    pub async fn prepare(&self) -> Result<(Arc<Capabilities>, Arc<Token>, Arc<Route>), Failure> {
        // Capabilities come first, because asking for them can replace the token or the session.
        let capabilities = self.capabilities().await?;
        let (token, route) = self.connect().await?;
        Ok((capabilities, token, route))
    }

    pub fn prepared(&self) -> Option<Arc<Capabilities>> {
        self.token.peek().and(self.route.peek()).and(self.capabilities.peek())
    }

    pub async fn write(&self, write: Write<'_>) -> Result<Reply, Failure> {
        let deadline = Deadline::at(write.deadline);
        let prepared = tokio::time::timeout_at(write.deadline.into(), self.prepare()).await;
        let (capabilities, token, route) = prepared.map_err(|_| exchange::too_late())??;
        if write.continues.is_some() && route.card.is_none() {
            return Err(Failure::NotSent("a pause cannot be resumed over MCP".into()));
        }
        let request = route.call(write.tool, write.arguments, write.push, write.continues);
        let pushes = write.push.is_some() && route.card.as_ref().is_some_and(|card| card.offers_push);
        let at_least = match capabilities.verifies_signatures() {
            true if write.legacy_callback => Demand::Required,
            true if pushes || holds_callback_secret(write.arguments) => Demand::Welcome,
            _ => Demand::None,
        };
        let mut headers = self.signature(&capabilities, at_least, &route, &request)?;
        if let Some(Ok(traceparent)) = write.traceparent.map(HeaderValue::from_str) {
            headers.insert("traceparent", traceparent);
        }
        let answer = self.send(&token, &route, request, Extras { headers, deadline: Some(deadline) }).await;
        if matches!(answer, Err(Failure::Unauthenticated(_))) {
            // The seller may have changed what it wants signed.
            self.capabilities.forget(&capabilities);
        }
        let outcome = answer.and_then(|answer| self.reply(&token, &route, answer));
        match Complaint::of(&outcome) {
            Some(complaint) => Box::pin(self.refused_write(write.tool, &complaint, outcome)).await,
            None => outcome,
        }
    }

    /// Sends a request that is safe to repeat, signed if the seller wants it and we can.
    pub async fn ask<'a, T>(
        &self,
        request: impl Fn(&Route) -> Result<Request<'a>, Failure>,
        finish: Finish<T>,
    ) -> Result<T, Failure> {
        self.ask_under(self.signing_needs().await?.as_deref(), request, finish).await
    }

    /// Without a key the capabilities change nothing, and a read should not fail for want of them.
    pub async fn signing_needs(&self) -> Result<Option<Arc<Capabilities>>, Failure> {
        match self.endpoint.signing_key {
            Some(_) => self.capabilities().await.map(Some),
            None => Ok(None),
        }
    }

    pub async fn connect(&self) -> Result<(Arc<Token>, Arc<Route>), Failure> {
        let token = self.token.get(|| Token::obtain(self)).await?;
        let route = self.route.get(|| Route::open(self, &token)).await;
        Ok((token, route.map_err(before_the_call)?))
    }

    /// One exchange. A token or session that the seller refuses is forgotten, and nothing is sent again.
    pub async fn send(
        &self,
        token: &Arc<Token>,
        route: &Arc<Route>,
        request: Request<'_>,
        extras: Extras,
    ) -> Result<Answer, Failure> {
        let (mut answer, status, mut route_in_doubt) = self.exchange(token, route, request, extras).await;
        if let Err(Failure::Broken { detail, rpc_code, .. }) = &answer
            && route.headers.contains_key(SESSION_HEADER)
            && *rpc_code != Some(METHOD_NOT_FOUND)
            && (status == 400 || status == 410 || matches!(rpc_code, Some(-32002..=-32000 | -32600)))
        {
            // Whatever its words, a refusal that a ping draws too is of the session, and ahead of any handler.
            let ping = self.exchange(token, route, route.plain("ping", json!({})), Extras::default());
            if matches!(Box::pin(ping).await.0, Err(Failure::Broken { detail: again, .. }) if again == *detail)
            {
                (answer, route_in_doubt) = (Err(exchange::forgotten_session()), true);
            }
        }
        if route_in_doubt {
            self.route.forget(route);
        }
        if matches!(answer, Err(Failure::Unauthenticated(_))) {
            self.refused(token);
        }
        answer
    }

    /// The answer, its HTTP status, and whether that puts the route in doubt.
    async fn exchange(
        &self,
        token: &Token,
        route: &Route,
        request: Request<'_>,
        extras: Extras,
    ) -> (Result<Answer, Failure>, u16, bool) {
        let mut headers = route.headers_for(&request);
        headers.extend(token.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        headers.extend(extras.headers);
        let resume = || {
            route.http.get(route.url.clone()).headers(route.headers.clone()).headers(token.headers.clone())
        };
        let mut exchange = Exchange {
            id: request.id.as_deref(),
            timeout: self.endpoint.timeout,
            deadline: extras.deadline,
            secrets: &token.values,
            resume: &resume,
            in_session: headers.contains_key(SESSION_HEADER),
            is_relayed: request.is_relayed,
            route_in_doubt: false,
            status: 0,
        };
        let answer = exchange.run(route.http.post(route.url.clone()).headers(headers), request.body).await;
        (answer, exchange.status, exchange.route_in_doubt)
    }

    /// Forgets a token that the issuer can replace.
    pub fn refused(&self, token: &Arc<Token>) {
        if matches!(self.endpoint.credential, Credential::OAuth(_)) {
            self.token.forget(token);
        }
    }

    pub fn reply(&self, token: &Arc<Token>, route: &Route, answer: Answer) -> Result<Reply, Failure> {
        let reply = route.reply(answer)?;
        if reply.errors.first().is_some_and(|error| error.code().starts_with("AUTH_")) {
            self.refused(token);
        }
        Ok(reply)
    }

    pub async fn ask_under<'a, T>(
        &self,
        capabilities: Option<&Capabilities>,
        request: impl Fn(&Route) -> Result<Request<'a>, Failure>,
        finish: Finish<T>,
    ) -> Result<T, Failure> {
        let mut may_retry = true;
        loop {
            let (token, route) = self.connect().await?;
            let request = request(&route)?;
            let mut extras = Extras::default();
            if let Some(capabilities) = capabilities {
                extras.headers = self.signature(capabilities, Demand::None, &route, &request)?;
            }
            let answer = self.send(&token, &route, request, extras).await;
            let renewable = match answer {
                Err(Failure::Unauthenticated(_)) => !self.token.holds(&token),
                Err(Failure::TurnedAway { retry_after: None, .. }) => !self.route.holds(&route),
                _ => false,
            };
            if !(renewable && std::mem::take(&mut may_retry)) {
                return finish(self, &token, &route, answer?);
            }
        }
    }

    fn signature(
        &self,
        capabilities: &Capabilities,
        at_least: Demand,
        route: &Route,
        request: &Request<'_>,
    ) -> Result<HeaderMap, Failure> {
        match (capabilities.demand(request.method, request.tool).max(at_least), &self.endpoint.signing_key) {
            (Demand::None, _) | (Demand::Welcome, None) => Ok(HeaderMap::new()),
            (Demand::Required, None) => Err(Failure::NotSent(format!(
                "the seller requires a signature on this {} request, and no signing key is configured",
                request.tool.unwrap_or(request.method)
            ))),
            (_, Some(key)) => key
                .sign(capabilities.signing_profile(), route.url.as_str(), &request.body)
                .map_err(|error| Failure::NotSent(format!("cannot sign the request: {error}"))),
        }
    }

    async fn capabilities(&self) -> Result<Arc<Capabilities>, Failure> {
        self.capabilities.get(|| self.ask_capabilities()).await
    }

    async fn ask_capabilities(&self) -> Result<(Capabilities, Duration), Failure> {
        let outcome = self.read_under(None, CAPABILITIES_TOOL, json!({})).await;
        if Complaint::of(&outcome).is_some_and(|it| it.is_unsupported() || it.denies_tool(CAPABILITIES_TOOL))
        {
            return Ok((Capabilities::parse(&Value::Null), REFRESH_AFTER));
        }
        let reply = outcome.map_err(before_the_call)?;
        let usable = reply.payload.as_ref().filter(|payload| {
            payload["status"].as_str().is_none_or(|status| status == "completed")
                && (payload["adcp"].is_object() || reply.first_error().is_none())
        });
        match usable {
            Some(payload) => Ok((Capabilities::parse(payload), REFRESH_AFTER)),
            None => Err(self.failure_of(CAPABILITIES_TOOL, &reply)),
        }
    }
}

/// Turns an answer into what the caller wants.
type Finish<T> = fn(&Link, &Arc<Token>, &Route, Answer) -> Result<T, Failure>;

/// Whether a request gives the seller a secret for some webhook, which a verifying seller takes only if signed.
fn holds_callback_secret(arguments: &[u8]) -> bool {
    fn holds(value: &Value) -> bool {
        match value {
            Value::Object(members) => {
                (members.contains_key("url") && value["authentication"].is_object())
                    || members.values().any(holds)
            }
            Value::Array(items) => items.iter().any(holds),
            _ => false,
        }
    }
    memchr::memmem::find(arguments, br#""authentication""#).is_some()
        && json::parse(arguments).is_ok_and(|request| holds(&request))
}

/// Doubt about a preparatory request is no doubt about the call that it was to prepare.
fn before_the_call(failure: Failure) -> Failure {
    match failure {
        Failure::Gateway { detail, retry_after: retry_after @ Some(_) } => {
            Failure::TurnedAway { detail, retry_after }
        }
        Failure::Lost(_) | Failure::Gateway { .. } | Failure::Broken { .. } => {
            Failure::NotSent(format!("while preparing the call, {failure}"))
        }
        proved => proved,
    }
}
