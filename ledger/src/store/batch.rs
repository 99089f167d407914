//! Shared round trips: whatever queues while one batch is in flight goes in the next.

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};
use uuid::Uuid;

use super::Database;
use crate::Error;

const MAX_QUEUED: usize = 8192;
const MAX_JOBS: usize = 256;
const MAX_BYTES: usize = 2 << 20;
/// This many jobs are worth a second batch, which the server works on while the first waits for the disk.
const CROWD: usize = 12;
/// A batch that takes longer than this, on a lock or a large payload, stops holding up the next.
const PATIENCE: Duration = Duration::from_millis(25);
const MAX_IN_FLIGHT: usize = 4;

/// Work that can be done many at a time in one statement.
pub(crate) trait Job: Sized + Send + Sync + 'static {
    type Output: Send;

    /// Whether a batch waits for the disk. One that does not is back so soon that it must pause to be worth sharing.
    const COMMITS: bool = true;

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
    let (mut waiting, mut flights) = (Vec::new(), FuturesUnordered::new());
    let mut patience = pin!(sleep(PATIENCE));
    loop {
        let may_start = match flights.len() {
            0 => true,
            1 if J::COMMITS && waiting.len() >= CROWD => true,
            MAX_IN_FLIGHT => false,
            _ => patience.deadline() <= Instant::now(),
        };
        if may_start && !waiting.is_empty() {
            // Callers that are ready to run are about to queue; letting them costs a lone caller no wait.
            if !J::COMMITS {
                tokio::task::yield_now().await;
            }
            while waiting.len() < MAX_JOBS
                && let Ok(next) = queue.try_recv()
            {
                waiting.push(next);
            }
            let (jobs, answers) = take_batch(&mut waiting);
            if !jobs.is_empty() {
                flights.push(run(&db, jobs, answers));
                patience.as_mut().reset(Instant::now() + PATIENCE);
            }
            continue;
        }
        let room = MAX_JOBS - waiting.len();
        tokio::select! {
            biased;
            Some(()) = flights.next() => {}
            1.. = queue.recv_many(&mut waiting, room), if room > 0 => {}
            () = &mut patience, if !waiting.is_empty() && flights.len() < MAX_IN_FLIGHT => {}
            else => return,
        }
    }
}

fn take_batch<J: Job>(waiting: &mut Vec<(J, Answer<J>)>) -> (Vec<J>, Vec<Answer<J>>) {
    // A caller that has given up was promised nothing.
    waiting.retain(|(_, answer)| !answer.is_closed());
    let (mut taken, mut bytes) = (HashSet::new(), 0);
    let fits = |(job, _): &mut (J, Answer<J>)| {
        let fits =
            (bytes == 0 || bytes + job.bytes() <= MAX_BYTES) && job.exclusive().all(|id| taken.insert(id));
        bytes += if fits { job.bytes() } else { 0 };
        fits
    };
    waiting.extract_if(.., fits).unzip()
}

async fn run<J: Job>(db: &Database, jobs: Vec<J>, answers: Vec<Answer<J>>) {
    let jobs_may_race = jobs.len() > 1;
    // A send fails only when its caller has gone.
    match J::run(db, &jobs).await {
        Ok(outputs) => {
            answers.into_iter().zip(outputs).for_each(|(answer, output)| drop(answer.send(Ok(output))))
        }
        // The server rolled the batch back, perhaps for one job's sake, so each is tried alone.
        Err(error @ (Error::Contended(_) | Error::Database(_))) if jobs.len() > 1 || error.is_transient() => {
            let alone = jobs.chunks(1).zip(answers).map(|(job, answer)| async move {
                let mut outcome = J::run(db, job).await;
                // Two that raced in the batch race again now. The loser's next try sees the winner.
                if jobs_may_race && matches!(outcome, Err(Error::Contended(_))) {
                    outcome = J::run(db, job).await;
                }
                drop(answer.send(outcome.map(|mut outputs| outputs.remove(0))));
            });
            join_all(alone).await;
        }
        Err(error) => answers.into_iter().for_each(|answer| drop(answer.send(Err(error.clone())))),
    }
}
