//! The far end of the outbox: which of a round's settlements have arrived.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use adcp_ledger_core::async_trait;
use adcp_ledger_worker::{Sink, SinkError};
use anyhow::{Context, Result, ensure};
use tokio::{net::TcpListener, sync::Notify, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    deployment::TENANT,
    http::{self, Connection},
};

/// How long events may stop arriving before the round fails.
const PATIENCE: Duration = Duration::from_secs(60);

/// One round's operations, whose ids are the prefix, a hyphen and a number below the count.
#[derive(Clone)]
pub struct Batch {
    pub prefix: Arc<str>,
    pub count: usize,
}

impl Batch {
    /// `kind` begins each id, so it can name a behaviour of the sandbox seller.
    pub fn new(kind: &str, count: usize) -> Self {
        static SERIAL: AtomicUsize = AtomicUsize::new(1);
        Self { prefix: format!("{kind}-{}", SERIAL.fetch_add(1, Relaxed)).into(), count }
    }

    pub fn id(&self, n: usize) -> String {
        format!("{}-{n}", self.prefix)
    }

    pub fn ids(&self) -> impl Iterator<Item = String> {
        (0..self.count).map(|n| self.id(n))
    }

    /// The SQL condition that `column` holds one of the ids.
    pub fn in_column(&self, column: &str) -> String {
        format!("{column} collate \"C\" between '{0}-0' and '{0}-:'", self.prefix)
    }
}

/// Ticks each expected settlement off once, so that a redelivery cannot stand in for a loss.
#[derive(Clone, Default)]
pub struct Tally(Arc<(Mutex<Expected>, Notify)>);

#[derive(Default)]
struct Expected {
    id_prefix: String,
    arrived: Vec<bool>,
    /// Event ids that do not hold their number.
    numbers: HashMap<String, usize>,
    missing: usize,
}

impl Tally {
    fn expected(&self) -> MutexGuard<'_, Expected> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn expect(&self, batch: &Batch) {
        let id_prefix = format!("{TENANT}/{}-", batch.prefix);
        let arrived = vec![false; batch.count];
        *self.expected() = Expected { id_prefix, arrived, missing: batch.count, numbers: HashMap::new() };
    }

    /// Gives the ids of the expected operations, in order, where the gateway chooses them.
    pub fn rename(&self, ids: impl Iterator<Item = String>) {
        self.expected().numbers = ids.map(|id| format!("{TENANT}/{id}")).zip(0..).collect();
    }

    pub fn record(&self, event_id: &str) {
        let expected = &mut *self.expected();
        let n = event_id.strip_prefix(&expected.id_prefix).and_then(|n| n.parse::<usize>().ok());
        let n = n.or_else(|| expected.numbers.get(event_id).copied());
        if let Some(arrived @ false) = n.and_then(|n| expected.arrived.get_mut(n)) {
            *arrived = true;
            expected.missing -= 1;
            if expected.missing == 0 {
                self.0.1.notify_one();
            }
        }
    }

    pub fn missing(&self) -> usize {
        self.expected().missing
    }

    /// Waits until none is missing.
    pub async fn complete(&self) -> Result<()> {
        while let missing @ 1.. = self.missing() {
            let is_woken = tokio::time::timeout(PATIENCE, self.0.1.notified()).await.is_ok();
            ensure!(is_woken || self.missing() < missing, "{missing} settlements were never published");
        }
        Ok(())
    }

    /// Takes events over HTTP until the handle is dropped.
    pub async fn listen(&self) -> Result<(SocketAddr, AbortOnDropHandle<()>)> {
        let (listener, tally) = (TcpListener::bind("127.0.0.1:0").await?, self.clone());
        let address = listener.local_addr()?;
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(tally.clone().answer(stream));
            }
        };
        Ok((address, AbortOnDropHandle::new(tokio::spawn(accept))))
    }

    async fn answer(self, stream: tokio::net::TcpStream) -> Result<()> {
        let mut connection = Connection::new(stream)?;
        loop {
            let (head, _) = connection.read().await?;
            self.record(http::header(head, "webhook-id").context("no webhook-id")?);
            connection.write(b"HTTP/1.1 204 No Content\r\n\r\n").await?;
        }
    }
}

#[async_trait]
impl Sink for Tally {
    async fn publish(&self, batch: &adcp_ledger_worker::Batch) -> Vec<Result<(), SinkError>> {
        batch.events().iter().for_each(|event| self.record(&event.id));
        vec![Ok(()); batch.events().len()]
    }
}

/// A real sink, with what it accepts ticked off.
pub struct Tallied<S>(pub S, pub Tally);

#[async_trait]
impl<S: Sink> Sink for Tallied<S> {
    async fn publish(&self, batch: &adcp_ledger_worker::Batch) -> Vec<Result<(), SinkError>> {
        let results = self.0.publish(batch).await;
        let accepted = batch.events().iter().zip(&results).filter(|(_, result)| result.is_ok());
        accepted.for_each(|(event, _)| self.1.record(&event.id));
        results
    }
}
