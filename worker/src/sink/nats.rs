//! A NATS JetStream stream.

use std::{error::Error as _, sync::Arc, time::Duration};

use adcp_ledger_core::Event;
use adcp_ledger_protocol::Secret;
use async_nats::{
    ConnectOptions,
    connection::State,
    jetstream::{
        self, Context, ErrorCode,
        context::{PublishError, PublishErrorKind},
        message::PublishMessage,
    },
};
use async_trait::async_trait;
use futures_util::future::join_all;
use percent_encoding::percent_decode_str;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};
use url::Url;

use super::{Batch, CLOUD_EVENT, Sink, SinkError, header_safe};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Batches that arrive this soon after a failure to connect share it.
const RECONNECT_AFTER: Duration = Duration::from_millis(500);

/// Publishes each event with its id as `Nats-Msg-Id`, so that the stream drops a redelivery inside its duplicate window.
pub struct NatsSink {
    url: Secret,
    subject: Option<String>,
    link: Mutex<Option<Link>>,
}

struct Link {
    url: Arc<str>,
    made_at: Instant,
    outcome: Result<(async_nats::Client, Context), String>,
}

impl NatsSink {
    /// Connects when the first event is due. The URL may hold `user:password@` or `token@`, and
    /// `tls://` requires TLS. Without a `subject`, each event goes to the subject that its type names.
    pub fn new(url: Secret, subject: Option<String>) -> Self {
        Self { url, subject, link: Mutex::default() }
    }

    async fn context(&self) -> Result<Context, String> {
        let url = self.url.reveal().map_err(|error| format!("the sink has no URL: {error}"))?;
        let mut link = self.link.lock().await;
        link.take_if(|link| {
            let is_up =
                link.outcome.as_ref().is_ok_and(|(client, _)| client.connection_state() == State::Connected);
            link.url != url || (!is_up && link.made_at.elapsed() > RECONNECT_AFTER)
        });
        let link = match &mut *link {
            Some(link) => link,
            None => link.insert(Link { outcome: connect(&url).await, url, made_at: Instant::now() }),
        };
        link.outcome.clone().map(|(_, context)| context)
    }

    async fn send(&self, context: &Context, event: &Event) -> Result<(), SinkError> {
        let subject = self.subject.as_ref().unwrap_or(&event.kind);
        let message = PublishMessage::build()
            .message_id(header_safe(&event.id, b""))
            .header("Content-Type", CLOUD_EVENT)
            .payload(event.body.clone());
        let stored = async { context.send_publish(subject.clone(), message).await?.await };
        match timeout(TIMEOUT, stored).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) if error.kind() == PublishErrorKind::StreamNotFound => Err(SinkError::new(
                format_args!("no JetStream stream takes the subject {subject}: create one that does"),
            )),
            Ok(Err(error)) if is_too_large(&error) => Err(SinkError::new(format_args!(
                "the event's {} bytes are too large for NATS: raise the server's max_payload or the stream's \
                 max_msg_size, then retry it",
                event.body.len()
            ))
            .for_good()),
            Ok(Err(error)) => Err(SinkError::new(format_args!("NATS did not store the event: {error}"))),
            Err(_) => Err(SinkError::new("NATS did not answer in time")),
        }
    }
}

#[async_trait]
impl Sink for NatsSink {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        match self.context().await {
            Ok(context) => join_all(batch.events().iter().map(|event| self.send(&context, event))).await,
            Err(why) => batch.refuse_all(why),
        }
    }
}

fn is_too_large(error: &PublishError) -> bool {
    let refusal = error.source().and_then(|source| source.downcast_ref::<jetstream::Error>());
    error.kind() == PublishErrorKind::MaxPayloadExceeded
        || refusal.is_some_and(|it| it.error_code() == ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM)
}

/// The client gets the credentials apart from the address, which it logs.
async fn connect(url: &str) -> Result<(async_nats::Client, Context), String> {
    let unusable = || "the sink's URL must look like nats://[user:password@]host[:port]".to_owned();
    let mut url = Url::parse(url).ok().filter(Url::has_host).ok_or_else(unusable)?;
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let options = match (url.username(), url.password()) {
        ("", None) => ConnectOptions::new(),
        (token, None) => ConnectOptions::with_token(decode(token)),
        (user, Some(password)) => ConnectOptions::with_user_and_password(decode(user), decode(password)),
    };
    url.set_username("").and(url.set_password(None)).map_err(|()| unusable())?;
    let connecting = timeout(TIMEOUT, options.name("adcp-ledger").connect(url.as_str())).await;
    let client = connecting
        .map_err(|_| "NATS did not answer in time")?
        .map_err(|error| format!("cannot connect to NATS: {error}"))?;
    Ok((client.clone(), jetstream::new(client)))
}
