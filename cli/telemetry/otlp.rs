//! Spans, handed to the OpenTelemetry SDK and exported as OTLP over HTTP.
//!
//! A span joins the trace of its `traceparent` field. That header is stored with an operation, so its
//! spans meet in one trace whichever process makes them. Without one, the operation's id names the trace.

use std::{
    cell::Cell,
    collections::HashMap,
    env, fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use adcp_ledger_core::{Error, async_trait};
use adcp_ledger_protocol::net::{FetchError, http_client};
use opentelemetry::{
    KeyValue, SpanId, TraceId,
    propagation::TextMapPropagator,
    trace::{SpanKind, Tracer, TracerProvider},
};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{IdGenerator, RandomIdGenerator, SdkTracer, SdkTracerProvider},
};
use tokio::runtime::Handle;
use tracing::{Subscriber, field, span};
use tracing_subscriber::{layer::Context, registry::LookupSpan};
use url::Url;

const NAME: &str = "adcp-ledger";
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ATTRIBUTE_BYTES: usize = 256;

/// Makes an OpenTelemetry span of each of ours.
pub struct Layer(SdkTracer);

/// Starts the export if the standard variables name a collector. The SDK reads the others.
pub fn from_env() -> Result<Option<(Layer, SdkTracerProvider)>, Error> {
    let variable = |name: &str| env::var(name).ok().filter(|value| !value.trim().is_empty());
    let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
        || variable("OTEL_TRACES_EXPORTER").is_some_and(|it| it == "none");
    let url =
        variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT"));
    let Some(url) = url.filter(|_| !is_off) else { return Ok(None) };
    if !Url::parse(&url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
        return Err(Error::Config("the OTLP endpoint must be an http(s) URL".into()));
    }
    let client = Client { runtime: Handle::current(), is_failing: AtomicBool::new(false) };
    let exporter = SpanExporter::builder().with_http().with_http_client(client).build();
    // The library's message may quote the URL, which may hold a password.
    let exporter = exporter
        .map_err(|_| Error::Config("OTEL_EXPORTER_OTLP_* must name a plain URL and no compression".into()))?;
    let mut resource =
        Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if variable("OTEL_SERVICE_NAME").is_none() {
        resource = resource.with_service_name(NAME);
    }
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_id_generator(OperationTraces)
        .with_resource(resource.build())
        .build();
    Ok(Some((Layer(provider.tracer(NAME)), provider)))
}

/// The process's HTTP client, for the SDK's thread, which has no runtime of its own.
#[derive(Debug)]
struct Client {
    runtime: Handle,
    is_failing: AtomicBool,
}

#[async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut request = reqwest::Request::try_from(request)?;
        *request.timeout_mut() = Some(TIMEOUT);
        let post = async { http_client().execute(request).await?.error_for_status() };
        let outcome = self.runtime.spawn(post).await?.map_err(FetchError::from);
        if !self.is_failing.swap(outcome.is_err(), Ordering::Relaxed)
            && let Err(error) = &outcome
        {
            tracing::warn!(%error, "spans are dropped until the collector takes them");
        }
        Ok(Response::builder().status(outcome?.status()).body(Bytes::new())?)
    }
}

thread_local! {
    /// The trace of the span that this thread is starting, should it have no parent.
    static TRACE: Cell<Option<TraceId>> = const { Cell::new(None) };
}

#[derive(Debug)]
struct OperationTraces;

impl IdGenerator for OperationTraces {
    fn new_trace_id(&self) -> TraceId {
        TRACE.take().unwrap_or_else(|| RandomIdGenerator::default().new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        RandomIdGenerator::default().new_span_id()
    }
}

#[derive(Default)]
struct Fields(HashMap<String, String>);

impl Fields {
    fn trace_of_operation(&self) -> Option<TraceId> {
        let operation = self.0.get("operation")?;
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (salt, self.0.get("tenant"), operation).hash(&mut hasher);
            u128::from(hasher.finish())
        };
        Some((half(0) << 64 | half(1)).into())
    }
}

impl field::Visit for Fields {
    fn record_str(&mut self, field: &field::Field, value: &str) {
        self.0.insert(field.name().into(), value[..value.floor_char_boundary(MAX_ATTRIBUTE_BYTES)].into());
    }

    fn record_debug(&mut self, field: &field::Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Layer {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let (name, mut fields) = (attributes.metadata().name(), Fields::default());
        attributes.record(&mut fields);
        let parent = TraceContextPropagator::new().extract(&fields.0);
        TRACE.set(fields.trace_of_operation());
        let kind = match name {
            "put" => SpanKind::Server,
            "seller_call" => SpanKind::Client,
            _ => SpanKind::Internal,
        };
        let shown = fields.0.into_iter().filter(|(name, _)| name != "traceparent");
        let shown = shown.map(|(name, value)| KeyValue::new(format!("adcp.{name}"), value));
        let span = self.0.span_builder(name).with_kind(kind).with_attributes(shown);
        if let Some(open) = context.span(id) {
            // It ends when it is dropped, with ours.
            open.extensions_mut().insert(span.start_with_context(&self.0, &parent));
        }
    }
}
