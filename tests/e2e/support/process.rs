//! The real binary, run in a folder of its own with a generated configuration.

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::{Arc, Mutex},
};

use adcp_ledger_core::LedgerKey;
use adcp_ledger_sandbox::{self as sandbox, samples};
pub use nix::sys::signal::Signal;
use nix::{sys::signal::kill, unistd::Pid};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader},
    net::TcpSocket,
    process::{Child, Command},
    task::JoinHandle,
};

use super::{PATIENCE, SELLER, TENANT, door, eventually, new_schema, postgres, until};

/// The API token of `agent`, the one principal: an operator of [`TENANT`].
pub const TOKEN: &str = "agent-api-token";

/// A folder with a configuration. Change the public fields, then [`save`](Self::save).
pub struct Deployment {
    pub dir: TempDir,
    pub database_url: String,
    pub schema: String,
    pub keys: Vec<LedgerKey>,
    /// The receiver's fixed address, which survives restarts.
    pub receiver: SocketAddr,
    pub public_url: Option<String>,
    pub lease: &'static str,
    /// TOML after the principal: sellers, sinks and more principals.
    pub rest: String,
    /// Variables for every process.
    pub env: Vec<(String, String)>,
    /// The binary to run.
    pub program: PathBuf,
    _reservation: TcpSocket,
}

/// A loopback port that a listener can bind, and that the system gives to nobody else while the socket lives.
pub fn reserve_port() -> (SocketAddr, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    // Only Linux lets a second socket bind beside one that is not listening.
    (address, if cfg!(target_os = "linux") { socket } else { TcpSocket::new_v4().unwrap() })
}

/// A `[[sellers]]` entry. Further keys can be appended.
pub fn seller_entry(id: &str, url: &str, protocol: &str, token: &str) -> String {
    format!(
        "[[sellers]]\nid = {id:?}\ntenant = {TENANT:?}\nurl = {url:?}\nprotocol = {protocol:?}\ntoken = {token:?}\n"
    )
}

/// A `[[sinks]]` entry for an HTTP sink.
pub fn sink_entry(url: &str) -> String {
    let secret = "whsec_c2luay1zZWNyZXQtZm9yLXRoZS10ZXN0cy0wMDAwMDA=";
    format!("[[sinks]]\ntenant = {TENANT:?}\nkind = \"http\"\nurl = {url:?}\nsecret = {secret:?}\n")
}

impl Deployment {
    /// An empty folder, and settings for a new schema on the shared server.
    pub fn blank() -> Self {
        let (receiver, reservation) = reserve_port();
        Self {
            dir: TempDir::new().unwrap(),
            database_url: door().url.clone(),
            schema: new_schema(),
            keys: vec![LedgerKey::generate()],
            receiver,
            public_url: Some(format!("http://{receiver}")),
            lease: "3s",
            rest: String::new(),
            env: Vec::new(),
            program: env!("CARGO_BIN_EXE_adcp-ledger").into(),
            _reservation: reservation,
        }
    }

    /// Saved with `rest`, and migrated.
    pub async fn new(rest: &str) -> Self {
        let deployment = Self { rest: rest.into(), ..Self::blank() };
        deployment.save();
        deployment.run(&["migrate"]).await.succeeds();
        deployment
    }

    /// With a sandbox seller as [`SELLER`] over MCP. `more` continues that seller's entry.
    pub async fn with_sandbox(seller: &sandbox::Seller, more: &str) -> Self {
        Self::new(&(seller_entry(SELLER, &seller.mcp_url(), "mcp", &seller.token()) + more)).await
    }

    pub fn config(&self) -> String {
        let Self { database_url, schema, receiver, lease, rest, .. } = self;
        let keys: Vec<_> = self.keys.iter().map(LedgerKey::reveal).collect();
        let public_url =
            self.public_url.as_ref().map(|url| format!("public_url = {url:?}")).unwrap_or_default();
        format!(
            "[database]\nurl = {database_url:?}\nschema = {schema:?}\nkeys = {keys:?}\npool_size = 4\n\
             [api]\nlisten = \"127.0.0.1:0\"\n\
             [metrics]\nlisten = \"127.0.0.1:0\"\n\
             [receiver]\nlisten = \"{receiver}\"\n{public_url}\n\
             [worker]\nlease = {lease:?}\n\
             [[principals]]\nid = \"agent\"\ntenant = {TENANT:?}\ntoken = {TOKEN:?}\nrole = \"operator\"\n\
             {rest}\n"
        )
    }

    pub fn save(&self) {
        self.write("adcp-ledger.toml", self.config());
    }

    /// Writes a file in the folder.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    /// The binary, in the folder, with none of the developer's own settings.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        for (name, _) in std::env::vars() {
            let steers =
                ["ADCP_", "OTEL_", "RUST_LOG", "TRACEPARENT"].iter().any(|start| name.starts_with(start));
            if steers && name != "ADCP_LEDGER_PG_BIN" {
                command.env_remove(name);
            }
        }
        command.args(args).current_dir(&self.dir).envs(self.env.clone()).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs a command to its end.
    pub async fn run(&self, args: &[&str]) -> Ran {
        self.feed(args, b"").await
    }

    /// The same, with standard input.
    pub async fn feed(&self, args: &[&str], input: &[u8]) -> Ran {
        let mut child = self.command(args).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let feeding = async move { drop(stdin.write_all(input).await) };
        let ran =
            tokio::time::timeout(3 * PATIENCE, async { tokio::join!(feeding, child.wait_with_output()).1 });
        let output = ran.await.unwrap_or_else(|_| panic!("{args:?} did not end")).unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Submits a sample buy to [`SELLER`] whose id, natural key and purchase order are `order`.
    pub async fn submit(&self, order: &str, more: &[&str]) -> Ran {
        let args = ["submit", "-", "--seller", SELLER, "--natural-key", order, "--id", order];
        self.feed(&[&args, more].concat(), samples::buy(order).to_string().as_bytes()).await
    }

    /// An operation as `show --json` prints it.
    pub async fn show(&self, id: &str) -> Value {
        self.run(&["show", id, "--json"]).await.succeeds().json()
    }

    /// Starts a command and leaves it running.
    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn(self.command(args))
    }

    /// Starts `serve` with roles such as `"api,worker"`, and waits until it is ready.
    pub async fn serve(&self, roles: &str) -> Process {
        let process = self.spawn(&["serve", "--role", roles, "--until-stdin-closes"]);
        process.logged(" ready\n").await;
        process
    }

    /// Runs SQL in the deployment's schema, for which `@.` stands.
    pub async fn sql(&self, sql: &str) -> String {
        postgres().sql(&sql.replace("@.", &format!("{}.", self.schema))).await.unwrap()
    }
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Checks that either stream has this text.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let (out, err) = (&self.stdout, &self.stderr);
        assert!(out.contains(text) || err.contains(text), "no {text:?} in:\n{out}\n{err}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

/// A running command. It is killed when dropped.
pub struct Process {
    child: Child,
    logs: Arc<Mutex<String>>,
    readers: [JoinHandle<()>; 2],
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        fn collect(
            stream: Option<impl AsyncRead + Unpin + Send + 'static>,
            logs: Arc<Mutex<String>>,
        ) -> JoinHandle<()> {
            tokio::spawn(async move {
                let Some(mut lines) = stream.map(|stream| BufReader::new(stream).lines()) else { return };
                while let Ok(Some(line)) = lines.next_line().await {
                    logs.lock().unwrap().push_str(&(line + "\n"));
                }
            })
        }
        let (mut child, logs) = (command.spawn().unwrap(), Arc::<Mutex<String>>::default());
        let readers =
            [collect(child.stdout.take(), logs.clone()), collect(child.stderr.take(), logs.clone())];
        Self { child, logs, readers }
    }

    /// All that it has written to either stream.
    pub fn logs(&self) -> String {
        self.logs.lock().unwrap().clone()
    }

    /// Waits for it to write some text.
    pub async fn logged(&self, text: &str) {
        let has_it = || self.logs.lock().unwrap().contains(text);
        until(&format!("{text:?} in the logs"), || {
            self.readers.iter().all(JoinHandle::is_finished) || has_it()
        })
        .await;
        assert!(has_it(), "it ended without {text:?}:\n{}", self.logs());
    }

    /// The origin of its `api`, `receiver` or `metrics` listener.
    pub async fn url(&self, role: &str) -> String {
        let marker = format!("role={role} address=");
        self.logged(&marker).await;
        format!("http://{}", self.logs().split(&marker).nth(1).unwrap().split_whitespace().next().unwrap())
    }

    pub async fn api(&self) -> Api {
        Api::new(self.url("api").await)
    }

    pub fn id(&self) -> u32 {
        self.child.id().expect("it has ended")
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for it to end, and for the last of its output.
    pub async fn ended(&mut self) -> ExitStatus {
        let status = eventually("the process to end", async || self.child.try_wait().unwrap()).await;
        until("the end of its output", || self.readers.iter().all(JoinHandle::is_finished)).await;
        status
    }

    /// Sends a signal, and waits for it to end.
    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.ended().await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.logs();
            let last: Vec<_> = logs.lines().rev().take(40).collect();
            last.iter().rev().for_each(|line| eprintln!("| {line}"));
        }
    }
}

/// A client of one process's API.
#[derive(Clone)]
pub struct Api {
    pub url: String,
    pub token: String,
    client: reqwest::Client,
}

impl Api {
    pub fn new(url: String) -> Self {
        Self { url, token: TOKEN.into(), client: adcp_ledger_core::protocol::net::http_client() }
    }

    /// An authenticated request, to add to and send.
    pub fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.client
            .request(method, format!("{}{path}", self.url))
            .bearer_auth(&self.token)
            .timeout(2 * PATIENCE)
    }

    /// The status, and the body as JSON or else as a string. It fails if there is no answer.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> reqwest::Result<(u16, Value)> {
        let request = self.request(method, path);
        let response = if let Some(body) = body { request.json(body) } else { request }.send().await?;
        let (status, text) = (response.status().as_u16(), response.text().await?);
        Ok((status, serde_json::from_str(&text).unwrap_or(text.into())))
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        self.call(Method::GET, path, None).await.unwrap()
    }

    pub async fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        self.call(Method::POST, path, Some(body)).await.unwrap()
    }

    /// Puts a sample buy for [`SELLER`] whose id, natural key and purchase order are `order`.
    pub async fn buy(&self, order: &str, wait_seconds: u32) -> (u16, Value) {
        let path = format!("/v1/operations/{order}?wait={wait_seconds}");
        self.call(Method::PUT, &path, Some(&operation(order))).await.unwrap()
    }
}

/// The body of a PUT that buys `order` from [`SELLER`].
pub fn operation(order: &str) -> Value {
    json!({"seller": SELLER, "natural_key": order, "request": samples::buy(order)})
}
