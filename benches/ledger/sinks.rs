//! Each way out of the outbox, timed on a backlog of settlements.

use std::{sync::Arc, time::Duration};

use adcp_ledger_core::{Subscription, Tenants};
use adcp_ledger_worker::{CancellationToken, HttpSink, PostgresSink, Sink, Stream, Worker};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    deployment::{Deployment, FILLING_CLIENTS, Library, SINK_SECRET, TENANT},
    http::Connection,
    lifecycles::Staging,
    meter::Round,
    tally::Tallied,
};

/// Settles `count` operations with no worker running, and times `drain` until all are acknowledged.
async fn backlog(
    deployment: &Deployment<'_>,
    count: usize,
    drain: impl AsyncFnOnce(&Library) -> Result<()>,
) -> Result<Round> {
    let (library, batch) = (deployment.library()?, deployment.batch("event", count));
    library.settle(&batch, FILLING_CLIENTS, Staging::Together).await?;
    let round =
        deployment.bench.meter(&[], count, async { drain(&library).await.map(|()| Vec::new()) }).await?;
    deployment.check(&batch).await?;
    Ok(round)
}

async fn push(deployment: &Deployment<'_>, count: usize, sink: impl Sink) -> Result<Round> {
    backlog(deployment, count, async |library| library.with_worker(sink, deployment.published()).await).await
}

pub async fn in_process(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    push(deployment, count, deployment.tally.clone()).await
}

pub async fn http(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let url = format!("http://{}/events", deployment.sink).parse()?;
    push(deployment, count, HttpSink::new(url, vec![SINK_SECRET.into()])?).await
}

pub async fn postgres(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    deployment.execute("truncate @.published_events").await?;
    let round = push(deployment, count, Tallied(PostgresSink::new(None)?, deployment.tally.clone())).await?;
    let rows = deployment.number("select count(*) from @.published_events").await?;
    ensure!(rows == count, "the table holds {rows} of {count} events");
    Ok(round)
}

pub async fn pull(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let drain = async |Library { ledger, .. }: &Library| {
        while deployment.tally.missing() > 0 {
            let claim = ledger.claim_events(TENANT, 500, Duration::from_secs(5)).await?;
            ensure!(!claim.events.is_empty(), "the outbox ran out of events");
            claim.events.iter().for_each(|event| deployment.tally.record(&event.id));
            ledger.ack_events(TENANT, claim.lease).await?;
        }
        deployment.published().await
    };
    backlog(deployment, count, drain).await
}

pub async fn pull_over_http(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let _server = deployment.serve("api").await?;
    let drain = async |_: &Library| {
        let mut connection = Connection::open(deployment.api).await?;
        let claim = deployment.request("POST", "/v1/events/claim", &json!({"limit": 500, "wait": 5}))?;
        while deployment.tally.missing() > 0 {
            let claimed: Value = serde_json::from_slice(connection.call(&claim).await?)?;
            ensure!(claimed["lease"].is_string(), "the outbox ran out of events");
            let ids =
                claimed["items"].as_array().into_iter().flatten().filter_map(|event| event["id"].as_str());
            ids.for_each(|id| deployment.tally.record(id));
            connection
                .call(&deployment.request("POST", "/v1/events/ack", &json!({"lease": claimed["lease"]}))?)
                .await?;
        }
        deployment.published().await
    };
    backlog(deployment, count, drain).await
}

/// Each event goes to the default stream and to three named ones.
pub async fn four_streams(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    let subscription =
        |name: &str| Subscription { name: name.into(), tenants: Tenants::one(TENANT), types: None };
    let subscriptions = ["default", "billing", "warehouse", "alerts"].map(subscription);
    let streams = subscriptions.clone().map(|it| Stream::of(it, Arc::new(deployment.tally.clone())));
    deployment.library()?.ledger.events().subscribe(&subscriptions).await?;
    let drain = async |library: &Library| {
        let worker = streams.into_iter().fold(Worker::new(library.ledger.clone()), Worker::stream);
        let _worker = AbortOnDropHandle::new(tokio::spawn(worker.run(CancellationToken::new())));
        deployment.tally.complete().await?;
        while deployment.number("select count(*) from (select from @.outbox limit 1) o").await? > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    };
    backlog(deployment, count, drain).await
}

/// The server's program, if it is installed. Debian puts it outside an ordinary user's path.
#[cfg(feature = "nats")]
pub fn nats_server() -> Option<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join("nats-server")).find(|program| program.exists())
}

#[cfg(feature = "nats")]
pub async fn nats(deployment: &Deployment<'_>, count: usize) -> Result<Round> {
    use anyhow::Context;
    use async_nats::jetstream::{self, stream::Config};

    use crate::process::{Child, free_address};

    let (address, store) = (free_address()?, tempfile::tempdir_in(deployment.bench.cluster.scratch())?);
    let mut command = tokio::process::Command::new(nats_server().context("nats-server is not installed")?);
    command.args(["-js", "-a", "127.0.0.1", "-p", &address.port().to_string(), "-sd"]).arg(store.path());
    let mut server = Child::spawn(command.stderr(std::process::Stdio::null()))?;
    server.until(async || tokio::net::TcpStream::connect(address).await.is_ok()).await?;
    let url = format!("nats://{address}");
    let config = Config { name: "events".into(), subjects: vec!["adcp.>".into()], ..Config::default() };
    let mut stream = jetstream::new(async_nats::connect(&url).await?).create_stream(config).await?;

    let sink = adcp_ledger_worker::NatsSink::new(url.into(), None);
    let round = push(deployment, count, Tallied(sink, deployment.tally.clone())).await?;
    let stored = stream.info().await?.state.messages;
    ensure!(stored == count as u64, "the stream holds {stored} of {count} events");
    Ok(round)
}
