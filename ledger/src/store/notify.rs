//! Wake-ups between processes. They only shorten waits: a lost one costs half a second, never an operation.

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio_postgres::{AsyncMessage, types::Type};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Database, param};
use crate::Error;

/// How long a sleeper waits without a notification. Behind a transaction-mode pooler none arrives.
const FALLBACK: Duration = Duration::from_millis(500);
/// `NOTIFY` takes a lock on the whole cluster, so it is sent outside the commit, and seldom.
const NOTIFY_GAP: Duration = Duration::from_millis(50);

/// What there may be more of.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Work,
    Events,
}

const TOPICS: [&str; 2] = ["work", "events"];

pub(crate) struct Notifier {
    db: Arc<Database>,
    heard: Arc<[watch::Sender<()>; 2]>,
    to_send: [watch::Sender<()>; 2],
    listening: Once,
    stop: CancellationToken,
    _stop_on_drop: DropGuard,
}

/// Sleeps until there may be something to do.
pub struct Wake(watch::Receiver<()>);

impl Wake {
    /// Returns at once if a notification has come since the last call, and otherwise within half a second.
    pub async fn wait(&mut self) {
        if let Ok(Err(_closed)) = tokio::time::timeout(FALLBACK, self.0.changed()).await {
            tokio::time::sleep(FALLBACK).await;
        }
    }
}

impl Notifier {
    pub(super) fn new(db: Arc<Database>) -> Self {
        let to_send = TOPICS.map(|name| {
            let (sender, wanted) = watch::channel(());
            tokio::spawn(notify(db.clone(), name, wanted));
            sender
        });
        let stop = CancellationToken::new();
        let heard = Arc::new([watch::Sender::new(()), watch::Sender::new(())]);
        Self { db, heard, to_send, listening: Once::new(), _stop_on_drop: stop.clone().drop_guard(), stop }
    }

    pub(crate) fn notify(&self, topic: Topic) {
        self.heard[topic as usize].send_replace(());
        self.to_send[topic as usize].send_replace(());
    }

    pub(crate) fn subscribe(&self, topic: Topic) -> Wake {
        self.listening.call_once(|| {
            let (db, heard) = (self.db.clone(), self.heard.clone());
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
                loop {
                    if let Err(error) = listen(&db, &heard).await {
                        tracing::debug!(%error, "not listening for wake-ups");
                    }
                    tokio::time::sleep(4 * FALLBACK).await;
                }
            }));
        });
        Wake(self.heard[topic as usize].subscribe())
    }
}

async fn notify(db: Arc<Database>, name: &'static str, mut wanted: watch::Receiver<()>) {
    while wanted.changed().await.is_ok() {
        let params = [param(&db.schema, Type::TEXT), param(&name, Type::TEXT)];
        if let Err(error) = db.query("select pg_notify($1, $2)", &params).await {
            tracing::debug!(%error, "could not wake other processes");
        }
        tokio::time::sleep(NOTIFY_GAP).await;
    }
}

async fn listen(db: &Database, heard: &[watch::Sender<()>; 2]) -> Result<(), Error> {
    let (client, mut connection) = db.connector.connect().await?;
    let mut messages = stream::poll_fn(|context| connection.poll_message(context));
    let relay = async {
        while let Some(message) = messages.next().await {
            if let AsyncMessage::Notification(notification) = message?
                && let Some(topic) = TOPICS.iter().position(|name| *name == notification.payload())
            {
                heard[topic].send_replace(());
            }
        }
        Ok(())
    };
    let command = format!("listen \"{}\"", db.schema);
    Ok(tokio::try_join!(client.batch_execute(&command), relay).map(drop)?)
}
