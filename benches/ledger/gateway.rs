//! An agent's calls to the sandbox: directly, through the gateway, and through FastMCP's proxy, which stores nothing.

use std::{fmt, net::SocketAddr, sync::Arc};

use adcp_ledger_gateway::operation_id;
use adcp_ledger_sandbox::{Seller, SellerOptions, samples};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Bench,
    comparison::when,
    deployment::{Deployment, SELLER, Setup, TOKEN},
    http,
    meter::{Figure, Round},
    payloads, peers,
    process::{Child, Pid, free_address},
    report::{self, Goal, Targets},
    tally::Batch,
};

const WITH_HANDSHAKE: &str = "2025-11-25";
const STATELESS: &str = "2026-07-28";

/// What an agent calls.
struct Front<'a> {
    bench: &'a Bench,
    seller: &'a Seller,
    address: SocketAddr,
    path: String,
    token: String,
    revision: &'static str,
    processes: Vec<Pid>,
    ledger: Option<&'a Deployment<'a>>,
}

/// Buys and then reads, each with all the clients and with one.
type Figures = [[Figure; 2]; 2];

impl Front<'_> {
    fn request(&self, tool: &str, arguments: Value) -> Result<Vec<u8>> {
        let mut params = json!({"name": tool, "arguments": arguments});
        if self.revision == STATELESS {
            params["_meta"] = json!({
                "io.modelcontextprotocol/protocolVersion": STATELESS,
                "io.modelcontextprotocol/clientCapabilities": {},
            });
        }
        let call =
            json!({"jsonrpc": "2.0", "id": rand::random::<u32>(), "method": "tools/call", "params": params});
        let bearer = format!("Bearer {}", self.token);
        let headers = [
            ("authorization", &*bearer),
            ("content-type", "application/json"),
            ("accept", "application/json, text/event-stream"),
            ("mcp-protocol-version", self.revision),
            ("mcp-method", "tools/call"),
            ("mcp-name", tool),
        ];
        http::request("POST", (self.address, &self.path), headers, &serde_json::to_vec(&call)?)
    }

    /// The seller books in its reply. For the ledger, the clock stops once every event is acknowledged.
    async fn buys(&self, clients: usize, count: usize) -> Result<Round> {
        let batch = self.ledger.map_or_else(|| Batch::new("sync", count), |on| on.batch("sync", count));
        let keys: Vec<_> = batch.ids().map(|_| uuid::Uuid::new_v4().to_string()).collect();
        let buy = |(order, key): (String, &String)| {
            let mut request = payloads::order(&order).request;
            request["idempotency_key"] = key.as_str().into();
            self.request("buy_products", request)
        };
        let requests = Arc::new(batch.ids().zip(&keys).map(buy).collect::<Result<Vec<_>>>()?);
        self.ledger.inspect(|on| on.tally.rename(keys.iter().map(|key| operation_id(SELLER, key))));
        let work = async {
            let latencies = http::load(self.address, clients, requests).await?;
            if let Some(deployment) = self.ledger {
                deployment.published().await?;
            }
            Ok(latencies)
        };
        let round = self.bench.meter(&self.processes, count, work).await?;
        ensure!(batch.ids().all(|order| self.seller.purchases(&order) == 1), "an order was not bought once");
        if let Some(deployment) = self.ledger {
            let others =
                deployment.number("select count(*) from @.states where state <> 'completed'").await?;
            ensure!(others == 0, "{others} operations have not completed");
        }
        Ok(round)
    }

    /// Each read lists one of the buys, which at the gateway has a marker to be taken out.
    async fn reads(&self, clients: usize, count: usize) -> Result<Round> {
        let query = json!({
            "account": {"account_id": samples::ACCOUNT},
            "status_filter": "pending_creatives",
            "pagination": {"max_results": 1},
        });
        let requests =
            (0..count).map(|_| self.request("get_media_buys", query.clone())).collect::<Result<Vec<_>>>()?;
        let answer: Value =
            serde_json::from_slice(http::Connection::open(self.address).await?.call(&requests[0]).await?)?;
        ensure!(answer["result"]["structuredContent"]["media_buys"][0].is_object(), "a read got {answer}");
        let before = self.seller.totals().readback_pages;
        let load = http::load(self.address, clients, Arc::new(requests));
        let round = self.bench.meter(&self.processes, count, load).await?;
        let served = self.seller.totals().readback_pages - before;
        ensure!(served == count, "{served} of {count} reads reached the seller");
        Ok(round)
    }

    async fn measure(&self, name: &str) -> Result<Figures> {
        let (bench, clients, alone) = (self.bench, self.bench.args.clients, format!("{name}, one client"));
        Ok([
            [
                bench.measure(name, async |count| self.buys(clients, count).await).await?,
                bench.measure(&alone, async |count| self.buys(1, count).await).await?,
            ],
            [
                bench.measure(name, async |count| self.reads(clients, count).await).await?,
                bench.measure(&alone, async |count| self.reads(1, count).await).await?,
            ],
        ])
    }
}

fn sandbox() -> SellerOptions {
    Setup::default().sandbox
}

fn at_seller<'a>(bench: &'a Bench, seller: &'a Seller) -> Front<'a> {
    let (address, path, token) = (seller.address(), "/mcp".into(), seller.token());
    Front {
        bench,
        seller,
        address,
        path,
        token,
        revision: WITH_HANDSHAKE,
        processes: Vec::new(),
        ledger: None,
    }
}

async fn directly(bench: &Bench) -> Result<Figures> {
    at_seller(bench, &Seller::start(sandbox()).await?).measure("The sandbox, called directly").await
}

async fn gateway(bench: &Bench) -> Result<Figures> {
    let measure = async |on: &mut Deployment<'_>| {
        let roles = on.serve_apart().await?;
        let (path, processes) = (format!("/mcp/{SELLER}"), roles.iter().map(|role| role.pid).collect());
        let seller = at_seller(bench, &on.sandbox);
        let front =
            Front { address: on.api, path, token: TOKEN.into(), processes, ledger: Some(on), ..seller };
        front.measure("Ledger gateway").await
    };
    bench.deploy(Setup::default(), measure).await
}

#[derive(Clone, Copy)]
struct Proxy {
    revision: &'static str,
    processes: usize,
}

impl fmt::Display for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "FastMCP proxy, MCP {}, processes: {}", self.revision, self.processes)
    }
}

impl Proxy {
    async fn run<T>(self, bench: &Bench, work: impl AsyncFnOnce(&Front<'_>) -> Result<T>) -> Result<T> {
        let (seller, address, mut children) = (Seller::start(sandbox()).await?, free_address()?, Vec::new());
        let mut command = peers::python(bench)?;
        command.arg("mcp_proxy.py").env("PORT", address.port().to_string());
        command.env("SELLER_URL", seller.mcp_url()).env("SELLER_TOKEN", seller.token());
        command.envs([
            ("FASTMCP_CHECK_FOR_UPDATES", "off"),
            ("FASTMCP_TELEMETRY_MODE", "off"),
            ("FASTMCP_LOG_LEVEL", "WARNING"),
        ]);
        for _ in 0..self.processes {
            let mut child = Child::spawn(&mut command)?;
            child.hear("ready", 1).await?;
            children.push(child);
        }
        let processes = children.iter().map(|child| child.pid).collect();
        work(&Front { address, revision: self.revision, processes, ..at_seller(bench, &seller) }).await
    }
}

async fn proxy(bench: &Bench) -> Result<Figures> {
    let shapes =
        [WITH_HANDSHAKE, STATELESS].map(|revision| [1, 2].map(|processes| Proxy { revision, processes }));
    let buys = async |front: &Front<'_>| {
        bench.trial(async |count| front.buys(bench.args.clients, count).await).await
    };
    let best = bench.best(shapes.as_flattened(), async |shape| shape.run(bench, &buys).await).await?;
    best.run(bench, async |front| front.measure(&best.to_string()).await).await
}

pub async fn compare(bench: &Bench, targets: &mut Targets) -> Result<()> {
    let ours = when(bench.wants("Ledger gateway"), gateway(bench)).await?;
    let theirs = when(!bench.args.no_peers && bench.wants("FastMCP proxy"), proxy(bench)).await?;
    let direct = when(bench.wants("The sandbox, called directly"), directly(bench)).await?;
    for (kind, (work, times, share)) in [("Buys", 20.0, 0.5), ("Reads", 30.0, 0.1)].into_iter().enumerate() {
        let all = [&ours, &theirs, &direct].map(|figures| figures.as_ref().map(|figures| &figures[kind]));
        report::figures(&format!("{work} over MCP"), all.into_iter().flatten().flatten());
        let [busy, rival, _] = all.map(|figures| figures.map(|[busy, _]| busy));
        targets.ratio(
            &format!("{work} through the gateway against FastMCP"),
            busy,
            rival,
            Goal::AtLeast(times),
        );
        if let [Some(ours), Some(theirs), Some(direct)] =
            all.map(|it| it.map(|[_, alone]| alone.latency(0.5)))
        {
            let name = format!("{work}: one client's added median latency against FastMCP's");
            targets.add(&name, (ours - direct) / (theirs - direct), "×", Goal::AtMost(share));
        }
    }
    Ok(())
}
