//! The side-by-side comparison. Each contender starts on empty tables and has the machine to itself.

use anyhow::Result;

use crate::{
    Bench, Scenario, buys, callbacks,
    deployment::{Deployment, Setup},
    gateway,
    lifecycles::{self, Staging},
    meter::{Figure, millis, quantile},
    peers,
    report::{self, Goal, Targets, megabytes},
    restate, sql_limit,
};

pub const LIFECYCLES: &str = "Ledger lifecycles";
pub const CALLBACKS: &str = "Ledger callbacks";
pub const BUYS: &str = "Ledger whole buys";
const STARTS: usize = 7;

pub async fn run(bench: &Bench) -> Result<()> {
    let mut targets = Targets::default();
    let wants_peer = |name| !bench.args.no_peers && bench.wants(name);

    if bench.runs(Scenario::Lifecycles) {
        let dbos = when(wants_peer("DBOS Transact"), peers::dbos(bench)).await?;
        let together = ours(bench, LIFECYCLES, async |on, name| {
            lifecycles::measure(on, &on.library()?, name, Staging::Together).await
        })
        .await?;
        let name = "Ledger, `stage` and `begin` apart";
        let apart = ours(bench, name, async |on, name| {
            lifecycles::measure(on, &on.library()?, name, Staging::Apart).await
        })
        .await?;
        let name = "Ledger, under one shared limit";
        let in_turns = bench.deploy(Setup::default(), async |on| lifecycles::measure_limited(on, name).await);
        let (limited, unlimited) = when(bench.wants(name), in_turns).await?.unzip();
        let limit = when(wants_peer("Bare SQL"), sql_limit::measure(bench)).await?;
        report::figures(
            "Lifecycles",
            [&together, &apart, &limited, &unlimited, &dbos, &limit].into_iter().flatten(),
        );
        targets.ratio("Lifecycles against DBOS", together.as_ref(), dbos.as_ref(), Goal::AtLeast(30.0));
        targets.ratio(
            "With `stage` and `begin` apart, against DBOS",
            apart.as_ref(),
            dbos.as_ref(),
            Goal::None,
        );
        targets.ratio(
            "Under a limit, against none",
            limited.as_ref(),
            unlimited.as_ref(),
            Goal::AtLeast(0.8),
        );
        targets.ratio("Under a limit, against DBOS", limited.as_ref(), dbos.as_ref(), Goal::AtLeast(30.0));
        targets.ratio("Lifecycles against bare SQL", together.as_ref(), limit.as_ref(), Goal::None);
    }

    if bench.runs(Scenario::Callbacks) {
        let busy =
            ours(bench, CALLBACKS, async |on, name| callbacks::measure(on, name, bench.args.clients).await)
                .await?;
        let alone =
            ours(bench, "Ledger, one client", async |on, name| callbacks::measure(on, name, 1).await).await?;
        let (sdk, sdk_alone) = when(wants_peer("Python SDK receiver"), peers::receiver(bench)).await?.unzip();
        report::figures("Callbacks over HTTP", [&busy, &sdk, &alone, &sdk_alone].into_iter().flatten());
        targets.ratio("Callbacks against the Python SDK", busy.as_ref(), sdk.as_ref(), Goal::AtLeast(22.0));
        if let Some((ours, theirs)) = alone.zip(sdk_alone) {
            let ratio = ours.latency(0.5) / theirs.latency(0.5);
            targets.add("One client's median latency against the Python SDK", ratio, "×", Goal::AtMost(0.2));
        }
        memory(&mut targets, "Peak RSS of the receiver", busy.as_ref());
    }

    if bench.runs(Scenario::Buys) {
        let buys = ours(bench, BUYS, async |on, name| buys::measure(on, name).await).await?;
        let restate = when(wants_peer("Restate"), restate::measure(bench)).await?;
        report::figures(
            "Whole buys (the generator includes the seller and the sink)",
            [&buys, &restate].into_iter().flatten(),
        );
        targets.ratio("Whole buys against Restate", buys.as_ref(), restate.as_ref(), Goal::AtLeast(5.0));
        memory(&mut targets, "Peak RSS of the three roles together", buys.as_ref());
        let name = "From exec to `/readyz`";
        let starts = bench.deploy(Setup::default(), async |on| start_up_millis(on).await);
        if let Some(median) = when(bench.wants(name), starts).await? {
            targets.add(name, median, " ms", Goal::AtMost(200.0));
        }
    }
    if bench.runs(Scenario::Gateway) {
        gateway::compare(bench, &mut targets).await?;
    }
    targets.print("Targets");
    Ok(())
}

pub async fn when<T>(is_wanted: bool, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    if is_wanted { Box::pin(work).await.map(Some) } else { Ok(None) }
}

/// A figure of the ledger's on a new deployment, if it is wanted.
pub async fn ours(
    bench: &Bench,
    name: &str,
    measure: impl AsyncFnOnce(&Deployment<'_>, &str) -> Result<Figure>,
) -> Result<Option<Figure>> {
    when(bench.wants(name), bench.deploy(Setup::default(), async |on| measure(on, name).await)).await
}

fn memory(targets: &mut Targets, what: &str, figure: Option<&Figure>) {
    if let Some(figure) = figure {
        targets.add(what, megabytes(figure.total().peak_rss), " MB", Goal::AtMost(64.0));
    }
}

pub async fn start_up_millis(deployment: &Deployment<'_>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..STARTS {
        times.push(millis(deployment.serve(buys::ALL_ROLES).await?.1));
    }
    Ok(quantile(times, 0.5))
}
