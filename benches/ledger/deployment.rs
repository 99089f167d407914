//! One ledger schema with its seller and its sink, used through the library or the real binary.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use adcp_ledger_core::{
    Caller, Directory, Ledger, LedgerKey, Limit, Options, Principal, Role, Seller, State, Tenants,
    protocol::client::Transport,
};
use adcp_ledger_sandbox::{self as sandbox, SellerOptions};
use adcp_ledger_worker::{CancellationToken, Sink, Worker};
use anyhow::{Result, ensure};
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Bench,
    http::{self, Connection},
    meter::crowd,
    payloads,
    process::{Child, free_address},
    tally::{Batch, Tally},
};

pub const TENANT: &str = "acme";
pub const SELLER: &str = "news";
pub const TOKEN: &str = "the-token-of-the-benchmark-buyer";
pub const SINK_SECRET: &str = "whsec_dGhlIHNlY3JldCBvZiB0aGUgYmVuY2htYXJrIHNpbms=";
pub const APPROVER: &str = "approver";
const PRINCIPAL: &str = "buyer";

/// Enough to fill the ledger's batches where only the result matters.
pub const FILLING_CLIENTS: usize = 256;

/// Far above what a run can reach, since one key signs every callback.
const NONCES_PER_KEY: u64 = 10_000_000;

/// A limit that every purchase is counted against, and that no run reaches.
const PER_DAY: i64 = 1_000_000_000_000;
const CURRENCY: &str = "USD";

/// A daily limit that no run reaches, as `edit` leaves it.
pub fn limit(edit: impl FnOnce(&mut Limit)) -> Result<Limit> {
    let mut limit = Limit::new(CURRENCY.parse()?);
    limit.per_day = Some(i64::MAX.into());
    edit(&mut limit);
    Ok(limit)
}

/// How a deployment differs from the usual one.
pub struct Setup {
    pub sandbox: SellerOptions,
    pub transport: Transport,
    /// None is the default. The usual day keeps routine polls and delivery reads, which no peer makes, out of a round.
    pub poll_interval: Option<Duration>,
    /// Another way to the cluster.
    pub database_url: Option<String>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            sandbox: SellerOptions { delay_ms: 0, sessions: false, ..SellerOptions::default() },
            transport: Transport::Mcp,
            poll_interval: Some(Duration::from_secs(86_400)),
            database_url: None,
        }
    }
}

pub struct Deployment<'a> {
    pub bench: &'a Bench,
    pub setup: Setup,
    pub sandbox: sandbox::Seller,
    pub tally: Tally,
    pub schema: String,
    pub api: SocketAddr,
    pub receiver: SocketAddr,
    pub sink: SocketAddr,
    key: LedgerKey,
    _sink: AbortOnDropHandle<()>,
}

/// A host program's hold on the ledger.
#[derive(Clone)]
pub struct Library {
    pub ledger: Ledger,
    pub caller: Caller,
}

impl Library {
    /// Stages and dispatches a batch to the sandbox seller, whose behaviour the batch's kind names.
    pub async fn dispatch(&self, batch: &Batch) -> Result<()> {
        let all = crowd(FILLING_CLIENTS, batch.count, |numbers| {
            let (Self { ledger, caller }, batch) = (self.clone(), batch.clone());
            async move {
                for id in numbers.map(|n| batch.id(n)) {
                    ledger.stage(&caller, &id, payloads::order(&id)).await?;
                    ledger.dispatch(&caller, &id, None).await?;
                }
                Ok(Vec::<()>::new())
            }
        });
        all.await.map(drop)
    }

    /// Runs a worker that publishes to `sink` for as long as `work` takes.
    pub async fn with_worker<T>(&self, sink: impl Sink, work: impl Future<Output = Result<T>>) -> Result<T> {
        let shutdown = CancellationToken::new();
        let worker = Worker::new(self.ledger.clone()).sink(Tenants::one(TENANT), sink);
        let worker = tokio::spawn(worker.run(shutdown.clone()));
        let outcome = work.await;
        shutdown.cancel();
        worker.await?;
        outcome
    }
}

impl Bench {
    /// Runs `work` on a new deployment, checks that the outbox is empty, and removes it.
    pub async fn deploy<T>(
        &self,
        setup: Setup,
        work: impl AsyncFnOnce(&mut Deployment) -> Result<T>,
    ) -> Result<T> {
        let tally = Tally::default();
        let (sink, _sink) = tally.listen().await?;
        let mut deployment = Deployment {
            bench: self,
            sandbox: sandbox::Seller::start(setup.sandbox.clone()).await?,
            setup,
            tally,
            schema: format!("ledger_{:x}", rand::random::<u32>()),
            api: free_address()?,
            receiver: free_address()?,
            sink,
            key: LedgerKey::generate(),
            _sink,
        };
        deployment.library()?.ledger.migrate().await?;
        let outcome = Box::pin(work(&mut deployment)).await;
        deployment.show_complaints();
        if self.args.pause {
            let (url, config) = (self.cluster.postgres.url(), deployment.configure()?);
            eprintln!(
                "Schema {} at {url}, configured in {}. Press Enter.",
                deployment.schema,
                config.display()
            );
            tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new())).await??;
        }
        let output = outcome?;
        let left = deployment.number("select count(*) from @.outbox").await?;
        ensure!(left == 0, "{left} events were never acknowledged");
        self.cluster.drop_schema(&deployment.schema).await?;
        Ok(output)
    }
}

impl Deployment<'_> {
    fn database_url(&self) -> &str {
        self.setup.database_url.as_ref().unwrap_or(&self.bench.cluster.url)
    }

    /// The seller's URL, and its protocol as the configuration names it.
    fn endpoint(&self) -> (String, &'static str) {
        match self.setup.transport {
            Transport::Mcp => (self.sandbox.mcp_url(), "mcp"),
            Transport::A2a => (self.sandbox.url(), "a2a"),
        }
    }

    /// A handle with connections of its own.
    pub fn library(&self) -> Result<Library> {
        self.library_under(Vec::new())
    }

    /// The same, under the limit that the binary is configured with.
    pub fn limited_library(&self) -> Result<Library> {
        self.library_under(vec![limit(|it| it.per_day = Some(PER_DAY.into()))?])
    }

    /// The same, with these limits on its tenant.
    pub fn library_under(&self, limits: Vec<Limit>) -> Result<Library> {
        let mut seller = Seller::new(SELLER, self.endpoint().0.parse()?).with_token(self.sandbox.token());
        seller.endpoint.transport = self.setup.transport;
        seller.poll_interval = self.setup.poll_interval.unwrap_or(seller.poll_interval);
        seller.currency = Some(CURRENCY.parse()?);
        let principals =
            [PRINCIPAL, APPROVER].map(|id| Principal::new(id, Tenants::one(TENANT), Role::Operator));
        let directory = Directory::new(principals.into(), vec![(Tenants::one(TENANT), seller)])?;
        directory.set_limits(limits.into_iter().map(|limit| (Tenants::All, limit)).collect());
        let mut options = Options::new(self.database_url(), self.key.clone());
        options.schema.clone_from(&self.schema);
        options.public_url = Some(format!("http://{}", self.receiver).parse()?);
        let ledger = Ledger::new(options, Arc::new(directory))?;
        Ok(Library { ledger, caller: Caller::new(PRINCIPAL, TENANT, Role::Operator) })
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.bench.cluster.scratch().join(format!("{}.{extension}", self.schema))
    }

    /// `serve` logs at its default level, as it would for a user. Only the start of its complaints is shown.
    fn show_complaints(&self) {
        let log = File::open(self.file("log")).into_iter();
        let lines = log.flat_map(|log| BufReader::new(log).lines().map_while(Result::ok));
        lines.filter(|line| !line.contains(" INFO ")).take(10).for_each(|line| eprintln!("serve: {line}"));
    }

    /// Writes the same settings as a configuration file.
    fn configure(&self) -> Result<PathBuf> {
        let Self { schema, api, receiver, sink, .. } = self;
        let (database, key, token) = (self.database_url(), self.key.reveal(), self.sandbox.token());
        let (seller_url, protocol) = self.endpoint();
        let poll_interval =
            self.setup.poll_interval.map(|wait| format!("poll_interval = \"{}ms\"", wait.as_millis()));
        let poll_interval = poll_interval.unwrap_or_default();
        let text = format!(
            r#"
            [database]
            url = "{database}"
            schema = "{schema}"
            keys = ["{key}"]

            [api]
            listen = "{api}"

            [receiver]
            listen = "{receiver}"
            public_url = "http://{receiver}"
            nonces_per_key = {NONCES_PER_KEY}

            [[principals]]
            id = "{PRINCIPAL}"
            tenant = "{TENANT}"
            token = "{TOKEN}"
            role = "operator"

            [[sellers]]
            id = "{SELLER}"
            tenant = "{TENANT}"
            url = "{seller_url}"
            protocol = "{protocol}"
            token = "{token}"
            {poll_interval}

            [[limits]]
            tenant = "{TENANT}"
            currency = "{CURRENCY}"
            per_day = {PER_DAY}

            [[sinks]]
            tenant = "{TENANT}"
            kind = "http"
            url = "http://{sink}/events"
            secret = "{SINK_SECRET}"
            "#
        );
        let path = self.file("toml");
        std::fs::write(&path, text)?;
        Ok(path)
    }

    /// The binary, configured for this deployment.
    pub fn command(&self, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_adcp-ledger"));
        command.arg("--config").arg(self.configure()?).args(args).kill_on_drop(true);
        Ok(command)
    }

    /// The bytes of a request to its API or gateway.
    pub fn request(&self, method: &str, path: &str, body: &impl serde::Serialize) -> Result<Vec<u8>> {
        let headers = [("authorization", &*format!("Bearer {TOKEN}")), ("content-type", "application/json")];
        http::request(method, (self.api, path), headers, &serde_json::to_vec(body)?)
    }

    /// Starts `serve` with these roles, and returns it with the time from its start to its `/readyz`.
    pub async fn serve(&self, roles: &str) -> Result<(Child, Duration)> {
        let address = if roles.contains("api") { self.api } else { self.receiver };
        let ask = http::request("GET", (address, "/readyz"), [], b"")?;
        let (mut command, started) = (self.command(&["serve", "--role", roles])?, Instant::now());
        let mut child = Child::spawn(command.stderr(self.log()?))?;
        let is_ready = async || Connection::open(address).await?.call(&ask).await.map(drop);
        child.until(async || is_ready().await.is_ok()).await?;
        Ok((child, started.elapsed()))
    }

    /// Starts each role in a process of its own.
    pub async fn serve_apart(&self) -> Result<Vec<Child>> {
        let worker = Child::spawn(self.command(&["serve", "--role", "worker"])?.stderr(self.log()?))?;
        Ok(vec![worker, self.serve("api").await?.0, self.serve("receiver").await?.0])
    }

    fn log(&self) -> Result<File> {
        Ok(File::options().create(true).append(true).open(self.file("log"))?)
    }

    /// The one number that a query returns. `@.` in it stands for the schema.
    pub async fn number(&self, query: &str) -> Result<usize> {
        self.bench.cluster.number(&self.qualify(query)).await
    }

    pub async fn execute(&self, statements: &str) -> Result<()> {
        self.bench.cluster.execute(&self.qualify(statements)).await
    }

    fn qualify(&self, sql: &str) -> String {
        sql.replace("@.", &format!("{}.", self.schema))
    }

    /// Moves the batch's next polls or readbacks to the time that an SQL expression gives, as waiting would.
    pub async fn make_due(&self, batch: &Batch, when: &str) -> Result<()> {
        let update = format!(
            "update @.open_operations s
             set due_at = {when}, document = jsonb_set(document::jsonb, '{{agenda,next_try}}', to_jsonb(now()))::text
             from @.operations o where o.key = s.key and {}",
            batch.in_column("o.id")
        );
        self.execute(&update).await
    }

    /// A new batch, whose settlements the tally then expects.
    pub fn batch(&self, kind: &str, count: usize) -> Batch {
        let batch = Batch::new(kind, count);
        self.tally.expect(&batch);
        batch
    }

    /// Waits until every expected settlement has reached the sink, and has been acknowledged in the outbox.
    pub async fn published(&self) -> Result<()> {
        self.tally.complete().await?;
        let started = Instant::now();
        // Only the newest are looked at: a scan through unvacuumed rows would put the check's cost on the clock.
        let unacknowledged = format!(
            "select count(*) from (select from @.outbox
                                   where queue = '{TENANT} default' and state = 'new'
                                     and seq > (select last_value from @.outbox_seq_seq) - 5000
                                   order by seq desc limit 1) newest"
        );
        while self.number(&unacknowledged).await? > 0 {
            ensure!(started.elapsed() < Duration::from_secs(60), "events are left in the outbox");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    /// The same, with a worker of the library's that runs until then.
    pub async fn publish(&self, library: &Library) -> Result<()> {
        library.with_worker(self.tally.clone(), self.published()).await
    }

    /// Fails unless every operation of the batch is in `state` and undisputed.
    pub async fn check_state(&self, batch: &Batch, state: State) -> Result<()> {
        let query = format!(
            "select count(*) from @.operations o, lateral (select * from @.states s where s.key = o.key limit 1) s
             where {} and s.state = '{state}' and not s.disputed",
            batch.in_column("o.id"),
            state = state.as_str(),
        );
        let found = self.number(&query).await?;
        ensure!(found == batch.count, "only {found} of {} operations are {}", batch.count, state.as_str());
        Ok(())
    }

    /// Fails unless the whole batch has completed and been published, and a sample opens with its result and evidence.
    pub async fn check(&self, batch: &Batch) -> Result<()> {
        self.check_state(batch, State::Completed).await?;
        ensure!(self.tally.missing() == 0, "{} settlements were not published", self.tally.missing());
        let Library { ledger, caller } = self.library()?;
        for id in [0, batch.count / 2, batch.count - 1].map(|n| batch.id(n)) {
            ensure!(ledger.get(&caller, &id).await?.result.is_some(), "{id} has no result");
            let history = ledger.queries().history(&caller, &id).await?;
            ensure!(history.iter().any(|item| item.evidence_sha256.is_some()), "{id} has no evidence");
        }
        Ok(())
    }

    /// Fails unless the seller made exactly one purchase for each operation.
    pub fn check_purchases(&self, batch: &Batch) -> Result<()> {
        for id in batch.ids() {
            let purchases = self.sandbox.purchases(&id);
            ensure!(purchases == 1, "the seller made {purchases} purchases for {id}");
        }
        Ok(())
    }
}
