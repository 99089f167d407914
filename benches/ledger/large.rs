//! A full database: the three rates against an empty one's, the pages, and the cost of doing nothing.
//!
//! It is filled by real lifecycles, real tasks at the sandbox seller and real callbacks. SQL only makes
//! the waiting operations a day old, and sets when each is next due.

use std::time::Duration;

use adcp_ledger_core::State;
use anyhow::{Result, ensure};

use crate::{
    Bench,
    buys::{self, ALL_ROLES},
    callbacks::{self, Target},
    comparison::{BUYS, CALLBACKS, LIFECYCLES, ours, start_up_millis, when},
    deployment::{Deployment, FILLING_CLIENTS, Library, Setup},
    lifecycles::{self, Staging},
    meter::Figure,
    pages,
    report::{self, Goal, Targets, megabytes, number},
    tally::Batch,
};

/// Callbacks come first, while the nonces are fresh.
const RATES: [&str; 3] = [CALLBACKS, LIFECYCLES, BUYS];
/// A queue's size follows the rate of work, and not how much has been done.
const KEPT_TABLES: &str = "relname not in ('open_operations', 'outbox', 'event_leases', 'search_queue')";
const FILLED_AT_ONCE: usize = 50_000;
/// At default timings, the mean wait between polls of an operation that is over eight hours old.
const POLL_SECONDS: usize = 60 * 60 + 30;

async fn rate(deployment: &Deployment<'_>, name: &str) -> Result<Figure> {
    match name {
        CALLBACKS => callbacks::measure(deployment, name, deployment.bench.args.clients).await,
        LIFECYCLES => lifecycles::measure(deployment, &deployment.library()?, name, Staging::Together).await,
        _ => buys::measure(deployment, name).await,
    }
}

pub async fn run(bench: &Bench) -> Result<()> {
    let mut empty = Vec::new();
    for name in RATES {
        empty.extend(ours(bench, name, async |on, name| rate(on, name).await).await?);
    }
    report::figures("On an empty database", &empty);
    bench.deploy(Setup::default(), async |on| full(on, &empty).await).await
}

async fn full(deployment: &mut Deployment<'_>, empty: &[Figure]) -> Result<()> {
    let (bench, mut targets, mut figures) = (deployment.bench, Targets::default(), Vec::new());
    let (settled, nonces) = (bench.args.settled, bench.args.nonces);
    let oldest = fill_settled(deployment, settled).await?;
    let stored = format!(
        "select sum(pg_total_relation_size(relid))::bigint from pg_stat_user_tables where schemaname = '{}'",
        deployment.schema
    );
    for (what, tables) in [("at rest", KEPT_TABLES), ("with the queues' free space", "true")] {
        let kilobytes =
            deployment.number(&format!("{stored} and {tables}")).await? as f64 / 1e3 / settled as f64;
        targets.add(&format!("Disk for each operation, {what}"), kilobytes, " KB", Goal::AtMost(3.5));
    }
    let waiting = fill_waiting(deployment, bench.args.waiting).await?;
    // Autovacuum would have kept up with a database that grew over months.
    deployment.execute("vacuum analyze").await?;
    deployment.execute("checkpoint").await?;

    let live_nonces = "select count(*) from @.replay_keys where body is null and expires_at > now()";
    fill_nonces(deployment, nonces).await?;
    for before in empty {
        spread(deployment, &waiting, 0).await?;
        let after = rate(deployment, &before.name).await?;
        let live = deployment.number(live_nonces).await?;
        let what = format!("{}, full against empty (live nonces at the end: {live})", before.name);
        targets.add(&what, 100.0 * after.rate() / before.rate(), "%", Goal::AtLeast(80.0));
        figures.push(after);
    }
    let size = number(deployment.number("select pg_database_size(current_database())").await? as f64 / 1e9);
    let title = format!(
        "With {settled} settled operations, {} waiting and {nonces} live nonces ({size} GB)",
        waiting.count
    );
    report::figures(&title, &figures);

    spread(deployment, &waiting, 0).await?;
    if let Some(slowest) = when(bench.wants("Pages"), pages::run(deployment, &oldest)).await? {
        targets.add("The slowest page", slowest, " ms", Goal::AtMost(100.0));
    }
    if bench.wants("Idle") {
        deployment.setup.poll_interval = None;
        idle(deployment, &waiting, &mut targets).await?;
        targets.add("From exec to `/readyz`", start_up_millis(deployment).await?, " ms", Goal::AtMost(200.0));
    }
    deployment.check_state(&waiting, State::Submitted).await?;
    targets.print("Targets on a full database");
    Ok(())
}

/// Returns the first batch.
async fn fill_settled(deployment: &Deployment<'_>, count: usize) -> Result<Batch> {
    let library = deployment.library()?;
    let sizes = (0..count).step_by(FILLED_AT_ONCE).map(|done| (done, FILLED_AT_ONCE.min(count - done)));
    let fill = async {
        let mut batches = Vec::new();
        for (done, size) in sizes {
            eprintln!("Filling: {done} of {count} settled");
            let batch = deployment.batch("old", size);
            library.settle(&batch, FILLING_CLIENTS, Staging::Together).await?;
            deployment.published().await?;
            deployment.check(&batch).await?;
            batches.push(batch);
        }
        Ok(batches.swap_remove(0))
    };
    library.with_worker(deployment.tally.clone(), fill).await
}

async fn fill_waiting(deployment: &Deployment<'_>, count: usize) -> Result<Batch> {
    eprintln!("Filling: {count} waiting");
    let batch = Batch::new("manual", count);
    deployment.library()?.dispatch(&batch).await?;
    deployment.check_state(&batch, State::Submitted).await?;
    // A worker would have indexed each of them within seconds.
    let young = "select count(*) from @.open_operations where young_until is not null";
    let indexed = async {
        while deployment.number(young).await? > 0 {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    };
    deployment.library()?.with_worker(deployment.tally.clone(), indexed).await?;
    let age = "update @.open_operations set document = (document::jsonb || jsonb_build_object('created_at', now() - interval '1 day'))::text
               where state = 'submitted'";
    deployment.execute(age).await?;
    let Library { ledger, caller } = deployment.library()?;
    let created_at = ledger.get(&caller, &batch.id(0)).await?.created_at;
    ensure!(created_at.duration_until(jiff::Timestamp::now()).as_hours() >= 23, "the waiting have not aged");
    Ok(batch)
}

async fn fill_nonces(deployment: &Deployment<'_>, count: usize) -> Result<()> {
    eprintln!("Filling: {count} nonces");
    let (server, _) = deployment.serve("receiver").await?;
    let target = Target { address: deployment.receiver, process: server.pid, clients: FILLING_CLIENTS };
    callbacks::round(deployment, &deployment.library()?, target, count).await.map(drop)
}

/// Makes the waiting operations fall due evenly over one wait, starting some seconds from now. Without
/// this, the polls missed while no worker ran would all land in the next figure.
async fn spread(deployment: &Deployment<'_>, waiting: &Batch, from: usize) -> Result<()> {
    deployment
        .make_due(waiting, &format!("now() + make_interval(secs => {from} + random() * {POLL_SECONDS})"))
        .await?;
    deployment.execute("vacuum analyze @.open_operations").await
}

/// `serve` with no caller, first with nothing due and then polling as the default timings have it.
async fn idle(deployment: &Deployment<'_>, waiting: &Batch, targets: &mut Targets) -> Result<()> {
    let (bench, mut rows) = (deployment.bench, Vec::new());
    let seconds = bench.args.idle_seconds;
    for (name, from) in
        [("Idle, nothing due", 86_400), ("Idle, each waiting operation polled about once an hour", 0)]
    {
        spread(deployment, waiting, from).await?;
        deployment.execute("checkpoint").await?;
        let (server, _) = deployment.serve(ALL_ROLES).await?;
        // Starting up, and catching up with what fell due meanwhile, is not idling.
        tokio::time::sleep(Duration::from_secs_f64(seconds / 3.0)).await;
        let before = deployment.sandbox.totals().polls;
        let wait = async {
            tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
            Ok(Vec::new())
        };
        let round = bench.meter(&[server.pid], 0, wait).await?;
        let polls = deployment.sandbox.totals().polls - before;
        let expected = if from == 0 { waiting.count as f64 * seconds / POLL_SECONDS as f64 } else { 0.0 };
        ensure!(
            (polls as f64 - expected).abs() <= 10.0 + expected / 4.0,
            "{name}: {polls} polls, not about {expected:.0}"
        );

        let share = |cpu: Duration| 100.0 * cpu.div_duration_f64(round.elapsed);
        let values = [
            polls as f64 / seconds,
            share(round.contender_cpu),
            share(round.postgres_cpu),
            round.commits as f64 / seconds,
            megabytes(round.peak_rss),
        ];
        rows.push(report::row(name, values));
        targets.add(name, share(round.contender_cpu), "% of a core", Goal::AtMost(1.0));
    }
    let headings = ["", "Polls/s", "Own % of a core", "PostgreSQL % of a core", "Commits/s", "Peak RSS MB"];
    report::table(&format!("Idle with {} waiting operations", waiting.count), &headings, rows);
    Ok(())
}
