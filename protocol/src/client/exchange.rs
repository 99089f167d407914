//! One JSON-RPC exchange over HTTP, and what each way of failing proves.

use std::{
    io,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body::{Body, Frame, SizeHint};
use reqwest::{RequestBuilder, Response};
use serde_json::Value;

use super::{EventStream, deadline::Deadline, extract, redact};
use crate::{
    AdcpError, Failure, Reply,
    budget::{self, PARSED, Party, REPLIES, Room},
    dialect, json, net,
};

/// The limit on an agent card, a token response and the body of an HTTP error.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
/// How much of an unusable body is kept as evidence.
const KEPT_BYTES: usize = 4096;
/// How long a stream is given to end after our message, so that its connection can be used again.
const LINGER: Duration = Duration::from_secs(1);
/// How long to wait before resuming a stream, unless the server says.
const RESUME_AFTER: Duration = Duration::from_millis(250);
/// How many tries in a row to resume a stream may bring nothing new.
const MAX_IDLE_RESUMES: usize = 3;

pub(super) const SESSION_HEADER: &str = "mcp-session-id";
pub(super) const METHOD_NOT_FOUND: i64 = -32601;

/// What came back from the seller's own handler.
pub(super) enum Answer {
    Result { raw: Bytes, result: Value, session: Option<HeaderValue> },
    Error(Box<Reply>),
}

pub(super) struct Exchange<'a> {
    /// A notification has none.
    pub id: Option<&'a str>,
    pub timeout: Duration,
    pub deadline: Option<Deadline>,
    /// What the headers carry, to be hidden if the seller echoes it.
    pub secrets: &'a [Arc<str>],
    /// Makes the GET that resumes a broken event stream.
    pub resume: &'a (dyn Fn() -> RequestBuilder + Sync),
    /// Whether the request names an MCP session.
    pub in_session: bool,
    pub is_relayed: bool,
    /// Set when the status suggests that the session or the card's endpoint is gone, proved or not.
    pub route_in_doubt: bool,
    /// The HTTP status, once there is one.
    pub status: u16,
}

impl Exchange<'_> {
    pub async fn run(&mut self, request: RequestBuilder, body: Bytes) -> Result<Answer, Failure> {
        let gate =
            Gate { length: body.len(), body: Arc::new(Mutex::new(Some(body))), deadline: self.deadline };
        if gate.is_late() {
            return Err(too_late());
        }
        let timeout = self.timeout;
        let request = request.body(reqwest::Body::wrap(gate.clone()));
        let exchange = async { Ok(self.read(request.send().await.map_err(redact::cause)?).await) };
        let cause = match tokio::time::timeout(timeout, exchange).await {
            Ok(Ok(outcome)) => return outcome,
            Ok(Err(cause)) => cause,
            Err(_) => format!("timed out after {timeout:?}"),
        };
        Err(match gate.take() {
            Some(_) if gate.is_late() => too_late(),
            Some(_) => Failure::NotSent(format!("no connection: {cause}")),
            None => lost(cause),
        })
    }

    async fn read(&mut self, mut response: Response) -> Result<Answer, Failure> {
        self.status = response.status().as_u16();
        if !response.status().is_success() {
            return self.read_refusal(response).await;
        }
        let session = response.headers_mut().remove(SESSION_HEADER);
        if self.id.is_none() {
            return Ok(Answer::Result { raw: Bytes::new(), result: Value::Null, session });
        }
        let (mut raw, mut message) = if is_stream(&response) {
            self.read_stream(response).await?
        } else {
            self.read_json(response).await?
        };
        if !self.is_ours(&message) {
            // The body may be another caller's, so none of it is kept.
            return Err(broken("it does not carry our request's id".into(), None, &[]));
        }
        if let Some(struck) = self.without_token(&raw) {
            drop(message);
            (message, raw) =
                (self.outline(&struck).or_else(|| json::parse(&struck).ok()).unwrap_or_default(), struck);
        }
        match (extract::take(&mut message, "result"), &message["error"]) {
            (result @ Value::Object(_), Value::Null) => Ok(Answer::Result { raw, result, session }),
            (Value::Null, error @ Value::Object(_)) => self.rpc_error(raw, error, None),
            _ => Err(broken("it does not hold exactly one of result and error".into(), None, &raw)),
        }
    }

    async fn read_json(&self, response: Response) -> Result<(Bytes, Value), Failure> {
        let (raw, _arrived) = read_body(response, json::MAX_BYTES).await?;
        match self.open(raw).await? {
            (raw, Ok(message)) => Ok((raw, message)),
            (raw, Err(error)) => Err(broken(format!("it is not valid JSON: {error}"), None, &raw)),
        }
    }

    /// A message's bytes, which from now on keep their room, and what they say.
    async fn open(&self, raw: Bytes) -> Result<(Bytes, Result<Value, json::JsonError>), Failure> {
        if let Some(outline) = self.outline(&raw) {
            let room = PARSED.take(Party::current(), budget::cost(raw.len(), 0)).await;
            return Ok((room.keep_with(raw), Ok(outline)));
        }
        let raw = ready_to_parse(raw).await?;
        let message = json::parse(raw.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&raw));
        Ok((raw, message))
    }

    fn outline(&self, raw: &[u8]) -> Option<Value> {
        self.is_relayed.then(|| extract::outline_of_success(raw))?
    }

    /// Only this exchange knows an OAuth token, so an echo of it goes no further. A short one could be part of an id.
    fn without_token(&self, raw: &Bytes) -> Option<Bytes> {
        let long = self.secrets.iter().filter(|secret| secret.len() >= 16);
        let struck = long.fold(None, |struck: Option<Bytes>, secret| {
            crate::echo::strike(struck.as_deref().unwrap_or(raw), secret).or(struck)
        })?;
        Some(budget::keeping(struck, raw.clone()))
    }

    /// Resuming asks for the rest of the answer and never repeats the request. However it fails, the
    /// request has arrived, so the reply is lost and nothing more is proved.
    async fn read_stream(&self, response: Response) -> Result<(Bytes, Value), Failure> {
        let mut events = EventStream::new(json::MAX_BYTES);
        let mut outcome = self.read_events(response, &mut events).await;
        let (mut resumed_after, mut idle) = (Vec::new(), 0);
        while matches!(outcome, Err(Failure::Lost(_)))
            && let Some((id, wait)) = events.resume()
        {
            idle = if id == resumed_after { idle + 1 } else { 0 };
            if idle == MAX_IDLE_RESUMES {
                break;
            }
            resumed_after = id.into();
            tokio::time::sleep(wait.unwrap_or_default().max(RESUME_AFTER)).await;
            match (self.resume)().header("last-event-id", id).send().await {
                Ok(response) if response.status().is_success() && is_stream(&response) => {
                    outcome = self.read_events(response, &mut events).await;
                }
                Ok(response) if !response.status().is_server_error() => break,
                _ => {}
            }
        }
        outcome
    }

    async fn read_events(
        &self,
        mut response: Response,
        events: &mut EventStream,
    ) -> Result<(Bytes, Value), Failure> {
        let (mut room, mut arrived) = (Room::default(), 0);
        let too_large = |error: super::EventTooLarge| broken(error.to_string(), None, &[]);
        while let Some(chunk) = response.chunk().await.map_err(|error| lost(redact::cause(error)))? {
            arrived += chunk.len();
            REPLIES.cover(Party::current(), &mut room, arrived.min(json::MAX_BYTES), json::MAX_BYTES).await;
            let mut chunk = &chunk[..];
            while let Some(raw) = events.next_event(&mut chunk).map_err(too_large)? {
                let (raw, message) = self.open(raw).await?;
                (room, arrived) = (Room::default(), chunk.len());
                let message = message.unwrap_or_default();
                if self.has_our_id(&message) && message.get("method").is_none() {
                    tokio::spawn(tokio::time::timeout(LINGER, async move { response.chunk().await }));
                    return Ok((raw, message));
                }
            }
        }
        Err(lost("the event stream ended before the reply".into()))
    }

    async fn read_refusal(&mut self, response: Response) -> Result<Answer, Failure> {
        let status = response.status().as_u16();
        let wait = retry_after(response.headers());
        if response.status().is_redirection() {
            let location = text(response.headers(), "location").and_then(|to| response.url().join(to).ok());
            let location = location.as_ref().map_or("no location".into(), redact::url);
            return Err(lost(format!("HTTP {status} redirects to {location}, which is not followed")));
        }
        let challenge = text(response.headers(), "www-authenticate").unwrap_or_default();
        if status == 401 || (status == 403 && challenge.contains("insufficient_scope")) {
            return Err(Failure::Unauthenticated(
                self.describe(&format!("HTTP {status}"), challenge.as_bytes()),
            ));
        }
        let (raw, arrived) = read_body(response, MAX_DOCUMENT_BYTES).await.unwrap_or_default();
        let raw = ready_to_parse(raw).await.unwrap_or_default();
        drop(arrived);
        let raw = self.without_token(&raw).unwrap_or(raw);
        let mut body = json::parse(&raw).unwrap_or_default();
        let detail = self.describe(&format!("HTTP {status}"), &raw);
        let rpc_code = body["error"]["code"].as_i64();
        if status == 429 {
            let asked = asked_wait(&body).or_else(|| asked_wait(&body["error"]["data"]));
            return Err(Failure::TurnedAway { detail, retry_after: wait.max(asked) });
        }
        self.route_in_doubt = matches!(status, 400 | 404 | 410) && !self.has_our_id(&body);
        // MCP says 404. Many servers say 400, each in its own words.
        let forgotten = self.in_session
            && ((status == 404 && rpc_code != Some(METHOD_NOT_FOUND))
                || (self.route_in_doubt && dialect::speaks_of_a_session(&raw)));
        if body["id"].is_null() || self.has_our_id(&body) {
            let outcome = self.rpc_error(raw.clone(), &body["error"], wait);
            if !matches!(outcome, Err(Failure::Broken { .. })) {
                return outcome;
            }
            let reply = match extract::take(&mut body, "result") {
                result if result["isError"] == true => extract::mcp(raw.clone(), result),
                // Gateways have `errors` lists of their own, which say nothing of the handler.
                _ if status >= 500 && body["adcp_error"].is_null() => Reply::default(),
                _ => extract::failed(raw.clone(), &[body]),
            };
            if !reply.errors.is_empty() {
                return Ok(Answer::Error(reply.into()));
            }
        }
        Err(if forgotten {
            self.route_in_doubt = true;
            forgotten_session()
        } else if matches!(status, 502..=504) {
            Failure::Gateway { detail, retry_after: wait }
        } else {
            broken(detail, rpc_code, &raw)
        })
    }

    fn rpc_error(&self, raw: Bytes, error: &Value, wait: Option<Duration>) -> Result<Answer, Failure> {
        let code = error["code"].as_i64();
        let name = code.map_or("JSON-RPC error".into(), |code| format!("JSON-RPC error {code}"));
        let detail = self.describe(&name, error["message"].as_str().unwrap_or_default().as_bytes());
        match code {
            Some(-32028) => Err(Failure::Unauthenticated(detail)),
            Some(-32027 | -32029) => {
                Err(Failure::TurnedAway { detail, retry_after: wait.max(asked_wait(&error["data"])) })
            }
            _ => match extract::rpc_error(raw.clone(), error) {
                Some(reply) => Ok(Answer::Error(reply.into())),
                None => Err(broken(detail, code, &raw)),
            },
        }
    }

    fn has_our_id(&self, message: &Value) -> bool {
        self.id.is_some_and(|id| message["id"] == id)
    }

    /// JSON-RPC gives a null id to an error raised before the request was read.
    fn is_ours(&self, message: &Value) -> bool {
        self.has_our_id(message) || (message["id"].is_null() && message["error"].is_object())
    }

    fn describe(&self, what: &str, words: &[u8]) -> String {
        match redact::excerpt(words, self.secrets) {
            words if words.is_empty() => what.to_owned(),
            words => format!("{what}: {words}"),
        }
    }
}

/// A request body that the connection can take once, and only before the deadline, however long
/// connecting took. A caller that takes it back has proof that the seller never got it.
#[derive(Clone)]
struct Gate {
    body: Arc<Mutex<Option<Bytes>>>,
    length: usize,
    deadline: Option<Deadline>,
}

impl Gate {
    fn take(&self) -> Option<Bytes> {
        self.body.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(Deadline::has_passed)
    }
}

impl Body for Gate {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if std::mem::take(&mut self.length) == 0 {
            return Poll::Ready(None);
        }
        let body = if self.is_late() { None } else { self.take() };
        Poll::Ready(Some(body.map(Frame::data).ok_or_else(|| io::ErrorKind::TimedOut.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.length == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.length as u64)
    }
}

/// Fetches a small document that is not JSON-RPC. The error is the cause, in words.
pub(super) async fn fetch(request: RequestBuilder, timeout: Duration) -> Result<(StatusCode, Bytes), String> {
    let response = request.timeout(timeout).send().await.map_err(redact::cause)?;
    let status = response.status();
    let body = net::read_capped(response, MAX_DOCUMENT_BYTES).await.map_err(|error| error.to_string())?;
    Ok((status, body))
}

/// Reads a body no faster than there is room for it.
async fn read_body(mut response: Response, max_bytes: usize) -> Result<(Bytes, Room), Failure> {
    let declared = response.content_length().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    let (mut body, mut room) = (Vec::new(), Room::default());
    let mut needed = declared.unwrap_or(0);
    while needed <= max_bytes {
        REPLIES.cover(Party::current(), &mut room, needed, declared.unwrap_or(max_bytes)).await;
        body.reserve(needed - body.len());
        match response.chunk().await.map_err(|error| lost(redact::cause(error)))? {
            Some(chunk) => body.extend_from_slice(&chunk),
            None => return Ok((body.into(), room)),
        }
        needed = needed.max(body.len());
    }
    Err(broken(json::JsonError::TooLarge.to_string(), None, &[]))
}

/// The same bytes, which from now on keep the room that working on them takes. A reply is held in two forms
/// while it is read, so it may weigh half as much as another document.
async fn ready_to_parse(raw: Bytes) -> Result<Bytes, Failure> {
    let weight = 2 * json::weight(&raw);
    if weight > json::MAX_WEIGHT {
        return Err(broken(json::JsonError::TooHeavy.to_string(), None, &raw));
    }
    Ok(PARSED.take(Party::current(), budget::cost(raw.len(), weight)).await.keep_with(raw))
}

fn is_stream(response: &Response) -> bool {
    text(response.headers(), "content-type")
        .and_then(|media_type| media_type.split(';').next())
        .is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("text/event-stream"))
}

pub(super) fn forgotten_session() -> Failure {
    Failure::TurnedAway { detail: "it has forgotten our MCP session".into(), retry_after: None }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// `Retry-After` in seconds or as a date, within the bounds of an AdCP `retry_after`.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = text(headers, header::RETRY_AFTER.as_str())?.trim();
    let seconds = value.parse::<i64>().ok().or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
        Some(date.as_second() - jiff::Timestamp::now().as_second())
    })?;
    Some(Duration::from_secs(seconds.clamp(1, 3600).unsigned_abs()))
}

fn asked_wait(holder: &Value) -> Option<Duration> {
    AdcpError::parse(&holder["adcp_error"])?.retry_after()
}

pub(super) fn too_late() -> Failure {
    Failure::NotSent("the deadline for sending had passed".into())
}

fn lost(detail: String) -> Failure {
    Failure::Lost(detail)
}

pub(super) fn broken(detail: String, rpc_code: Option<i64>, raw: &[u8]) -> Failure {
    Failure::Broken { detail, rpc_code, raw: Bytes::copy_from_slice(&raw[..raw.len().min(KEPT_BYTES)]) }
}
