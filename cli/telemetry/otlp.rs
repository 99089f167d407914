//! Spans, exported as OTLP over HTTP in its JSON encoding.
//!
//! A span joins the trace of its `traceparent` field. That header is stored with an operation, so its
//! spans meet in one trace whichever process makes them. Without one, the operation's id names the trace.

use std::{
    env, fmt,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use adcp_ledger_core::Error;
use adcp_ledger_protocol::net::http_client;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use tracing::{Subscriber, field, span};
use tracing_subscriber::{layer::Context, registry::LookupSpan};
use url::Url;

/// The most spans that wait for export. More are dropped.
const QUEUE: usize = 8192;
const BATCH: usize = 512;
/// How long a batch that is not full waits for more.
const LINGER: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(5);

/// Hands finished spans to the exporter.
pub struct Layer(mpsc::Sender<Span>);

/// The task that posts them.
pub struct Exporter {
    stop: CancellationToken,
    task: JoinHandle<()>,
}

struct Span {
    name: &'static str,
    fields: Vec<(&'static str, String)>,
    start: SystemTime,
    end: SystemTime,
}

/// Starts the export if the standard variables name a collector.
pub fn from_env() -> Result<Option<(Layer, Exporter)>, Error> {
    let variable = |name: &str| env::var(name).ok().filter(|value| !value.trim().is_empty());
    let base = || {
        variable("OTEL_EXPORTER_OTLP_ENDPOINT").map(|it| format!("{}/v1/traces", it.trim_end_matches('/')))
    };
    let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
        || variable("OTEL_TRACES_EXPORTER").is_some_and(|it| it == "none");
    let Some(url) = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(base).filter(|_| !is_off) else {
        return Ok(None);
    };
    let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or_else(|| Error::Config("the OTLP endpoint must be an http(s) URL".into()))?;
    let headers = headers(&variable("OTEL_EXPORTER_OTLP_HEADERS").unwrap_or_default()).ok_or_else(|| {
        Error::Config("OTEL_EXPORTER_OTLP_HEADERS must be name=value pairs, with commas between".into())
    })?;
    let service = variable("OTEL_SERVICE_NAME").unwrap_or("adcp-ledger".into());
    let ((sender, spans), stop) = (mpsc::channel(QUEUE), CancellationToken::new());
    let task = tokio::spawn(export(spans, url, headers, service, stop.clone()));
    Ok(Some((Layer(sender), Exporter { stop, task })))
}

fn headers(list: &str) -> Option<HeaderMap> {
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value: Vec<u8> = percent_encoding::percent_decode_str(value.trim()).collect();
        Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::from_bytes(&value).ok()?))
    };
    list.split(',').filter(|pair| !pair.trim().is_empty()).map(header).collect()
}

impl Exporter {
    /// Posts what is queued, for at most `patience`.
    pub async fn finish(self, patience: Duration) {
        self.stop.cancel();
        drop(tokio::time::timeout(patience, self.task).await);
    }
}

async fn export(
    mut queue: mpsc::Receiver<Span>,
    url: Url,
    headers: HeaderMap,
    service: String,
    stop: CancellationToken,
) {
    let resource =
        [attribute("service.name", &service), attribute("service.version", env!("CARGO_PKG_VERSION"))];
    let (mut batch, mut is_failing) = (Vec::new(), false);
    loop {
        if queue.len() < BATCH && stop.run_until_cancelled(tokio::time::sleep(LINGER)).await.is_none() {
            queue.close();
        }
        if queue.is_empty() && !queue.is_closed() {
            continue;
        }
        if queue.recv_many(&mut batch, BATCH).await == 0 {
            return;
        }
        let spans: Vec<_> = batch.drain(..).filter_map(Span::encode).collect();
        let scope = json!({"scope": {"name": "adcp-ledger"}, "spans": spans});
        let body = json!({"resourceSpans": [{"resource": {"attributes": resource}, "scopeSpans": [scope]}]});
        let request = http_client().post(url.clone()).headers(headers.clone()).timeout(TIMEOUT).json(&body);
        let failure = request.send().await.and_then(|answer| answer.error_for_status()).err();
        if !std::mem::replace(&mut is_failing, failure.is_some())
            && let Some(error) = failure
        {
            tracing::warn!(error = %error.without_url(), "spans are dropped until the collector takes them");
        }
    }
}

impl Span {
    /// Nothing, if the caller's trace is not sampled.
    fn encode(self) -> Option<Value> {
        let field = |name| self.fields.iter().find(|(key, _)| *key == name).map(|(_, value)| value.as_str());
        let (trace, parent) = match (field("traceparent").and_then(context), field("operation")) {
            (Some((_, _, false)), _) => return None,
            (Some((trace, parent, true)), _) => (trace, Some(parent)),
            (None, Some(operation)) => {
                let half = |salt: u8| {
                    let mut hasher = DefaultHasher::new();
                    (salt, field("tenant"), operation).hash(&mut hasher);
                    u128::from(hasher.finish())
                };
                (half(0) << 64 | half(1), None)
            }
            (None, None) => (rand::random(), None),
        };
        let nanos = |at: SystemTime| at.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string();
        let attributes = self.fields.iter().filter(|(name, _)| *name != "traceparent");
        Some(json!({
            "traceId": format!("{trace:032x}"),
            "spanId": format!("{:016x}", rand::random::<u64>().max(1)),
            "parentSpanId": parent.map(|parent| format!("{parent:016x}")).unwrap_or_default(),
            "name": self.name,
            "kind": match self.name { "put" => 2, "seller_call" => 3, _ => 1 },
            "startTimeUnixNano": nanos(self.start),
            "endTimeUnixNano": nanos(self.end),
            "attributes": attributes.map(|(name, value)| attribute(&format!("adcp.{name}"), value)).collect::<Vec<_>>(),
        }))
    }
}

/// The trace id, the parent's id and the sampled flag of a W3C `traceparent`.
fn context(header: &str) -> Option<(u128, u64, bool)> {
    let mut parts = header.split('-');
    let mut hex = |digits| {
        let part =
            parts.next().filter(|part| part.len() == digits && part.bytes().all(|it| it.is_ascii_hexdigit()));
        u128::from_str_radix(part?, 16).ok()
    };
    let (version, trace, parent, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    (version != 0xff && trace != 0 && parent != 0).then_some((trace, parent as u64, flags & 1 == 1))
}

fn attribute(name: &str, value: &str) -> Value {
    json!({"key": name, "value": {"stringValue": value}})
}

impl field::Visit for Span {
    fn record_str(&mut self, field: &field::Field, value: &str) {
        self.fields.push((field.name(), value[..value.floor_char_boundary(256)].into()));
    }

    fn record_debug(&mut self, field: &field::Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Layer {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let now = SystemTime::now();
        let mut span = Span { name: attributes.metadata().name(), fields: Vec::new(), start: now, end: now };
        attributes.record(&mut span);
        if let Some(open) = context.span(id) {
            open.extensions_mut().insert(span);
        }
    }

    fn on_close(&self, id: span::Id, context: Context<'_, S>) {
        if let Some(span) = context.span(&id).and_then(|open| open.extensions_mut().remove::<Span>()) {
            drop(self.0.try_send(Span { end: SystemTime::now(), ..span }));
        }
    }
}
