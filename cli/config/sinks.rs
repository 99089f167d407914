//! `[[sinks]]`, `[worker]` and `[retention]`.

use std::sync::Arc;

use adcp_ledger_core::{DEFAULT_STREAM, EVENT_TYPES, Error, Ledger, Subscription};
use adcp_ledger_protocol::Secret;
use adcp_ledger_worker::{HttpSink, PostgresSink, Retention, Sink, SlackSink, Stream, Worker};
use toml::Spanned;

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
        worker.streams().replace(self.streams()?);
        Ok(worker)
    }

    /// Everything that a worker delivers. This reads the sinks' secrets.
    pub fn streams(&self) -> Result<Vec<Stream>, Error> {
        self.file.sinks.iter().map(|entry| Ok(Stream::of(subscription(entry), self.sink(entry)?))).collect()
    }

    /// What each sink takes.
    pub fn subscriptions(&self) -> Vec<Subscription> {
        self.file.sinks.iter().map(subscription).collect()
    }

    /// Reads every sink's secrets without connecting to it, and says how many sinks there are.
    pub fn check_sink_secrets(&self) -> Result<usize, Error> {
        self.file.sinks.iter().try_for_each(|entry| self.sink(entry).map(drop))?;
        Ok(self.file.sinks.len())
    }

    pub(super) fn check_sinks(&self) -> Result<(), Error> {
        let subscriptions = self.subscriptions();
        for (index, (entry, this)) in self.file.sinks.iter().zip(&subscriptions).enumerate() {
            let clashes = |other: &Subscription| {
                other.name == this.name && other.tenants.is_ambiguous_with(&this.tenants)
            };
            if subscriptions[..index].iter().any(clashes) {
                let why = "a tenant can have only one sink under one name: give this one a `name` of its own";
                return Err(self.source.error(&entry.kind, why));
            }
            self.check_stream(entry)?;
            let (needed, optional): (&[_], _) = match entry.kind.get_ref() {
                SinkKind::Http => (&["url", "secret"], ""),
                SinkKind::Nats => (&["url"], "subject"),
                SinkKind::Postgres => (&[], "table"),
                SinkKind::Slack => (&["url"], ""),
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

    fn check_stream(&self, entry: &file::Sink) -> Result<(), Error> {
        if let Some(name) = &entry.name {
            Subscription::check_name(name.get_ref()).map_err(|error| self.source.error(name, error))?;
        }
        let Some(types) = &entry.types else { return Ok(()) };
        if types.get_ref().is_empty() {
            return Err(self.source.error(types, "name at least one type of event, or leave `types` out"));
        }
        match types.get_ref().iter().find(|kind| !EVENT_TYPES.contains(&kind.get_ref().as_str())) {
            Some(kind) => {
                Err(self.source.error(kind, format!("the types of event are {}", EVENT_TYPES.join(", "))))
            }
            None => Ok(()),
        }
    }

    fn sink(&self, entry: &file::Sink) -> Result<Arc<dyn Sink>, Error> {
        let refused = |error| self.source.error(&entry.kind, error);
        let web_address = |url: &Spanned<Secret>| {
            let allow_http = entry.allow_http.unwrap_or(self.file.allow_http);
            http_url(&self.reveal(url, url.get_ref())?, allow_http).map_err(|why| self.source.error(url, why))
        };
        Ok(match (entry.kind.get_ref(), &entry.url, &entry.secret) {
            (SinkKind::Http, Some(url), Some(secrets)) => {
                let sink = HttpSink::new(web_address(url)?, secrets.get_ref().0.clone());
                Arc::new(sink.map_err(|error| self.source.error(secrets, error))?)
            }
            (SinkKind::Slack, Some(url), _) => {
                Arc::new(SlackSink::new(web_address(url)?, self.api_public_url()?).map_err(refused)?)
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

fn subscription(entry: &file::Sink) -> Subscription {
    let types = match (&entry.types, entry.kind.get_ref()) {
        (Some(types), _) => Some(types.get_ref().iter().map(|kind| kind.get_ref().clone()).collect()),
        (None, SinkKind::Slack) => Some(SlackSink::TYPES.iter().map(ToString::to_string).collect()),
        (None, _) => None,
    };
    let name = entry.name.as_ref().map_or(DEFAULT_STREAM, |name| name.get_ref()).into();
    Subscription { name, tenants: entry.tenant.get_ref().0.clone(), types }
}
