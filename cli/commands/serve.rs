//! `serve`: the three roles, their reload and their drain.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use adcp_ledger_core::{Directory, Error, Ledger};
use adcp_ledger_gateway::Gateway;
use adcp_ledger_postgres::Postgres;
use adcp_ledger_protocol::signing::SigningKey;
use adcp_ledger_worker::{Stream, Streams, Worker};
use anyhow::Context;
use axum::Router;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use crate::{
    args::Global,
    config::{Config, Keys},
    exit::Exit,
    session::Database,
    signals::Stop,
};

/// How often the signing key's file and the private PostgreSQL are looked at.
const REREAD_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Serve {
    /// The roles to run [default: api,receiver,worker]
    #[arg(long, value_name = "ROLES", value_delimiter = ',', env = "ADCP_LEDGER_ROLE")]
    role: Vec<Role>,
    /// How long work in flight may take to finish after SIGTERM; the rest is left to other processes
    #[arg(long, value_name = "SECONDS", default_value_t = 25, value_parser = clap::value_parser!(u64).range(..=3600))]
    drain_timeout: u64,
    /// Also stop when standard input closes, as it does when a parent holding the pipe dies
    #[arg(long)]
    until_stdin_closes: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Role {
    /// The gateway, the HTTP API and the console
    Api,
    /// Sellers' callbacks
    Receiver,
    /// Resends, polls, readbacks, resumes and events
    Worker,
}

impl Serve {
    pub async fn run(mut self, global: &Global) -> anyhow::Result<Exit> {
        let (mut stop, mut hangup) = (Stop::catch()?, signal(SignalKind::hangup())?);
        let mut config = Config::load(&global.config)?;
        if self.role.is_empty() {
            self.role = vec![Role::Api, Role::Worker];
            self.role.extend(config.has_receiver().then_some(Role::Receiver));
        }
        let mut signer = self.check_secrets(&config)?;
        let database = Database::open(&config, Keys::Needed, signer.as_ref()).await?;
        let shutdown = CancellationToken::new();
        let worker =
            self.role.contains(&Role::Worker).then(|| config.worker(database.ledger.clone())).transpose()?;
        let worker = worker.map(|worker| worker.stream(agents_callbacks(&database)));
        let streams = worker.as_ref().map(Worker::streams);
        database.feed_streams(&config).await;
        let mut roles = self.start(&config, &database, worker, &shutdown).await?;
        if let Some(server) = &database.private {
            roles.spawn(keep_alive(server.clone(), shutdown.clone()));
        }
        let mut readiness = JoinSet::from_iter([report_readiness(database.ledger.clone())]);

        let (orphaned, mut reread) = (self.orphaned(), tokio::time::interval(REREAD_EVERY));
        let exit = loop {
            tokio::select! {
                () = stop.requested() => break Exit::Success,
                () = orphaned.cancelled() => break Exit::Success,
                Some(Ok(Err(error))) = readiness.join_next() => return Err(error.into()),
                _ = roles.join_next() => {
                    tracing::error!("a role has stopped by itself");
                    break Exit::Failure;
                }
                _ = hangup.recv() => match self.reload(global, &database, streams.as_ref()).await {
                    Ok(installed) => {
                        (signer, config) = installed;
                        tracing::info!("reloaded principals and sellers, and sinks");
                    }
                    Err(error) => tracing::error!(%error, "the reload failed, so the old configuration stays"),
                },
                _ = reread.tick(), if signer.is_some() => {
                    let public = |key: Option<&Arc<SigningKey>>| key.map(|key| key.public_jwk());
                    if config.signing_keys().is_ok_and(|keys| public(keys.first()) != public(signer.as_ref()))
                        && let Ok(fresh) = self.install(&config, &database.directory)
                    {
                        signer = fresh;
                        tracing::info!("the signing key has changed");
                    }
                }
            }
        };

        tracing::info!("draining");
        shutdown.cancel();
        let drained = async {
            while roles.join_next().await.is_some() {}
            database.ledger.drain().await;
        };
        tokio::select! {
            () = drained => tracing::info!("stopped"),
            () = stop.requested() => tracing::warn!("stopped at once; another process takes over what was in flight"),
            () = tokio::time::sleep(Duration::from_secs(self.drain_timeout)) => {
                tracing::warn!("stopped at the drain timeout; another process takes over what was in flight");
            }
        }
        Ok(exit)
    }

    /// Reads the secrets that these roles use, and returns the signing key if that is one.
    fn check_secrets(&self, config: &Config) -> Result<Option<Arc<SigningKey>>, Error> {
        if self.role.contains(&Role::Api) {
            config.check_tokens()?;
        }
        let calls_sellers = config.check_credentials(self.role.iter().all(|role| *role == Role::Receiver))?;
        Ok(if calls_sellers { config.signing_keys()?.into_iter().next() } else { None })
    }

    /// Reads the file again, and takes all that can change or, if any of it is wrong, none.
    async fn reload(
        &self,
        global: &Global,
        database: &Database,
        streams: Option<&Streams>,
    ) -> Result<(Option<Arc<SigningKey>>, Config), Error> {
        let config = Config::load(&global.config)?;
        let fresh = streams.map(|_| config.streams()).transpose()?;
        let signer = self.install(&config, &database.directory)?;
        database.feed_streams(&config).await;
        if let Some((streams, mut fresh)) = streams.zip(fresh) {
            fresh.push(agents_callbacks(database));
            streams.replace(fresh);
        }
        Ok((signer, config))
    }

    fn install(&self, config: &Config, directory: &Directory) -> Result<Option<Arc<SigningKey>>, Error> {
        let signer = self.check_secrets(config)?;
        directory.replace(config.principals(), config.sellers(signer.as_ref())?)?;
        directory.set_limits(config.limits()?);
        Ok(signer)
    }

    /// Binds every address before any work starts, so that a process that cannot start has done nothing.
    async fn start(
        &self,
        config: &Config,
        Database { ledger, directory, .. }: &Database,
        worker: Option<Worker>,
        shutdown: &CancellationToken,
    ) -> anyhow::Result<JoinSet<()>> {
        let mut listeners = Vec::new();
        if self.role.contains(&Role::Api) {
            let router = adcp_ledger_api::router(ledger.clone(), directory.clone(), shutdown.clone());
            let gateway = Gateway::new(ledger.clone(), directory.clone());
            let gateway = gateway.public_url(config.api_public_url()?).shutdown(shutdown.clone());
            listeners.push(bind("api", config.api_address(), router.merge(gateway.router())).await?);
        } else if let Some(address) = config.metrics_address() {
            listeners
                .push(bind("metrics", address, adcp_ledger_api::monitoring_router(ledger.clone())).await?);
        }
        if self.role.contains(&Role::Receiver) {
            let router = adcp_ledger_receiver::router(ledger.clone());
            listeners.push(bind("receiver", config.receiver_address(), router).await?);
        }
        let mut roles = JoinSet::new();
        for (name, listener, router) in listeners {
            tracing::info!(role = %name, address = %listener.local_addr()?, "listening");
            match name {
                "receiver" => roles.spawn(adcp_ledger_receiver::serve(listener, router, shutdown.clone())),
                _ => roles.spawn(adcp_ledger_http::serve(listener, router, shutdown.clone())),
            };
        }
        if let Some(worker) = worker {
            tracing::info!(role = %"worker", "working");
            roles.spawn(worker.run(shutdown.clone()));
        }
        if ledger.public_url().is_none() {
            tracing::info!(
                "there is no receiver.public_url, so sellers are polled and asked for no callbacks"
            );
        }
        Ok(roles)
    }

    fn orphaned(&self) -> CancellationToken {
        let orphaned = CancellationToken::new();
        if self.until_stdin_closes {
            let guard = orphaned.clone().drop_guard();
            std::thread::spawn(move || {
                drop((std::io::copy(&mut std::io::stdin(), &mut std::io::sink()), guard))
            });
        }
        orphaned
    }
}

fn agents_callbacks(Database { ledger, directory, .. }: &Database) -> Stream {
    Gateway::new(ledger.clone(), directory.clone()).callbacks()
}

async fn bind(
    name: &str,
    address: SocketAddr,
    router: Router,
) -> anyhow::Result<(&str, TcpListener, Router)> {
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}, the `listen` of [{name}]"))?;
    Ok((name, listener, router))
}

/// Starts the private PostgreSQL again whenever it has died.
async fn keep_alive(server: Postgres, shutdown: CancellationToken) {
    let mut is_failing = false;
    while shutdown.run_until_cancelled(tokio::time::sleep(REREAD_EVERY)).await.is_some() {
        let outcome = server.revive().await;
        match &outcome {
            Ok(true) => {
                tracing::warn!(log = %server.log_file().display(), "the private PostgreSQL had died, and runs again")
            }
            Err(error) if !is_failing => {
                tracing::error!(%error, "cannot restart the private PostgreSQL; trying on")
            }
            _ => {}
        }
        is_failing = outcome.is_err();
    }
}

/// Says once why requests get 503, and then when they stop getting it. It fails if the ledger keys are wrong.
async fn report_readiness(ledger: Ledger) -> Result<(), Error> {
    let mut said = None;
    while let Err(error) = ledger.ready().await {
        if matches!(error, Error::MissingKey(_)) {
            return Err(error);
        }
        if said.replace(error.code()) != Some(error.code()) {
            tracing::warn!(%error, "not ready: requests get 503 until the database can be used");
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    tracing::info!("ready");
    Ok(())
}
