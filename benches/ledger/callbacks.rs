//! Signed callbacks over HTTP to `serve --role receiver`. Staging, signing and publishing are outside the clock.

use std::{net::SocketAddr, sync::Arc};

use adcp_ledger_core::State;
use adcp_ledger_sandbox::Seller;
use anyhow::{Context, Result};

use crate::{
    Bench,
    deployment::{Deployment, FILLING_CLIENTS, Library},
    http,
    lifecycles::Staging,
    meter::{Figure, Round, crowd},
    payloads::Task,
    process::Pid,
};

/// A server that takes callbacks, and how many clients send them.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: SocketAddr,
    pub process: Pid,
    pub clients: usize,
}

/// Signs each task's callback, and then times their delivery. The peer is driven by this too.
pub async fn deliver(bench: &Bench, seller: &Seller, target: Target, tasks: Vec<Task>) -> Result<Round> {
    let sign = |task: Task| {
        let (url, body) = (&task.push_notification_config.url, task.callback());
        let path =
            url.strip_prefix(&format!("http://{}", target.address)).context("a route leads elsewhere")?;
        let headers = seller.sign(url, body.as_bytes())?;
        let headers = headers.iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        http::request("POST", (target.address, path), headers, body.as_bytes())
    };
    let requests = Arc::new(tasks.into_iter().map(sign).collect::<Result<Vec<_>>>()?);
    let load = http::load(target.address, target.clients, requests.clone());
    bench.meter(&[target.process], requests.len(), load).await
}

pub async fn round(
    deployment: &Deployment<'_>,
    library: &Library,
    target: Target,
    count: usize,
) -> Result<Round> {
    let batch = deployment.batch("call", count);
    let tasks = crowd(FILLING_CLIENTS, count, |numbers| {
        let (library, batch) = (library.clone(), batch.clone());
        async move {
            let mut tasks = Vec::new();
            for n in numbers {
                tasks.push(library.submit(&batch.id(n), Staging::Together).await?);
            }
            Ok(tasks)
        }
    });
    let round = deliver(deployment.bench, &deployment.sandbox, target, tasks.await?).await?;
    // No worker has run yet, so only the callbacks can have settled them.
    deployment.check_state(&batch, State::Completed).await?;
    deployment.publish(library).await?;
    deployment.check(&batch).await?;
    Ok(round)
}

pub async fn measure(deployment: &Deployment<'_>, name: &str, clients: usize) -> Result<Figure> {
    let (library, (server, _)) = (deployment.library()?, deployment.serve("receiver").await?);
    let target = Target { address: deployment.receiver, process: server.pid, clients };
    deployment.bench.measure(name, async |count| round(deployment, &library, target, count).await).await
}
