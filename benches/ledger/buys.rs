//! Whole buys with each role in its own process: the PUT, the seller's reply and signed callback, and the event at an HTTP sink.

use std::sync::Arc;

use adcp_ledger_core::NewOperation;
use anyhow::Result;

use crate::{
    deployment::Deployment,
    http,
    meter::{Figure, Round},
    payloads,
    process::Pid,
    tally::Batch,
};

pub const ALL_ROLES: &str = "api,receiver,worker";

/// Each client waits for its buy to settle before it places the next. The clock stops at the last acknowledgement.
pub async fn round(
    deployment: &Deployment<'_>,
    processes: &[Pid],
    batch: &Batch,
    order: impl Fn(&str) -> NewOperation,
) -> Result<Round> {
    let put = |id: String| deployment.request("PUT", &format!("/v1/operations/{id}?wait=30"), &order(&id));
    let requests = Arc::new(batch.ids().map(put).collect::<Result<Vec<_>>>()?);
    let work = async {
        let clients = deployment.bench.args.clients.min(batch.count);
        let latencies = http::load(deployment.api, clients, requests.clone()).await?;
        deployment.published().await.map(|()| latencies)
    };
    let round = deployment.bench.meter(processes, batch.count, work).await?;
    deployment.check(batch).await?;
    deployment.check_purchases(batch)?;
    Ok(round)
}

pub async fn measure(deployment: &Deployment<'_>, name: &str) -> Result<Figure> {
    let roles = deployment.serve_apart().await?;
    let processes: Vec<_> = roles.iter().map(|role| role.pid).collect();
    let one =
        async |count| round(deployment, &processes, &deployment.batch("async", count), payloads::order).await;
    deployment.bench.measure(name, one).await
}
