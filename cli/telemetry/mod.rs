//! Logs and traces. Neither ever blocks the code that emits them.

#[cfg(feature = "otlp")]
mod otlp;
mod writer;

use std::{io::stderr, sync::Arc, time::Duration};

use adcp_ledger_core::Error;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    field::MakeExt,
    filter::{Targets, filter_fn},
    fmt,
    prelude::*,
};

use crate::{
    args::{Global, LogFormat},
    output::{plain, wants_colour},
};

/// How the names of this project's crates start.
const OURS: &str = "adcp_ledger";
/// How long the end of the process waits for a collector, and then for standard error.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// What must be flushed before the process ends.
pub struct Telemetry {
    logs: Arc<writer::Buffer>,
    #[cfg(feature = "otlp")]
    exporter: Option<opentelemetry_sdk::trace::SdkTracerProvider>,
}

impl Telemetry {
    /// Installs the process's subscriber.
    pub fn start(global: &Global, default: LevelFilter) -> Result<Self, Error> {
        let targets = targets(global.log_level.as_deref(), default)?;
        let most = targets.iter().map(|(_, level)| level).chain(targets.default_level()).max();
        // Other crates log query parameters, headers and URLs, so no level lets them through.
        let filter = filter_fn(move |it| {
            it.is_event() && it.target().starts_with(OURS) && targets.would_enable(it.target(), it.level())
        });
        let logs = writer::Buffer::start();
        let layer = fmt::layer().with_writer(logs.clone());
        let layer = match global.log_format {
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
            LogFormat::Text => {
                let fields = fmt::format::debug_fn(|line, field, value| match field.name() {
                    "message" => line.write_str(&plain(&format!("{value:?}"))),
                    name => write!(line, "{name}={}", plain(&format!("{value:?}"))),
                });
                let layer = layer.with_target(false).with_ansi(wants_colour(&stderr()));
                layer.fmt_fields(fields.delimited(" ")).boxed()
            }
        };
        let layer = layer.with_filter(filter.with_max_level_hint(most.unwrap_or(default)));
        let subscriber = tracing_subscriber::registry().with(layer);
        #[cfg(feature = "otlp")]
        if let Some((spans, exporter)) = otlp::from_env()? {
            let ours = filter_fn(|it| {
                it.is_span() && it.target().starts_with(OURS) && *it.level() <= LevelFilter::INFO
            });
            subscriber.with(spans.with_filter(ours.with_max_level_hint(LevelFilter::INFO))).init();
            return Ok(Self { logs, exporter: Some(exporter) });
        }
        subscriber.init();
        Ok(Self {
            logs,
            #[cfg(feature = "otlp")]
            exporter: None,
        })
    }

    /// Sends what is buffered, giving up on a reader that has stalled.
    pub async fn finish(self) {
        #[cfg(feature = "otlp")]
        if let Some(exporter) = self.exporter {
            drop(tokio::task::spawn_blocking(move || exporter.shutdown_with_timeout(LAST_CHANCE)).await);
        }
        self.logs.flush_within(LAST_CHANCE);
    }
}

fn targets(asked: Option<&str>, default: LevelFilter) -> Result<Targets, Error> {
    let targets = match asked.filter(|text| !text.is_empty()) {
        Some(text) => {
            let parsed = text.parse::<Targets>().ok();
            parsed.filter(|targets| targets.iter().all(|(name, _)| name.starts_with(OURS))).ok_or_else(
                || Error::Config("the log level must be off, error, warn, info, debug or trace".into()),
            )?
        }
        // This variable is shared with other programs, so what does not suit us is no error.
        None => {
            let text = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
            text.and_then(|text| text.parse().ok()).unwrap_or_default()
        }
    };
    let level = targets.default_level().unwrap_or(default);
    Ok(targets.with_default(level))
}
