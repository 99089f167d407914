//! Restate's server with a workflow of four empty steps, called over HTTP as whole buys are.

use std::{fmt, net::SocketAddr, path::Path, process::Stdio, sync::Arc};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::{
    Bench,
    http::{self, Connection},
    meter::{Figure, Round},
    payloads,
    peers::FOLDER,
    process::{Child, free_address},
    tally::Batch,
};

const JSON: [(&str, &str); 2] = [("content-type", "application/json"), ("accept", "application/json")];

#[derive(Clone, Copy)]
struct Partitions(usize);

impl fmt::Display for Partitions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Restate, partitions: {}", self.0)
    }
}

struct Restate<'a> {
    bench: &'a Bench,
    ingress: SocketAddr,
    server: Child,
    service: Child,
    _data: tempfile::TempDir,
}

/// The server itself, since npm's launcher would count as the contender.
fn server() -> Result<Command> {
    let routes = std::fs::read_to_string("/proc/net/route")?;
    ensure!(
        routes.lines().count() <= 1,
        "Restate calls GitHub as it starts: use `make bench`, which cuts it off"
    );
    let packages = Path::new(FOLDER).join("node_modules/@restatedev").read_dir();
    let packages = packages.context("Restate is not installed: use `make bench`, or pass --no-peers")?;
    let mut programs = packages.flatten().map(|package| package.path().join("bin/restate-server"));
    Ok(Command::new(
        programs.find(|program| program.exists()).context("Restate has no server for this machine")?,
    ))
}

impl<'a> Restate<'a> {
    async fn start(bench: &'a Bench, partitions: Partitions) -> Result<Self> {
        let [ingress, admin, fabric, endpoint] = [(); 4].map(|()| free_address());
        let (ingress, admin, endpoint) = (ingress?, admin?, endpoint?);
        let mut node = Command::new(&bench.args.node);
        node.current_dir(FOLDER).arg("restate_lifecycle.ts").env("RESULT", payloads::sample()?.1);
        node.env("PORT", endpoint.port().to_string()).env("RESTATE_LOGGING", "ERROR").stderr(Stdio::null());
        let service = Child::spawn(&mut node)?;

        let (data, mut command) = (tempfile::tempdir_in(bench.cluster.scratch())?, server()?);
        let args = format!(
            "--no-logo --listen-mode tcp --bind-ip 127.0.0.1 --advertised-host 127.0.0.1 --log-filter off \
             --bind-port {} --default-num-partitions {}",
            fabric?.port(),
            partitions.0
        );
        command.args(args.split(' ')).arg("--base-dir").arg(data.path());
        command.env("RESTATE_INGRESS__BIND_ADDRESS", ingress.to_string());
        command.env("RESTATE_ADMIN__BIND_ADDRESS", admin.to_string());
        command.env("RESTATE_DISABLE_TELEMETRY", "true").env("DO_NOT_TRACK", "1");
        let mut server = Child::spawn(&mut command)?;

        let deployment = format!(r#"{{"uri": "http://{endpoint}"}}"#);
        let register = http::request("POST", (admin, "/deployments"), JSON, deployment.as_bytes())?;
        let first = http::request("POST", (ingress, "/lifecycle/first/run"), JSON, b"{}")?;
        for (address, request) in [(admin, register), (ingress, first)] {
            let call = async || Connection::open(address).await?.call(&request).await.map(drop);
            let ready = server.until(async || call().await.is_ok()).await;
            ready.context("Restate's workflow needs Node.js 24 or later: see --node")?;
        }
        Ok(Self { bench, ingress, server, service, _data: data })
    }

    async fn round(&self, count: usize) -> Result<Round> {
        let (batch, request) = (Batch::new("life", count), payloads::sample()?.0);
        let path = |id: &str, action: &str| format!("/lifecycle/{id}/{action}");
        let run =
            |id: String| http::request("POST", (self.ingress, &path(&id, "run")), JSON, request.as_bytes());
        let requests = Arc::new(batch.ids().map(run).collect::<Result<_>>()?);
        let work = http::load(self.ingress, self.bench.args.clients, requests);
        let round = self.bench.meter(&[self.server.pid, self.service.pid], count, work).await?;
        let last = format!("/restate/workflow{}", path(&batch.id(count - 1), "output"));
        let ask = http::request("GET", (self.ingress, &last), [], b"")?;
        ensure!(
            Connection::open(self.ingress).await?.call(&ask).await? == b"true",
            "a workflow kept no output"
        );
        Ok(round)
    }
}

pub async fn measure(bench: &Bench) -> Result<Figure> {
    let trial = async |partitions| {
        let restate = Restate::start(bench, partitions).await?;
        bench.trial(async |count| restate.round(count).await).await
    };
    let best = bench.best(&[1, 4, 24].map(Partitions), trial).await?;
    let restate = Restate::start(bench, best).await?;
    bench.measure(&best.to_string(), async |count| restate.round(count).await).await
}
