//! What the demo runs on: a private PostgreSQL, the sandbox seller, a sink, and the roles as child processes.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use adcp_ledger_core::LedgerKey;
use adcp_ledger_protocol::net::http_client;
use adcp_ledger_sandbox::{Postgres, Seller, SellerOptions, Sink, samples};
use anyhow::{Context, bail};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::commands::init::{api_token, sink_secret};

/// The longest wait for anything. It is only reached on a machine that is badly overloaded.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it removes the database and the folder.
pub struct Stage {
    pub seller: Seller,
    pub sink: Sink,
    pub token: String,
    pub api_url: String,
    /// Each role with its process. A child stops by itself if we die, since its standard input closes.
    processes: Vec<(&'static str, Child)>,
    key: LedgerKey,
    postgres: Postgres,
    folder: TempDir,
}

impl Stage {
    pub async fn new() -> anyhow::Result<Self> {
        Ok(Self {
            postgres: Postgres::temporary().await?,
            seller: Seller::start(SellerOptions::default()).await?,
            sink: Sink::start().await?,
            token: api_token(),
            api_url: String::new(),
            processes: Vec::new(),
            key: LedgerKey::generate(),
            folder: tempfile::Builder::new().prefix("adcp-demo-").tempdir()?,
        })
    }

    /// Migrates, and starts the three roles. The receiver goes first, since the others must be told its port.
    pub async fn open(&mut self) -> anyhow::Result<()> {
        self.configure(None)?;
        let migration = self.command()?.arg("migrate").output().await?;
        if !migration.status.success() {
            bail!("migrate failed: {}", String::from_utf8_lossy(&migration.stderr));
        }
        let receiver_url = self.start("receiver").await?;
        self.configure(Some(&receiver_url))?;
        self.start("worker").await?;
        self.start_api().await
    }

    pub async fn start_api(&mut self) -> anyhow::Result<()> {
        self.api_url = self.start("api").await?;
        Ok(())
    }

    /// The process id of a role.
    pub fn pid(&self, role: &str) -> u32 {
        let process = self.processes.iter().find(|(name, _)| *name == role);
        process.and_then(|(_, child)| child.id()).unwrap_or_default()
    }

    /// Sends SIGKILL to the roles that `is_chosen` picks, and waits for them to be gone.
    pub async fn kill(&mut self, is_chosen: impl Fn(&str) -> bool) {
        for (_, mut child) in self.processes.extract_if(.., |(role, _)| is_chosen(role)).collect::<Vec<_>>() {
            drop(child.kill().await);
        }
    }

    pub fn config_path(&self) -> PathBuf {
        self.folder.path().join(crate::config::DEFAULT_PATH)
    }

    /// Calls the API, and returns its status and body.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> anyhow::Result<(u16, Value)> {
        let request = http_client().request(method, format!("{}/v1/{path}", self.api_url));
        let request = request.bearer_auth(&self.token).timeout(PATIENCE);
        let response = if let Some(body) = body { request.json(&body) } else { request }.send().await?;
        Ok((response.status().as_u16(), response.json().await?))
    }

    /// The same, where anything but success is an error.
    pub async fn ask(&self, method: Method, path: &str, body: Option<Value>) -> anyhow::Result<Value> {
        match self.call(method, path, body).await? {
            (200..300, body) => Ok(body),
            (status, body) => bail!("the API answered {path} with {status}: {body}"),
        }
    }

    /// Plans an order afresh and buys it through the gateway, as an agent on MCP does. It gives the AdCP response.
    pub fn buy_as_agent(
        &self,
        seller: &str,
        order: &str,
    ) -> impl Future<Output = anyhow::Result<Value>> + use<> {
        let mut arguments = samples::buy(order);
        arguments["idempotency_key"] = uuid::Uuid::new_v4().to_string().into();
        let params = json!({"name": "buy_products", "arguments": arguments});
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
        let request = http_client().post(format!("{}/mcp/{seller}", self.api_url));
        let request = request.bearer_auth(&self.token).timeout(PATIENCE).json(&call);
        async { Ok(request.send().await?.json::<Value>().await?["result"]["structuredContent"].clone()) }
    }

    fn configure(&self, public_url: Option<&str>) -> anyhow::Result<()> {
        let public_url = public_url.map(|url| format!("public_url = {url:?}")).unwrap_or_default();
        let config = format!(
            include_str!("demo.toml"),
            database = self.postgres.url(),
            key = self.key.reveal(),
            public_url = public_url,
            token = self.token,
            mcp = self.seller.mcp_url(),
            a2a = self.seller.url(),
            seller_token = self.seller.token(),
            sink = self.sink.url(),
            sink_secret = sink_secret(),
        );
        replace(&self.config_path(), &config)
    }

    fn command(&self) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--config").arg(self.config_path()).args(["--log-format", "json", "--log-level", "info"]);
        // In a group of its own, a child is not reached by Ctrl-C, and stops in the order that we choose.
        command.process_group(0).kill_on_drop(true);
        Ok(command)
    }

    /// Starts one role, waits until it is ready, and returns the origin that it listens at.
    async fn start(&mut self, role: &'static str) -> anyhow::Result<String> {
        let mut command = self.command()?;
        command.args(["serve", "--role", role, "--until-stdin-closes", "--drain-timeout", "0"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let mut lines =
            BufReader::new(child.stderr.take().context("the child has no standard error")?).lines();
        self.processes.push((role, child));
        let (mut origin, mut last) = (String::new(), String::new());
        while let Ok(Ok(Some(line))) = tokio::time::timeout(PATIENCE, lines.next_line()).await {
            let log: Value = serde_json::from_str(&line).unwrap_or_default();
            if let Some(address) = log["address"].as_str() {
                origin = format!("http://{address}");
            } else if log["message"] == "ready" {
                tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
                return Ok(origin);
            }
            last = line;
        }
        bail!("the {role} did not start: {last}")
    }
}

fn replace(path: &Path, content: &str) -> anyhow::Result<()> {
    drop(std::fs::remove_file(path));
    crate::files::create(path, content).map(drop)
}
