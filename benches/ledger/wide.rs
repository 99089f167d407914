//! Every other path, at one size and at ten times that. A growth above 1 is faster than the input.

use std::{fmt::Write, time::Duration};

use adcp_ledger_core::{State, protocol::client::Transport};
use adcp_ledger_sandbox::{Replay, samples};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{
    Bench,
    buys::{self, ALL_ROLES},
    campaigns,
    deployment::{Deployment, Library, SELLER, Setup},
    meter::{Round, crowd, millis, quantile, repeat},
    payloads, process,
    report::{self, megabytes},
    sinks,
    tally::Batch,
};

const CLI_CALLS: usize = 11;

struct Cases<'a> {
    bench: &'a Bench,
    rows: Vec<Vec<String>>,
}

impl Cases<'_> {
    /// Runs a case at both sizes. Each round has a deployment of its own, warmed by a small run.
    async fn add(
        &mut self,
        name: &str,
        edit: impl Fn(&mut Setup),
        case: impl AsyncFn(&Deployment<'_>, usize) -> Result<Round>,
    ) -> Result<()> {
        let (bench, mut smaller) = (self.bench, f64::NAN);
        for size in [bench.args.size, 10 * bench.args.size].into_iter().filter(|_| bench.wants(name)) {
            let mut rounds = Vec::new();
            for _ in 0..bench.args.rounds {
                let mut setup = Setup::default();
                edit(&mut setup);
                let round = bench.deploy(setup, async |on| {
                    case(on, 10).await?;
                    case(on, size).await
                });
                rounds.push(Box::pin(round).await.with_context(|| format!("{name}: {size}"))?);
            }
            rounds.sort_by_key(|round| round.elapsed);
            let median = &rounds[rounds.len() / 2];
            eprintln!("{name}: {size} in {:.0} ms", millis(median.elapsed));
            let each = |time: Duration| time.as_secs_f64() * 1e6 / size as f64;
            let values = [
                millis(median.elapsed),
                each(median.elapsed),
                each(median.elapsed) / smaller,
                each(median.contender_cpu),
                each(median.postgres_cpu),
                if median.peak_rss > 0 { megabytes(median.peak_rss) } else { f64::NAN },
            ];
            self.rows.push(report::row(&format!("{name}: {size}"), values));
            smaller = each(median.elapsed);
        }
        Ok(())
    }
}

pub async fn run(bench: &Bench) -> Result<()> {
    let mut cases = Cases { bench, rows: Vec::new() };
    let usual = |_: &mut Setup| {};
    let a2a = |setup: &mut Setup| setup.transport = Transport::A2a;
    let hangs = |setup: &mut Setup| setup.sandbox.delay_ms = 600_000;
    let no_replay = |setup: &mut Setup| setup.sandbox.replay = Replay::Unsupported;

    cases.add("MCP buys", usual, whole_buys).await?;
    cases.add("A2A buys", a2a, whole_buys).await?;
    cases.add("Polls", usual, polls).await?;
    cases.add("Readback of one, among buys", no_replay, readback).await?;
    cases.add("Readback of a tenth, among buys", no_replay, readbacks).await?;
    cases.add("Resumes", a2a, resumes).await?;
    cases.add("In-process sink, events", usual, sinks::in_process).await?;
    cases.add("HTTP sink, events", usual, sinks::http).await?;
    cases.add("PostgreSQL sink, events", usual, sinks::postgres).await?;
    #[cfg(feature = "nats")]
    match sinks::nats_server() {
        Some(_) => cases.add("NATS sink, events", usual, sinks::nats).await?,
        None => println!("\nThe NATS sink is left out, because nats-server is not installed."),
    }
    cases.add("Claim and acknowledge, events", usual, sinks::pull).await?;
    cases.add("Claim and acknowledge over HTTP, events", usual, sinks::pull_over_http).await?;
    cases.add("Four streams, events", usual, sinks::four_streams).await?;
    cases.add("Changes in line on one buy", usual, campaigns::changes_to_one_buy).await?;
    cases.add("Changes, each to another buy", usual, campaigns::changes_to_many_buys).await?;
    cases.add("One stop, behind queued writes", hangs, campaigns::stop_behind).await?;
    cases.add("A thousand lifecycles, under this many limits", usual, campaigns::under_limits).await?;
    cases.add("Approvals", usual, campaigns::approvals).await?;
    cases.add("`reconcile`, buys", usual, campaigns::reconcile).await?;
    cases.add("One read through the gateway, kilobytes", usual, campaigns::large_read).await?;
    cases.add("Bulk `submit`, lines", usual, bulk).await?;
    cases.add("One request, kilobytes", usual, large_request).await?;
    let headings = ["", "ms", "µs each", "Growth", "Own CPU µs each", "PostgreSQL µs each", "Peak RSS MB"];
    report::table("Other paths (with no RSS, own CPU includes the seller or sink)", &headings, cases.rows);

    if bench.wants("Single commands") {
        bench.deploy(Setup::default(), async |on| single_commands(on).await).await?;
    }
    Ok(())
}

async fn whole_buys(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let (server, _) = deployment.serve(ALL_ROLES).await?;
    buys::round(deployment, &[server.pid], &deployment.batch("async", 10), payloads::order).await?;
    buys::round(deployment, &[server.pid], &deployment.batch("async", count), payloads::order).await
}

/// Dispatches a batch, which must stop in `state`, and brings forward its polls or readbacks. Then
/// times `work` and a worker until the batch is published.
async fn follow(
    deployment: &Deployment<'_>,
    (behaviour, count, state): (&str, usize, State),
    work: impl AsyncFnOnce(&Library, &Batch) -> Result<()>,
) -> Result<Round> {
    let (library, batch) = (deployment.library()?, deployment.batch(behaviour, count));
    library.dispatch(&batch).await?;
    deployment.check_state(&batch, state).await?;
    if state != State::InputRequired {
        deployment.make_due(&batch, "now()").await?;
    }
    let timed = async {
        work(&library, &batch).await?;
        deployment.published().await.map(|()| Vec::new())
    };
    let round =
        deployment.bench.meter(&[], count, library.with_worker(deployment.tally.clone(), timed)).await?;
    deployment.check(&batch).await?;
    deployment.check_purchases(&batch)?;
    Ok(round)
}

/// Tasks that have completed without a callback.
async fn polls(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    follow(deployment, ("silent", count, State::Submitted), async |_, _| Ok(())).await
}

/// Purchases whose replies were lost, at a seller that does not replay, in an account with `buys` others.
async fn lost_among(deployment: &Deployment<'_>, lost: usize, buys: usize) -> Result<Round> {
    deployment.sandbox.add_buys(samples::ACCOUNT, buys);
    let before = deployment.sandbox.totals().readback_pages;
    let round =
        follow(deployment, ("lost_reply", lost, State::DispatchUncertain), async |_, _| Ok(())).await?;
    let pages = deployment.sandbox.totals().readback_pages - before;
    ensure!(pages >= buys / deployment.setup.sandbox.page_size, "{pages} pages cannot hold {buys} buys");
    Ok(round)
}

async fn readback(deployment: &Deployment<'_>, buys: usize) -> Result<Round> {
    lost_among(deployment, 1, buys).await
}

async fn readbacks(deployment: &Deployment<'_>, buys: usize) -> Result<Round> {
    lost_among(deployment, buys / 10, buys - buys / 10).await
}

async fn resumes(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let resume = async |library: &Library, batch: &Batch| {
        let all = crowd(deployment.bench.args.clients, count, |numbers| {
            let (Library { ledger, caller }, batch) = (library.clone(), batch.clone());
            async move {
                for id in numbers.map(|n| batch.id(n)) {
                    let token = ledger.pause(&caller, &id, None).await?.token;
                    ledger.resume(&caller, &id, &token, json!({"context": {"approved": true}})).await?;
                }
                Ok(Vec::<()>::new())
            }
        });
        all.await.map(drop)
    };
    follow(deployment, ("pause", count, State::InputRequired), resume).await
}

/// Runs a command of the binary to its end, and returns what it printed.
async fn cli(deployment: &Deployment<'_>, args: &[&str]) -> Result<String> {
    let output = deployment.command(args)?.output().await?;
    ensure!(
        output.status.success(),
        "{args:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn scratch_file(deployment: &Deployment<'_>, name: &str, text: &str) -> Result<String> {
    let path = deployment.bench.cluster.scratch().join(name);
    std::fs::write(&path, text)?;
    Ok(path.to_string_lossy().into())
}

/// From exec to exit, to a seller that completes in its reply.
async fn bulk(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let (batch, mut lines) = (deployment.batch("sync", count), String::new());
    for id in batch.ids() {
        let mut line = serde_json::to_value(payloads::order(&id))?;
        line["id"] = id.into();
        writeln!(lines, "{line}")?;
    }
    let file = scratch_file(deployment, "bulk.jsonl", &lines)?;
    let mut usage = Default::default();
    let work = async {
        usage = process::run(&mut deployment.command(&["submit", &file])?).await?;
        Ok(Vec::new())
    };
    let round = deployment.bench.meter(&[], count, work).await?;
    deployment.check_state(&batch, State::Completed).await?;
    deployment.publish(&deployment.library()?).await?;
    deployment.check_purchases(&batch)?;
    Ok(Round { contender_cpu: usage.0, peak_rss: usage.1, ..round })
}

/// One buy through the API.
async fn large_request(deployment: &Deployment<'_>, kilobytes: usize) -> Result<Round> {
    let lines = payloads::small_objects(kilobytes);
    let order = |id: &str| {
        let mut order = payloads::order(id);
        order.request["ext"] = json!({"example": {"lines": lines}});
        order
    };
    let (server, _) = deployment.serve(ALL_ROLES).await?;
    buys::round(deployment, &[server.pid], &deployment.batch("sync", 1), payloads::order).await?;
    buys::round(deployment, &[server.pid], &deployment.batch("sync", 1), order).await
}

/// From exec to exit.
async fn single_commands(deployment: &Deployment<'_>) -> Result<()> {
    let batch = deployment.batch("sync", CLI_CALLS);
    let (mut submits, mut shows) = (Vec::new(), Vec::new());
    for id in batch.ids() {
        let file = scratch_file(deployment, "request.json", &payloads::order(&id).request.to_string())?;
        let submit = ["submit", &file, "--seller", SELLER, "--natural-key", &id, "--id", &id];
        for (args, times) in [(&submit[..], &mut submits), (&["show", &id], &mut shows)] {
            let once = repeat(1, async || {
                let printed = cli(deployment, args).await?;
                ensure!(printed.contains("completed"), "{args:?} printed {printed}");
                Ok(())
            });
            times.extend(once.await?);
        }
    }
    deployment.publish(&deployment.library()?).await?;
    deployment.check_purchases(&batch)?;
    let row = |(name, times): (&str, Vec<f64>)| {
        report::row(name, [0.5, 1.0].map(|share| quantile(times.clone(), share)))
    };
    report::table(
        "Single commands",
        &["", "Median ms", "Slowest ms"],
        [("`submit`", submits), ("`show`", shows)].map(row),
    );
    Ok(())
}
