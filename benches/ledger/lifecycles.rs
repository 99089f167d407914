//! Lifecycles through the library, with no HTTP: stage, submitted, settle, publish.

use std::time::Duration;

use adcp_ledger_core::{
    State,
    protocol::{Failure, Replay},
};
use anyhow::{Context, Result, ensure};

use crate::{
    deployment::{Deployment, Library, limit},
    meter::{Figure, Round, crowd},
    payloads::{self, Task},
    tally::Batch,
};

const REPLAY: Replay = Replay::Window(Duration::from_secs(86_400));

/// How an operation and its first attempt are committed.
#[derive(Clone, Copy)]
pub enum Staging {
    Together,
    Apart,
}

impl Library {
    /// Stages an operation, and records that the seller has taken it as a task.
    pub async fn submit(&self, id: &str, staging: Staging) -> Result<Task> {
        let (Self { ledger, caller }, order) = (self, payloads::order(id));
        let permit = match staging {
            Staging::Together => ledger.stage_and_begin(caller, id, order, REPLAY).await?.1,
            Staging::Apart => {
                ledger.stage(caller, id, order).await?;
                ledger.begin(caller, id, REPLAY).await?
            }
        };
        let mut task = None;
        let sent = permit.with_context(|| format!("{id} got no permit"))?.send_with(|frozen, _| {
            let reply = Task::read(id, &frozen).and_then(|read| task.insert(read).submitted());
            std::future::ready(reply.map_err(|error| Failure::NotSent(error.to_string())))
        });
        let operation = sent.await?;
        ensure!(operation.is(State::Submitted), "{id} is {}: {:?}", operation.state, operation.reason);
        task.context("nothing was sent")
    }

    /// Takes a batch as far as its events in the outbox.
    pub async fn settle(&self, batch: &Batch, clients: usize, staging: Staging) -> Result<Vec<Duration>> {
        crowd(clients, batch.count, |numbers| {
            let (library, batch) = (self.clone(), batch.clone());
            async move {
                for id in numbers.map(|n| batch.id(n)) {
                    let reply = library.submit(&id, staging).await?.completed()?;
                    let operation = library.ledger.record_poll(&library.caller, &id, reply).await?;
                    ensure!(
                        operation.is(State::Completed),
                        "{id} is {}: {:?}",
                        operation.state,
                        operation.reason
                    );
                }
                Ok(Vec::new())
            }
        })
        .await
    }
}

/// One round, for a library whose worker is running. The clock stops at the last acknowledgement.
pub async fn round(
    deployment: &Deployment<'_>,
    library: &Library,
    (clients, staging): (usize, Staging),
    count: usize,
) -> Result<Round> {
    let batch = deployment.batch("life", count);
    let work = async {
        library.settle(&batch, clients, staging).await?;
        deployment.published().await.map(|()| Vec::new())
    };
    let round = deployment.bench.meter(&[], count, work).await?;
    deployment.check(&batch).await?;
    Ok(round)
}

pub async fn measure(
    deployment: &Deployment<'_>,
    library: &Library,
    name: &str,
    staging: Staging,
) -> Result<Figure> {
    let bench = deployment.bench;
    let load = (bench.args.clients, staging);
    let rounds = bench.measure(name, async |count| round(deployment, library, load, count).await);
    library.with_worker(deployment.tally.clone(), rounds).await
}

/// Under one daily and monthly limit that every client shares and that is never reached, and under none.
/// They take short turns, so that a change in the machine's speed falls on both alike.
pub async fn measure_limited(deployment: &Deployment<'_>, name: &str) -> Result<(Figure, Figure)> {
    const TURNS_PER_ROUND: usize = 4;
    let limit = limit(|it| it.per_month = it.per_day)?;
    let (bench, libraries) =
        (deployment.bench, [deployment.library_under(vec![limit])?, deployment.library()?]);
    let load = (bench.args.clients, Staging::Together);
    let mut figures = [name, "Ledger, in turns with that, under none"].map(|name| Figure {
        name: name.into(),
        rounds: Vec::new(),
        is_one_run: true,
    });
    let turns = async {
        let mut rate = 0.0;
        for library in &libraries {
            rate = bench.warm_up(&mut async |count| round(deployment, library, load, count).await).await?;
        }
        for _ in 0..bench.args.rounds * TURNS_PER_ROUND {
            for (library, figure) in libraries.iter().zip(&mut figures) {
                let count = bench.round_size(rate / TURNS_PER_ROUND as f64);
                figure.rounds.push(round(deployment, library, load, count).await?);
            }
        }
        Ok(())
    };
    libraries[0].with_worker(deployment.tally.clone(), turns).await?;
    Ok(figures.into())
}
