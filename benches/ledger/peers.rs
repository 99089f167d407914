//! The Python peers in `benches/peers`. Each is tried in its ordinary configurations and measured in the best.

use std::{fmt, net::SocketAddr};

use adcp_ledger_sandbox::{Seller, SellerOptions};
use anyhow::{Result, ensure};
use tokio::{net::TcpStream, process::Command};

use crate::{
    Bench,
    callbacks::{self, Target},
    meter::{Figure, Round},
    payloads::{self, Task},
    process::{Child, free_address},
    tally::Batch,
};

pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers");
const SCHEMA: &str = "peer";

pub fn python(bench: &Bench) -> Result<Command> {
    let python = std::path::absolute(&bench.args.python)?;
    ensure!(python.exists(), "there is no {}: use `make bench`, or pass --no-peers", python.display());
    let mut command = Command::new(python);
    command.current_dir(FOLDER);
    command.env("DATABASE_URL", &bench.cluster.url).env("SCHEMA", SCHEMA);
    Ok(command)
}

#[derive(Clone, Copy)]
struct Workers(usize);

impl fmt::Display for Workers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Python SDK receiver, workers: {}", self.0)
    }
}

/// The official SDK's `WebhookReceiver` under uvicorn.
struct Receiver<'a> {
    bench: &'a Bench,
    seller: Seller,
    address: SocketAddr,
    child: Child,
}

impl<'a> Receiver<'a> {
    async fn start(bench: &'a Bench, workers: Workers) -> Result<Self> {
        bench.cluster.drop_schema(SCHEMA).await?;
        bench.cluster.execute(&format!("create schema {SCHEMA}")).await?;
        let (seller, address) = (Seller::start(SellerOptions::default()).await?, free_address()?);
        let args = format!(
            "-m uvicorn sdk_receiver:app --interface asgi3 --lifespan on --loop uvloop --http httptools --ws none \
             --no-access-log --no-proxy-headers --log-level warning --timeout-worker-healthcheck 60 \
             --host 127.0.0.1 --port {} --workers {}",
            address.port(),
            workers.0
        );
        let mut child =
            Child::spawn(python(bench)?.args(args.split(' ')).env("JWKS", seller.jwks().to_string()))?;
        child.hear("ready", workers.0).await?;
        child.until(async || TcpStream::connect(address).await.is_ok()).await?;
        Ok(Self { bench, seller, address, child })
    }

    async fn round(&self, clients: usize, count: usize) -> Result<Round> {
        let cluster = &self.bench.cluster;
        // It counts its live nonces for every callback, so it is at its best with none.
        cluster.execute(&format!("truncate {SCHEMA}.adcp_replay, {SCHEMA}.adcp_idempotency")).await?;
        let (batch, origin) = (Batch::new("call", count), format!("http://{}", self.address));
        let tasks = batch.ids().map(|id| Task::invent(&id, &origin)).collect::<Result<_>>()?;
        let target = Target { address: self.address, process: self.child.pid, clients };
        let round = callbacks::deliver(self.bench, &self.seller, target, tasks).await?;
        let nonces = cluster.number(&format!("select count(*) from {SCHEMA}.adcp_replay")).await?;
        let keys = format!("select count(*) from {SCHEMA}.adcp_idempotency where key like 'whk%'");
        let keys = cluster.number(&keys).await?;
        ensure!((nonces, keys) == (count, count), "{count} callbacks left {nonces} nonces and {keys} keys");
        Ok(round)
    }
}

/// The receiver's figures with all the clients, and with one.
pub async fn receiver(bench: &Bench) -> Result<(Figure, Figure)> {
    let clients = bench.args.clients;
    let trial = async |workers| {
        let receiver = Receiver::start(bench, workers).await?;
        bench.trial(async |count| receiver.round(clients, count).await).await
    };
    let best = bench.best(&[1, 2, 4].map(Workers), trial).await?;
    let receiver = Receiver::start(bench, best).await?;
    let busy = bench.measure(&best.to_string(), async |count| receiver.round(clients, count).await).await?;
    let alone =
        bench.measure("Python SDK receiver, one client", async |n| receiver.round(1, n).await).await?;
    drop(receiver);
    bench.cluster.drop_schema(SCHEMA).await?;
    Ok((busy, alone))
}

#[derive(Clone, Copy)]
struct Shape {
    mode: &'static str,
    processes: usize,
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "DBOS Transact, {}, processes: {}", self.mode, self.processes)
    }
}

/// DBOS processes that share the clients between them.
struct Dbos<'a> {
    bench: &'a Bench,
    children: Vec<Child>,
}

impl<'a> Dbos<'a> {
    async fn start(bench: &'a Bench, shape: Shape) -> Result<Self> {
        bench.cluster.drop_schema(SCHEMA).await?;
        let ((request, result), mut children) = (payloads::sample()?, Vec::new());
        let mut command = python(bench)?;
        command
            .arg("dbos_lifecycle.py")
            .env("MODE", shape.mode)
            .env("REQUEST", request)
            .env("RESULT", result);
        command.env("CLIENTS", bench.args.clients.div_ceil(shape.processes).to_string());
        for _ in 0..shape.processes {
            let mut child = Child::spawn(&mut command)?;
            child.hear("ready", 1).await?;
            children.push(child);
        }
        Ok(Self { bench, children })
    }

    async fn round(&mut self, count: usize) -> Result<Round> {
        let (batch, processes) = (Batch::new("life", count), self.children.iter().map(|child| child.pid));
        let processes: Vec<_> = processes.collect();
        let work = async {
            for (n, child) in self.children.iter_mut().enumerate() {
                let [first, end] = [n, n + 1].map(|n| count * n / processes.len());
                child.tell(&format!("{} {first} {end}", batch.prefix)).await?;
            }
            for child in &mut self.children {
                child.hear("done", 1).await?;
            }
            Ok(Vec::new())
        };
        let round = self.bench.meter(&processes, count, work).await?;
        let steps = format!(
            "select count(*) from {SCHEMA}.workflow_status join {SCHEMA}.operation_outputs using (workflow_uuid)
             where status = 'SUCCESS' and {}",
            batch.in_column("workflow_uuid")
        );
        let steps = self.bench.cluster.number(&steps).await?;
        ensure!(steps == 4 * count, "{count} workflows left {steps} steps of successful ones");
        Ok(round)
    }
}

pub async fn dbos(bench: &Bench) -> Result<Figure> {
    let shapes = [("threads", 1), ("threads", 2), ("async", 1), ("async", 2)];
    let trial = async |shape| {
        let mut dbos = Dbos::start(bench, shape).await?;
        bench.trial(async |count| dbos.round(count).await).await
    };
    let best = bench.best(&shapes.map(|(mode, processes)| Shape { mode, processes }), trial).await?;
    let mut dbos = Dbos::start(bench, best).await?;
    let figure = bench.measure(&best.to_string(), async |count| dbos.round(count).await).await?;
    drop(dbos);
    bench.cluster.drop_schema(SCHEMA).await?;
    Ok(figure)
}
