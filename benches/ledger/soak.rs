//! Lifecycles in bad weather: for a long time, under a held snapshot, and far from the database.

use std::{collections::HashSet, time::Duration};

use adcp_ledger_sandbox::Proxy;
use anyhow::Result;

use crate::{
    Bench,
    cluster::connect,
    comparison::{ours, when},
    deployment::{Deployment, Setup},
    lifecycles::{self, Staging},
    meter::{Figure, quantile, repeat},
    report::{self, Goal, Targets, number},
};

const MAX_DISK_BYTES: usize = 30_000_000_000;
const ADDED_MILLIS: f64 = 2.0;

pub async fn run(bench: &Bench) -> Result<()> {
    let mut targets = Targets::default();
    let usual = ours(bench, "Undisturbed", async |on, name| measure(on, name).await).await?;

    let distant = when(bench.wants("Added latency"), distant(bench)).await?;
    report::figures("Lifecycles with added latency", usual.iter().chain(distant.iter().flatten()));
    let slowest = distant.as_ref().and_then(|figures| figures.last());
    targets.ratio("With added latency, against undisturbed", slowest, usual.as_ref(), Goal::AtLeast(0.75));

    for (title, periods, holds_snapshot, goal) in
        [("Held snapshot", 4, true, 0.75), ("Long run", 10, false, 0.9)]
    {
        let run = bench.deploy(Setup::default(), async |on| {
            let holder = connect(&bench.cluster.url).await?;
            if holds_snapshot {
                holder.batch_execute("begin isolation level repeatable read; select 1").await?;
            }
            sustain(on, title, periods).await
        });
        let last = when(bench.wants(title), run).await?.flatten();
        targets.ratio(
            &format!("{title}: the last period against undisturbed"),
            last.as_ref(),
            usual.as_ref(),
            Goal::AtLeast(goal),
        );
    }
    targets.print("Soak");
    Ok(())
}

async fn measure(deployment: &Deployment<'_>, name: &str) -> Result<Figure> {
    lifecycles::measure(deployment, &deployment.limited_library()?, name, Staging::Together).await
}

/// Runs round after round for some periods, each a tenth of `--minutes`. Prints them all, and returns the last.
async fn sustain(deployment: &Deployment<'_>, title: &str, periods: usize) -> Result<Option<Figure>> {
    let (bench, library) = (deployment.bench, deployment.limited_library()?);
    let (period, load) = (bench.args.minutes * 6.0, (bench.args.clients, Staging::Together));
    let mut round = async |count| lifecycles::round(deployment, &library, load, count).await;
    let (mut figures, mut checkpoints, mut disk) = (Vec::new(), HashSet::new(), 0);
    let last_checkpoint = "select (checkpoint_lsn - '0/0')::bigint from pg_control_checkpoint()";
    let work = async {
        let mut rate = bench.warm_up(&mut round).await?;
        while figures.len() < periods && disk < MAX_DISK_BYTES {
            let name = format!("Up to minute {}", number((figures.len() + 1) as f64 * period / 60.0));
            let (mut figure, mut elapsed) = (Figure { name, rounds: Vec::new(), is_one_run: true }, 0.0);
            while elapsed < period && disk < MAX_DISK_BYTES {
                checkpoints.insert(deployment.number(last_checkpoint).await?);
                let last = round(bench.round_size(rate)).await?;
                (rate, elapsed) = (last.rate(), elapsed + last.elapsed.as_secs_f64());
                disk = bench.cluster.disk().await?;
                figure.rounds.push(last);
            }
            eprintln!("{title}. {}: {:.0} a second", figure.name, figure.rate());
            figures.push(figure);
        }
        Ok(())
    };
    library.with_worker(deployment.tally.clone(), work).await?;

    let vacuums = format!(
        "select sum(autovacuum_count)::bigint from pg_stat_user_tables where schemaname = '{}'",
        deployment.schema
    );
    report::figures(title, &figures);
    println!(
        "\n{} operations, {} automatic vacuums and {} checkpoints. The cluster reached {} GB{}.",
        figures.iter().map(|figure| figure.total().operations).sum::<usize>(),
        deployment.number(&vacuums).await?,
        checkpoints.len().saturating_sub(1),
        number(disk as f64 / 1e9),
        if disk < MAX_DISK_BYTES { "" } else { ", where the run stops" },
    );
    Ok(figures.pop())
}

/// Through a proxy in this process: first with no delay, which shows what the proxy itself costs.
async fn distant(bench: &Bench) -> Result<Vec<Figure>> {
    let postgres = &bench.cluster.postgres;
    let proxy = Proxy::start(([127, 0, 0, 1], postgres.port()).into()).await?;
    let url = postgres.url_via(&proxy.address().to_string());
    let probe = connect(&url).await?;
    let round_trip =
        async || anyhow::Ok(quantile(repeat(51, async || Ok(probe.batch_execute("").await?)).await?, 0.5));
    let through = async |name: String| {
        let setup = Setup { database_url: Some(url.clone()), ..Setup::default() };
        bench.deploy(setup, async |on| measure(on, &name).await).await
    };

    let (near, mut added) = (round_trip().await?, 0.0);
    let undelayed = through("Through the proxy, with no delay".into()).await?;
    // Timers round up to a millisecond, so the setting is the least that is measured to add enough.
    for micros in (100..=1000).step_by(100) {
        proxy.set_latency(Duration::from_micros(micros));
        added = round_trip().await? - near;
        if added >= ADDED_MILLIS {
            break;
        }
    }
    Ok(vec![undelayed, through(format!("With {} ms added to a round trip", number(added))).await?])
}
