//! From a configuration to a ledger, and to the principal that a command acts as.

use std::{sync::Arc, time::Duration};

use adcp_ledger_core::{
    Caller, Directory, Error, Ledger, NewOperation, OperationView, Principal, Reason, Role, Staged, Tenants,
};
use adcp_ledger_postgres::Postgres;
use adcp_ledger_protocol::signing::SigningKey;
use tokio::time::Instant;

use crate::{
    args::{Global, Wait},
    config::{Config, Keys},
};

/// How often a waiting command looks for due work that no worker has taken.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// An open ledger.
pub struct Database {
    pub ledger: Ledger,
    pub directory: Arc<Directory>,
    /// The server of `data_dir`, which runs for as long as it is held.
    pub private: Option<Postgres>,
}

impl Database {
    /// Connects to nothing yet, except that a private database is started, and migrated if the keys are needed.
    pub async fn open(config: &Config, keys: Keys, signer: Option<&Arc<SigningKey>>) -> anyhow::Result<Self> {
        let directory = Arc::new(Directory::new(config.principals(), config.sellers(signer)?)?);
        directory.set_limits(config.limits()?);
        let (options, private) = config.database(keys).await?;
        let ledger = Ledger::new(options, directory.clone()).map_err(|error| config.locate(error))?;
        if private.is_some() && keys == Keys::Needed {
            crate::migrate::migrate(&ledger).await?;
            config.freeze_if_copied(&ledger).await?;
        }
        Ok(Self { ledger, directory, private })
    }

    /// Stores the configuration's named streams that are new, so that they miss none of this process's
    /// events even if no worker has started yet. If the database is away, this goes on in the background.
    pub async fn feed_streams(&self, config: &Config) {
        let (ledger, subscriptions) = (self.ledger.clone(), config.subscriptions());
        let stored = tokio::spawn(async move {
            while ledger.events().subscribe_if_new(&subscriptions).await.is_err() {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        });
        drop(tokio::time::timeout(Duration::from_secs(2), stored).await);
    }
}

/// An open ledger and a principal.
pub struct Session {
    pub config: Config,
    pub ledger: Ledger,
    principal: Principal,
    /// The principal of commands that need an operator.
    operator: Principal,
    tenant: Option<String>,
    database: Database,
}

impl Session {
    /// For a command that calls no seller.
    pub async fn open(global: &Global) -> anyhow::Result<Self> {
        Self::start(global, false).await
    }

    /// For a command that may call a seller, and so needs the signing key.
    pub async fn open_for_calls(global: &Global) -> anyhow::Result<Self> {
        Self::start(global, true).await
    }

    /// For a command that knows only now whether it `calls` a seller.
    pub async fn start(global: &Global, calls: bool) -> anyhow::Result<Self> {
        let config = Config::load(&global.config)?;
        let (principal, operator) = choose(config.principals(), global.principal.as_deref())?;
        let signers = if calls { config.signing_keys()? } else { Vec::new() };
        let database = Database::open(&config, Keys::Needed, signers.first()).await?;
        if calls {
            database.feed_streams(&config).await;
        }
        let (ledger, tenant) = (database.ledger.clone(), global.tenant.clone());
        Ok(Self { config, ledger, principal, operator, tenant, database })
    }

    /// The principal, acting for one tenant.
    pub fn caller(&self) -> Result<Caller, Error> {
        self.caller_for(&self.principal)
    }

    /// The same, for a command that needs an operator.
    pub fn operator(&self) -> Result<Caller, Error> {
        self.caller_for(&self.operator)
    }

    /// The caller that may dispatch or cancel an operation. After a restore, that takes an operator.
    pub async fn decider(&self, id: &str) -> Result<Caller, Error> {
        let caller = self.caller()?;
        let is_restored = self.ledger.get(&caller, id).await?.reason_code == Some(Reason::Restored);
        if is_restored { self.operator() } else { Ok(caller) }
    }

    fn caller_for(&self, principal: &Principal) -> Result<Caller, Error> {
        if self.tenant.is_none() && principal.tenants.only().is_none() {
            let id = &principal.id;
            return Err(Error::Config(format!("{id} acts for several tenants: choose one with --tenant")));
        }
        principal.caller(self.tenant.as_deref())
    }

    /// The principal of commands that need an operator.
    pub fn operator_principal(&self) -> &Principal {
        &self.operator
    }

    /// The configured principals and sellers.
    pub fn directory(&self) -> &Directory {
        &self.database.directory
    }

    /// The tenants that a listing covers: the one that was named, or all of the principal's.
    pub fn tenants(&self) -> Result<Tenants, Error> {
        match self.tenant {
            Some(_) => Ok(Tenants::one(self.caller()?.tenant)),
            None => Ok(self.principal.tenants.clone()),
        }
    }

    /// Makes sure that this process can call an operation's seller, so that a secret missing from
    /// one shell is never recorded as the seller's outage.
    pub async fn check_credential_for(&self, caller: &Caller, id: &str) -> Result<(), Error> {
        let operation = self.ledger.get(caller, id).await?;
        self.config.check_credential_of(&caller.tenant, &operation.seller)
    }

    /// Stages, dispatches and waits. Says too whether the operation is new.
    pub async fn place(
        &self,
        caller: &Caller,
        id: &str,
        new: NewOperation,
        wait: Wait,
    ) -> Result<(bool, OperationView), Error> {
        let is_held = new.hold;
        if !is_held {
            self.config.check_credential_of(&caller.tenant, &new.seller)?;
        }
        let Staged { created, mut operation, .. } = self.ledger.stage(caller, id, new).await?;
        if !is_held && !operation.settled {
            operation = self.ledger.dispatch(caller, id, None).await?;
            operation = Box::pin(self.see_through(caller, operation, wait)).await?;
        }
        Ok((created, operation))
    }

    /// Waits for an operation to be settled, paused or in review. Meanwhile it does that operation's
    /// due work, as a worker would, so the wait can end with no worker running.
    pub async fn see_through(
        &self,
        caller: &Caller,
        mut operation: OperationView,
        wait: Wait,
    ) -> Result<OperationView, Error> {
        let deadline = Instant::now() + wait.patience().unwrap_or_default();
        while !operation.settled && Instant::now() < deadline {
            if let Some(due) = self.ledger.work().claim_if_due(caller, &operation.id).await? {
                // A write is never abandoned on the wire, but a poll need not outlast the wait.
                let is_poll = operation.seller_task_id.is_some() && operation.pause.is_none();
                match self.ledger.work().advance(&due, ()) {
                    work if is_poll => tokio::time::timeout_at(deadline, work).await.unwrap_or(Ok(()))?,
                    work => work.await?,
                }
            }
            let (started, slice) = (Instant::now(), LOOK_EVERY.min(deadline - Instant::now()));
            operation = self.ledger.wait(caller, &operation.id, slice).await?;
            if started.elapsed() < slice {
                break;
            }
        }
        Ok(operation)
    }
}

/// The principal to act as, and the one for commands that need an operator. They differ only where
/// none is named and there are just an agent and a person, as `init` writes them.
fn choose(mut principals: Vec<Principal>, wanted: Option<&str>) -> Result<(Principal, Principal), Error> {
    principals.sort_by_key(|principal| principal.role);
    let chosen = match (wanted, &principals[..]) {
        (Some(id), all) => all.iter().find(|principal| principal.id == id).map(|named| (named, named)),
        (None, [only]) => Some((only, only)),
        (None, [agent, person]) if agent.tenants == person.tenants && person.role == Role::Operator => {
            match agent.role {
                Role::Buyer => Some((agent, person)),
                // The agent has been shut out, and the person must be able to clear up after it.
                Role::Viewer => Some((person, person)),
                Role::Operator => None,
            }
        }
        (None, _) => None,
    };
    if let Some((principal, operator)) = chosen {
        return Ok((principal.clone(), operator.clone()));
    }
    let ids = principals.iter().map(|principal| principal.id.as_str()).collect::<Vec<_>>().join(", ");
    Err(Error::Config(match wanted {
        _ if principals.is_empty() => "the configuration has no [[principals]] to act as".into(),
        Some(id) => format!("there is no principal {id:?}: choose one of {ids}"),
        None => format!("choose a principal with --principal: {ids}"),
    }))
}
