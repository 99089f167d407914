//! Shared round trips: whatever queues while one batch is in flight goes in the next.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::sync::{Semaphore, mpsc, oneshot};
use uuid::Uuid;

use super::Database;
use crate::Error;

const MAX_QUEUED: usize = 8192;
const MAX_JOBS: usize = 256;
const MAX_BYTES: usize = 2 << 20;
/// A batch that takes longer than this, on a lock or a large payload, stops holding up the next.
const PATIENCE: Duration = Duration::from_millis(25);
const MAX_IN_FLIGHT: usize = 4;

/// Work that can be done many at a time in one statement.
pub(crate) trait Job: Sized + Send + Sync + 'static {
    type Output: Send;

    /// Two jobs that share one of these never go in one batch.
    fn exclusive(&self) -> impl Iterator<Item = Uuid> {
        std::iter::empty()
    }

    fn bytes(&self) -> usize {
        0
    }

    /// Does them all, or none. The outputs are in the order of the jobs.
    fn run(db: &Database, jobs: &[Self]) -> impl Future<Output = Result<Vec<Self::Output>, Error>> + Send;
}

type Answer<J> = oneshot::Sender<Result<<J as Job>::Output, Error>>;

pub(crate) struct Batcher<J: Job> {
    queue: mpsc::Sender<(J, Answer<J>)>,
}

impl<J: Job> Batcher<J> {
    pub(crate) fn start(db: Arc<Database>) -> Self {
        let (queue, jobs) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(collect(db, jobs));
        Self { queue }
    }

    pub(crate) async fn submit(&self, job: J) -> Result<J::Output, Error> {
        let (answer, answered) = oneshot::channel();
        self.queue
            .try_send((job, answer))
            .map_err(|_| Error::Unavailable("too much is queued for the database".into()))?;
        answered.await.unwrap_or_else(|_| Err(Error::Unavailable("the ledger is shutting down".into())))
    }
}

async fn collect<J: Job>(db: Arc<Database>, mut queue: mpsc::Receiver<(J, Answer<J>)>) {
    let lanes = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
    let mut waiting = Vec::new();
    while !waiting.is_empty() || queue.recv_many(&mut waiting, MAX_JOBS).await > 0 {
        let Ok(lane) = lanes.clone().acquire_owned().await else { return };
        // Callers that are ready to run are about to queue; letting them costs a lone caller no wait.
        tokio::task::yield_now().await;
        while waiting.len() < MAX_JOBS
            && let Ok(next) = queue.try_recv()
        {
            waiting.push(next);
        }
        // A caller that has given up was promised nothing.
        waiting.retain(|(_, answer)| !answer.is_closed());

        let (mut taken, mut bytes) = (HashSet::new(), 0);
        let fits = |(job, _): &mut (J, Answer<J>)| {
            let fits = (bytes == 0 || bytes + job.bytes() <= MAX_BYTES)
                && job.exclusive().all(|id| taken.insert(id));
            bytes += if fits { job.bytes() } else { 0 };
            fits
        };
        let (jobs, answers): (Vec<_>, Vec<_>) = waiting.extract_if(.., fits).unzip();
        if jobs.is_empty() {
            continue;
        }
        let db = db.clone();
        let mut flight = Box::pin(async move {
            run(&db, jobs, answers).await;
            drop(lane);
        });
        if tokio::time::timeout(PATIENCE, &mut flight).await.is_err() {
            tokio::spawn(flight);
        }
    }
}

async fn run<J: Job>(db: &Database, jobs: Vec<J>, answers: Vec<Answer<J>>) {
    // A send fails only when its caller has gone.
    match J::run(db, &jobs).await {
        Ok(outputs) => {
            answers.into_iter().zip(outputs).for_each(|(answer, output)| drop(answer.send(Ok(output))))
        }
        // The server rolled the batch back, perhaps for one job's sake, so each is tried alone.
        Err(Error::Database(_)) if jobs.len() > 1 => {
            let alone = jobs.chunks(1).zip(answers).map(|(job, answer)| async move {
                drop(answer.send(J::run(db, job).await.map(|mut outputs| outputs.remove(0))));
            });
            join_all(alone).await;
        }
        Err(error) => answers.into_iter().for_each(|answer| drop(answer.send(Err(error.clone())))),
    }
}
