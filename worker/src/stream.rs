//! Which events go to which sink.

use std::sync::Arc;

use adcp_ledger_core::{Subscription, Tenants};
use tokio::sync::watch;

use crate::Sink;

/// A sink for some tenants' events in one named stream.
#[derive(Clone)]
pub struct Stream {
    pub(crate) subscription: Subscription,
    pub(crate) sink: Arc<dyn Sink>,
}

impl Stream {
    /// A stream of every type of event. Entries override one another only under one name.
    pub fn new(name: impl Into<String>, tenants: Tenants, sink: impl Sink) -> Self {
        Self::of(Subscription { name: name.into(), tenants, types: None }, Arc::new(sink))
    }

    /// The same from its parts, for a sink whose type is chosen at run time.
    pub fn of(subscription: Subscription, sink: Arc<dyn Sink>) -> Self {
        Self { subscription, sink }
    }

    /// The same, with only events of these types.
    pub fn types(mut self, types: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.subscription.types = Some(types.into_iter().map(Into::into).collect());
        self
    }
}

/// A worker's streams, which can be replaced while it runs.
#[derive(Clone, Default)]
pub struct Streams(watch::Sender<Vec<Stream>>);

impl Streams {
    /// Replaces them all. Batches that are at the old sinks get five seconds, and then go to the new ones.
    pub fn replace(&self, streams: Vec<Stream>) {
        self.0.send_replace(streams);
    }

    pub(crate) fn add(&self, stream: Stream) {
        self.0.send_modify(|streams| streams.push(stream));
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Vec<Stream>> {
        self.0.subscribe()
    }
}
