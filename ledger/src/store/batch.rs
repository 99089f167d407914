//! Shared round trips: whatever queues while one batch is in flight goes in the next.

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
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
const SECOND_BATCH: usize = 12;
/// With a server that is far away, this many are worth a second or third, and no batch waits to fill.
const FURTHER_BATCH: usize = 8;
/// How long after the last batch began a small one may wait to fill.
const LINGER: Duration = Duration::from_millis(5);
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

/// How many callers there have lately been at once. Most of what a small commit costs the server is the same
/// whatever it holds, so it is worth a short wait for half of them. A lone caller never waits.
#[derive(Default)]
struct Crowd(f32);

impl Crowd {
    fn see(&mut self, callers: usize) {
        self.0 = self.0.max(callers as f32);
    }

    fn half(&self) -> usize {
        (self.0 as usize / 2).min(MAX_JOBS / 4)
    }

    /// The estimate fades with each batch, and quickly if the batch waited in vain.
    fn fade(&mut self, batch: usize) {
        self.0 *= if batch < self.half() { 0.75 } else { 0.99 };
    }
}

async fn collect<J: Job>(db: Arc<Database>, mut queue: mpsc::Receiver<(J, Answer<J>)>) {
    let (mut waiting, mut flights) = (Vec::new(), FuturesUnordered::new());
    let (mut crowd, mut in_flight, mut last_start) = (Crowd::default(), 0, Instant::now());
    let mut alarm = pin!(sleep(PATIENCE));
    loop {
        crowd.see(waiting.len() + in_flight);
        let is_far = db.distance.is_far();
        let wait = match flights.len() {
            0 if J::COMMITS && !is_far && waiting.len() < crowd.half() => LINGER,
            0 => Duration::ZERO,
            1 if J::COMMITS && waiting.len() >= crowd.half().max(SECOND_BATCH) => Duration::ZERO,
            1 if !J::COMMITS && is_far => Duration::ZERO,
            1 | 2 if is_far && waiting.len() >= (crowd.half() / 2).max(FURTHER_BATCH) => Duration::ZERO,
            _ => PATIENCE,
        };
        let has_turn = !waiting.is_empty() && flights.len() < MAX_IN_FLIGHT;
        if has_turn && last_start.elapsed() >= wait {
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
                let size = jobs.len();
                flights.push(run(&db, jobs, answers).map(move |()| size));
                (in_flight, last_start) = (in_flight + size, Instant::now());
                crowd.fade(size);
            }
            continue;
        }
        if has_turn && alarm.deadline() != last_start + wait {
            alarm.as_mut().reset(last_start + wait);
        }
        let room = MAX_JOBS - waiting.len();
        tokio::select! {
            biased;
            Some(size) = flights.next() => in_flight -= size,
            1.. = queue.recv_many(&mut waiting, room), if room > 0 => {}
            () = &mut alarm, if has_turn => {}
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

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use tokio::sync::Semaphore;

    use super::*;

    /// Stands in for the server: it notes each batch, and holds it until it is let through.
    struct Server {
        batches: Mutex<Vec<Vec<u8>>>,
        gate: Semaphore,
        /// What the next batches that hold job 0 fail with.
        failures: Mutex<Vec<Error>>,
    }

    struct Numbered {
        server: Arc<Server>,
        number: u8,
        operation: u8,
        bytes: usize,
    }

    impl Job for Numbered {
        type Output = u8;

        fn exclusive(&self) -> impl Iterator<Item = Uuid> {
            std::iter::once(Uuid::from_u128(self.operation.into()))
        }

        fn bytes(&self) -> usize {
            self.bytes
        }

        async fn run(_: &Database, jobs: &[Self]) -> Result<Vec<u8>, Error> {
            let (server, numbers) = (&jobs[0].server, jobs.iter().map(|job| job.number).collect::<Vec<_>>());
            server.batches.lock().unwrap().push(numbers.clone());
            drop(server.gate.acquire().await);
            let failure = numbers.contains(&0).then(|| server.failures.lock().unwrap().pop());
            failure.flatten().map_or(Ok(numbers), Err)
        }
    }

    struct Rig(Arc<Server>, Batcher<Numbered>);

    impl Rig {
        fn new(is_open: bool, failures: Vec<Error>) -> Self {
            let gate = Semaphore::new(if is_open { MAX_JOBS } else { 0 });
            let db = Database::new("postgres://unused/unused", "unused", 1, Vec::new(), Default::default());
            let server = Server { batches: Mutex::default(), gate, failures: Mutex::new(failures) };
            Self(Arc::new(server), Batcher::start(Arc::new(db.unwrap())))
        }

        /// Queues jobs, each as its number, operation and size, before the batcher can run.
        async fn submit(&self, jobs: &[(u8, u8, usize)]) -> Vec<Option<u8>> {
            let submit = |&(number, operation, bytes)| {
                self.1.submit(Numbered { server: self.0.clone(), number, operation, bytes }).map(Result::ok)
            };
            join_all(jobs.iter().map(submit)).await
        }

        fn batches(&self) -> Vec<Vec<u8>> {
            self.0.batches.lock().unwrap().clone()
        }
    }

    #[tokio::test]
    async fn jobs_share_a_batch_unless_they_are_for_one_operation_or_too_large() {
        let rig = Rig::new(true, Vec::new());
        let answers = rig.submit(&[(1, 1, 1), (2, 1, 1), (3, 3, 2 * MAX_BYTES), (4, 4, 1), (5, 1, 1)]).await;
        assert_eq!(answers, [1, 2, 3, 4, 5].map(Some));
        assert_eq!(rig.batches(), [vec![1, 4], vec![2], vec![3], vec![5]]);
    }

    #[tokio::test]
    async fn a_job_that_the_server_refuses_fails_no_neighbour() {
        let rig = Rig::new(true, vec![Error::Database(String::new()); 2]);
        assert_eq!(rig.submit(&[(1, 1, 0), (0, 0, 0), (2, 2, 0)]).await, [Some(1), None, Some(2)]);
        assert_eq!(rig.batches(), [vec![1, 0, 2], vec![1], vec![0], vec![2]]);
    }

    #[tokio::test]
    async fn a_job_that_loses_a_race_is_tried_again_but_not_for_ever() {
        for (losses, jobs, answer) in [(1, 1, Some(0)), (2, 2, Some(0)), (9, 2, None)] {
            let rig = Rig::new(true, vec![Error::Contended(String::new()); losses]);
            assert_eq!(rig.submit(&[(0, 0, 0), (1, 1, 0)][..jobs]).await[0], answer);
        }
    }

    #[tokio::test]
    async fn a_batch_that_may_have_been_committed_is_never_repeated() {
        let rig = Rig::new(true, vec![Error::Unavailable(String::new())]);
        assert_eq!(rig.submit(&[(0, 0, 0), (1, 1, 0)]).await, [None, None]);
        assert_eq!(rig.batches().len(), 1);
    }

    #[tokio::test]
    async fn a_job_whose_caller_gave_up_while_it_waited_is_not_run() {
        let rig = Rig::new(true, Vec::new());
        assert!(rig.submit(&[(1, 1, 0)]).now_or_never().is_none());
        rig.submit(&[(2, 2, 0)]).await;
        assert_eq!(rig.batches(), [[2]]);
    }

    #[test]
    fn a_caller_that_is_left_alone_soon_stops_waiting_for_others() {
        let mut crowd = Crowd::default();
        crowd.see(32);
        assert_eq!(crowd.half(), 16);
        (0..8).for_each(|_| crowd.fade(1));
        assert_eq!(crowd.half(), 1);
    }

    #[tokio::test]
    async fn a_stuck_batch_does_not_hold_up_the_next() {
        let rig = Rig::new(false, Vec::new());
        let opener = async {
            while rig.batches().len() < 2 {
                sleep(PATIENCE).await;
            }
            rig.0.gate.add_permits(2);
        };
        let both = async { tokio::join!(rig.submit(&[(1, 1, 0), (2, 1, 0)]), opener).0 };
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), both).await.unwrap(), [Some(1), Some(2)]);
    }
}
