//! `[[sinks]]`, `[worker]` and `[retention]`.

use std::sync::Arc;

use adcp_ledger_core::{Error, Ledger};
use adcp_ledger_worker::{HttpSink, PostgresSink, Retention, Sink, Worker};

use super::{
    Config,
    file::{self, SinkKind},
    values::http_url,
};

impl Config {
    /// A worker with the configured sinks.
    pub fn worker(&self, ledger: Ledger) -> Result<Worker, Error> {
        let retention = Retention {
            operations: self.file.retention.operations.map(|it| it.0),
            interval: self.file.retention.interval.map_or(Retention::default().interval, |it| it.0),
        };
        let mut worker = Worker::new(ledger).retention(retention);
        if let Some(attempts) = self.file.worker.max_event_attempts {
            worker = worker.max_event_attempts(attempts.0);
        }
        for entry in &self.file.sinks {
            worker = worker.boxed_sink(entry.tenant.get_ref().0.clone(), self.sink(entry)?);
        }
        Ok(worker)
    }

    /// Reads every sink's secrets without connecting to it, and says how many sinks there are.
    pub fn check_sink_secrets(&self) -> Result<usize, Error> {
        self.file.sinks.iter().try_for_each(|entry| self.sink(entry).map(drop))?;
        Ok(self.file.sinks.len())
    }

    pub(super) fn check_sinks(&self) -> Result<(), Error> {
        for (index, entry) in self.file.sinks.iter().enumerate() {
            if self.file.sinks[..index]
                .iter()
                .any(|other| other.tenant.get_ref().0.is_ambiguous_with(&entry.tenant.get_ref().0))
            {
                return Err(self.source.error(&entry.kind, "a tenant can have only one sink"));
            }
            let (needed, optional): (&[_], _) = match entry.kind.get_ref() {
                SinkKind::Http => (&["url", "secret"], ""),
                SinkKind::Nats => (&["url"], "subject"),
                SinkKind::Postgres => (&[], "table"),
            };
            for (name, span) in [
                ("url", entry.url.as_ref().map(|it| it.span())),
                ("secret", entry.secret.as_ref().map(|it| it.span())),
                ("subject", entry.subject.as_ref().map(|it| it.span())),
                ("table", entry.table.as_ref().map(|it| it.span())),
            ] {
                match span {
                    None if needed.contains(&name) => {
                        return Err(self
                            .source
                            .error(&entry.kind, format!("this kind of sink needs `{name}`")));
                    }
                    Some(span) if !needed.contains(&name) && name != optional => {
                        return Err(self
                            .source
                            .error_at(Some(span.start), "this kind of sink has no such key"));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn sink(&self, entry: &file::Sink) -> Result<Arc<dyn Sink>, Error> {
        let refused = |error| self.source.error(&entry.kind, error);
        Ok(match (entry.kind.get_ref(), &entry.url, &entry.secret) {
            (SinkKind::Http, Some(url), Some(secrets)) => {
                let allow_http = entry.allow_http.unwrap_or(self.file.allow_http);
                let parsed = http_url(&self.reveal(url, url.get_ref())?, allow_http);
                let sink = HttpSink::new(
                    parsed.map_err(|why| self.source.error(url, why))?,
                    secrets.get_ref().0.clone(),
                );
                Arc::new(sink.map_err(|error| self.source.error(secrets, error))?)
            }
            #[cfg(feature = "nats")]
            (SinkKind::Nats, Some(url), _) => {
                self.reveal(url, url.get_ref())?;
                let subject = entry.subject.as_ref().map(|subject| subject.get_ref().clone());
                Arc::new(adcp_ledger_worker::NatsSink::new(url.get_ref().clone(), subject))
            }
            (SinkKind::Postgres, ..) => {
                let table = entry.table.as_ref().map(|table| table.get_ref().as_str());
                Arc::new(PostgresSink::new(table).map_err(refused)?)
            }
            _ => return Err(self.source.error(&entry.kind, "this build lacks the Cargo feature `nats`")),
        })
    }
}
