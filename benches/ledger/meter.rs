//! Rounds: what a number of operations cost, and how many to take.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::task::JoinSet;

use crate::{
    Bench,
    process::{self, Pid},
};

/// The cost of some operations.
#[derive(Clone, Default)]
pub struct Round {
    pub operations: usize,
    pub elapsed: Duration,
    pub contender_cpu: Duration,
    pub postgres_cpu: Duration,
    /// Zero where the contender is a library in the generator's own process.
    pub generator_cpu: Duration,
    /// Transactions that wrote.
    pub commits: usize,
    pub wal_bytes: usize,
    /// Of the contender's processes. Zero where it has none of its own.
    pub peak_rss: usize,
    /// Each operation's, where a client waits for it.
    pub latencies: Vec<Duration>,
}

impl Round {
    pub fn rate(&self) -> f64 {
        self.operations as f64 / self.elapsed.as_secs_f64()
    }

    pub fn add(&mut self, other: &Self) {
        self.operations += other.operations;
        self.elapsed += other.elapsed;
        self.contender_cpu += other.contender_cpu;
        self.postgres_cpu += other.postgres_cpu;
        self.generator_cpu += other.generator_cpu;
        self.commits += other.commits;
        self.wal_bytes += other.wal_bytes;
        self.peak_rss = self.peak_rss.max(other.peak_rss);
        self.latencies.extend(&other.latencies);
    }
}

/// The rounds of one contender.
pub struct Figure {
    pub name: String,
    pub rounds: Vec<Round>,
    /// Whether the rounds are slices of one run, whose stalls a median would hide.
    pub is_one_run: bool,
}

impl Figure {
    /// The median of the rounds' rates, or the rate of the one run.
    pub fn rate(&self) -> f64 {
        if self.is_one_run { self.total().rate() } else { quantile(self.rounds.iter().map(Round::rate), 0.5) }
    }

    /// A quantile of all the rounds' latencies, in milliseconds.
    pub fn latency(&self, share: f64) -> f64 {
        quantile(self.rounds.iter().flat_map(|round| &round.latencies).copied().map(millis), share)
    }

    pub fn total(&self) -> Round {
        let mut total = Round::default();
        self.rounds.iter().for_each(|round| total.add(round));
        total
    }
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Interpolated between neighbours, and NaN if there are no values.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    let place = last as f64 * share;
    let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

impl Bench {
    /// Times `work`, which does `operations` and returns any latencies. `processes` are the
    /// contender's; with none, it is this process.
    pub async fn meter(
        &self,
        processes: &[Pid],
        operations: usize,
        work: impl Future<Output = Result<Vec<Duration>>>,
    ) -> Result<Round> {
        let (before, own_before) = (self.counters(processes).await?, Pid::own().cpu());
        let started = Instant::now();
        let latencies = work.await?;
        let (elapsed, own) = (started.elapsed(), Pid::own().cpu() - own_before);
        let after = self.counters(processes).await?;
        let (contender_cpu, generator_cpu) = match processes {
            [] => (own, Duration::ZERO),
            _ => (after.contender_cpu.saturating_sub(before.contender_cpu), own),
        };
        Ok(Round {
            operations,
            elapsed,
            contender_cpu,
            postgres_cpu: after.postgres_cpu.saturating_sub(before.postgres_cpu),
            generator_cpu,
            commits: after.commits - before.commits,
            wal_bytes: after.wal_bytes - before.wal_bytes,
            peak_rss: process::peak_rss(processes),
            latencies,
        })
    }

    /// The totals so far. Transaction ids count commits, because the statistics views lag by seconds.
    async fn counters(&self, processes: &[Pid]) -> Result<Round> {
        let cluster = &self.cluster;
        Ok(Round {
            commits: cluster.number("select pg_snapshot_xmax(pg_current_snapshot())::text::bigint").await?,
            wal_bytes: cluster.number("select (pg_current_wal_insert_lsn() - '0/0')::bigint").await?,
            contender_cpu: processes.iter().map(|pid| pid.family_cpu()).sum(),
            postgres_cpu: cluster.postmaster.family_cpu(),
            ..Round::default()
        })
    }

    /// Warms a contender up, and returns its rate so far. `round` runs and checks that many operations.
    pub async fn warm_up(&self, round: &mut impl AsyncFnMut(usize) -> Result<Round>) -> Result<f64> {
        let (mut count, enough) = (self.args.clients, self.args.seconds / 3.0);
        // The first round opens connections and compiles schemas, so its time says nothing.
        round(count).await?;
        loop {
            let last = round(count).await?;
            if last.elapsed.as_secs_f64() >= enough {
                return Ok(last.rate());
            }
            count = ((last.rate() * enough * 1.3) as usize).max(count + 1);
        }
    }

    /// How many operations make a round at this rate.
    pub fn round_size(&self, rate: f64) -> usize {
        ((rate * self.args.seconds) as usize).max(self.args.clients)
    }

    /// Warms up, then takes the rounds.
    pub async fn measure(
        &self,
        name: &str,
        mut round: impl AsyncFnMut(usize) -> Result<Round>,
    ) -> Result<Figure> {
        let rounds = async {
            let (count, mut rounds) = (self.round_size(self.warm_up(&mut round).await?), Vec::new());
            for _ in 0..self.args.rounds {
                rounds.push(round(count).await?);
            }
            anyhow::Ok(rounds)
        };
        eprint!("{name}: ");
        let figure = Figure {
            name: name.into(),
            rounds: rounds.await.with_context(|| name.to_owned())?,
            is_one_run: false,
        };
        eprintln!("{:.0} a second", figure.rate());
        Ok(figure)
    }

    /// The rate of one round after a warm-up, by which to choose a configuration.
    pub async fn trial(&self, mut round: impl AsyncFnMut(usize) -> Result<Round>) -> Result<f64> {
        let count = self.round_size(self.warm_up(&mut round).await?);
        Ok(round(count).await?.rate())
    }

    /// The configuration to which `trial` gives the highest rate.
    pub async fn best<C: Copy + std::fmt::Display>(
        &self,
        configurations: &[C],
        mut trial: impl AsyncFnMut(C) -> Result<f64>,
    ) -> Result<C> {
        let mut rates = Vec::new();
        for &configuration in configurations {
            let rate = trial(configuration).await.with_context(|| configuration.to_string())?;
            eprintln!("  trying {configuration}: {rate:.0} a second");
            rates.push((configuration, rate));
        }
        Ok(rates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).context("there is nothing to try")?.0)
    }
}

/// Hands out the numbers below a count, each once, to clients that race for them.
#[derive(Clone)]
pub struct Numbers(Arc<AtomicUsize>, usize);

impl Iterator for Numbers {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        Some(self.0.fetch_add(1, Relaxed)).filter(|n| *n < self.1)
    }
}

/// Runs `clients` tasks that share the numbers below `count`, and gathers what they return.
pub async fn crowd<T: Send + 'static, F: Future<Output = Result<Vec<T>>> + Send + 'static>(
    clients: usize,
    count: usize,
    mut client: impl FnMut(Numbers) -> F,
) -> Result<Vec<T>> {
    let numbers = Numbers(Arc::default(), count);
    let mut tasks: JoinSet<_> = (0..clients).map(|_| client(numbers.clone())).collect();
    let mut all = Vec::new();
    while let Some(outputs) = tasks.join_next().await {
        all.extend(outputs??);
    }
    Ok(all)
}

/// Does something a number of times in a row, and returns the milliseconds that each took.
pub async fn repeat(times: usize, mut once: impl AsyncFnMut() -> Result<()>) -> Result<Vec<f64>> {
    let mut taken = Vec::new();
    for _ in 0..times {
        let started = Instant::now();
        once().await?;
        taken.push(millis(started.elapsed()));
    }
    Ok(taken)
}
