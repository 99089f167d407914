//! An agent's own callback: checked when it is registered, and delivered from the outbox as a seller would deliver it.

use std::time::Duration;

use adcp_ledger_core::{
    CALLBACK_STREAM, Event, OperationView, OwedCallback, Principal, Source, Tenants, async_trait,
};
use adcp_ledger_protocol::{
    client::retry_after,
    net::{FetchError, http_client},
    signing::Profile,
    webhook::hmac_headers,
};
use adcp_ledger_worker::{Batch, Sink, SinkError, Stream};
use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use crate::{Gateway, outcome::Outcome, refusal::Refusal, tasks};

/// A seller that answers the call itself sends no callback. A call waits for longer than this, so an
/// outcome that the seller's reply brings within it has been answered in the call.
const PROMPT: SignedDuration = SignedDuration::from_secs(2);

const TIMEOUT: Duration = Duration::from_secs(15);
const AT_ONCE: usize = 32;
const MAX_TEXT_BYTES: usize = 4096;

/// An agent's `push_notification_config`.
#[derive(Serialize, Deserialize)]
struct Registration {
    url: Url,
    operation_id: Option<String>,
    token: Option<String>,
    authentication: Option<Authentication>,
}

#[derive(Serialize, Deserialize)]
struct Authentication {
    schemes: [Scheme; 1],
    credentials: String,
}

#[derive(Serialize, Deserialize)]
enum Scheme {
    Bearer,
    #[serde(rename = "HMAC-SHA256")]
    Hmac,
}

/// Checks a `push_notification_config`, and gives what is to be stored of it.
pub(crate) fn register(principal: &Principal, config: Value) -> Result<Value, Refusal> {
    let refuse =
        |member: &str, rule: &str| Refusal::invalid(&format!("/push_notification_config{member}"), rule);
    let registration: Registration = serde_json::from_value(config).map_err(|_| {
        refuse(
            "",
            "needs a url, and any authentication needs one scheme, Bearer or HMAC-SHA256, and credentials",
        )
    })?;
    let Registration { url, operation_id, token, authentication } = &registration;
    if !principal.may_be_called_at(url) {
        return Err(refuse(
            "/url",
            "is not among this principal's callback_urls, which the ledger's operator sets",
        ));
    }
    let credentials = authentication.as_ref().map(|it| it.credentials.as_str());
    for (member, text, least) in [
        ("/url", Some(url.as_str()), 1),
        ("/operation_id", operation_id.as_deref(), 1),
        ("/token", token.as_deref(), 16),
        ("/authentication/credentials", credentials, 32),
    ] {
        if text
            .is_some_and(|it| !(least..=MAX_TEXT_BYTES).contains(&it.len()) || it.contains(char::is_control))
        {
            return Err(refuse(
                member,
                &format!("must be {least} to {MAX_TEXT_BYTES} bytes, with no control character"),
            ));
        }
    }
    Ok(json!(registration))
}

impl Registration {
    /// Older SDKs put their id for the call only in the URL, and expect it back in the body.
    fn operation_id(&self) -> Option<&str> {
        let is_an_id = |step: &&str| step.len() >= 16 && step.contains(|it: char| it.is_ascii_digit());
        let steps = self.url.path().split('/').chain(self.url.query().unwrap_or_default().split(['=', '&']));
        self.operation_id.as_deref().or_else(|| steps.rev().find(is_an_id))
    }

    /// Every try sends the same bytes.
    fn body(&self, operation: &OperationView) -> Vec<u8> {
        let outcome = Outcome::of(operation);
        let task = tasks::summary(operation, &outcome);
        let mut body = json!({
            "idempotency_key": format!("{}.{}", operation.id, operation.tenant.replace('~', ":")),
            "operation_id": self.operation_id().map_or(task["task_id"].clone(), Value::from),
            "task_id": task["task_id"],
            "task_type": task["task_type"],
            "protocol": task["protocol"],
            "status": task["status"],
            "timestamp": task["updated_at"],
            "token": self.token,
            "result": tasks::final_response(&outcome),
        });
        body.as_object_mut().into_iter().for_each(|members| members.retain(|_, member| !member.is_null()));
        body.to_string().into()
    }
}

fn was_answered_in_the_call(operation: &OperationView) -> bool {
    let took = operation.settled_at.map(|at| at.duration_since(operation.created_at));
    operation.source == Some(Source::Direct)
        && operation.attempts == 1
        && took.is_some_and(|took| took < PROMPT)
}

impl Gateway {
    /// The stream that delivers agents' callbacks. Give it to every worker.
    pub fn callbacks(&self) -> Stream {
        Stream::new(CALLBACK_STREAM, Tenants::All, Courier(self.clone()))
    }

    async fn deliver(&self, event: &Event) -> Result<(), SinkError> {
        let unreadable = |_| SinkError::new("the callback cannot be read").for_good();
        let OwedCallback { callback, operation } = serde_json::from_slice(&event.body).map_err(unreadable)?;
        let to: Registration = serde_json::from_value(callback).map_err(unreadable)?;
        if was_answered_in_the_call(&operation) {
            return Ok(());
        }
        let principals = self.directory.principals();
        if !principals.iter().any(|it| it.id == operation.principal && it.may_be_called_at(&to.url)) {
            return Err(SinkError::new("the URL is no longer among the principal's callback_urls").for_good());
        }
        let (body, request) = (to.body(&operation), http_client().post(to.url.clone()).timeout(TIMEOUT));
        let request = match &to.authentication {
            None => {
                let headers = self.signing_key().sign(Profile::Webhook, to.url.as_str(), &body);
                request.headers(headers.map_err(|error| SinkError::new(error).for_good())?)
            }
            Some(Authentication { schemes: [Scheme::Hmac], credentials }) => {
                request.headers(hmac_headers(credentials, &body, Timestamp::now()))
            }
            Some(Authentication { schemes: [Scheme::Bearer], credentials }) => {
                request.header("content-type", "application/json").bearer_auth(credentials)
            }
        };
        let unreached =
            |cause: FetchError| SinkError::new(format_args!("the agent was not reached: {cause}"));
        let reply = request.body(body).send().await.map_err(|error| unreached(error.into()))?;
        let refused = SinkError::new(format_args!("the agent answered HTTP {}", reply.status()));
        match reply.status() {
            status if status.is_success() => Ok(()),
            StatusCode::CONFLICT | StatusCode::GONE => Err(refused.for_good()),
            _ => Err(refused.retry_after(retry_after(reply.headers()).unwrap_or_default())),
        }
    }
}

struct Courier(Gateway);

#[async_trait]
impl Sink for Courier {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        let deliver = |index: usize| async move {
            let event = &batch.events()[index];
            (index, self.0.deliver(event).await.inspect(|()| batch.accept(event)))
        };
        let deliveries = stream::iter(0..batch.events().len()).map(deliver);
        let mut results: Vec<_> = deliveries.buffer_unordered(AT_ONCE).collect().await;
        results.sort_unstable_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}
