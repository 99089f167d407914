//! The handle that everything else hangs on.

use std::{sync::Arc, time::Duration};

use tokio_util::task::TaskTracker;
use url::Url;

use crate::{
    Error,
    metrics::Metrics,
    rules::{ids::Digest, parties::is_name},
    sellers::{access::Authorizer, gate::Gate},
    store::{
        Database, Store,
        vault::{LedgerKey, Vault},
    },
};

/// How to reach the database, and the settings that all of a deployment's processes share.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// A PostgreSQL connection URL.
    pub database_url: String,
    /// The schema that holds the ledger.
    pub schema: String,
    /// The first seals, and all open.
    pub keys: Vec<LedgerKey>,
    /// The most connections that this process opens for queries.
    pub pool_size: usize,
    /// The most calls to sellers that this process has in flight. No one seller gets more than half.
    pub max_calls: usize,
    /// Where sellers reach the receiver. Without it the ledger only polls.
    pub public_url: Option<Url>,
    /// How long a process may be silent before its work is taken over.
    pub lease: Duration,
    /// What callbacks may cost.
    pub callbacks: CallbackLimits,
}

/// How much is remembered about callbacks, and for how long.
#[derive(Debug, Clone, Copy)]
pub struct CallbackLimits {
    /// The most live nonces for one signing key.
    pub nonces_per_key: u64,
    /// The most live nonces in all.
    pub nonces: u64,
    /// The most live delivery keys for one tenant's seller.
    pub delivery_keys_per_seller: u64,
    /// How long a delivery key is kept, and a route stays open after settlement. The default is the
    /// longest retry horizon that the protocol lets a seller declare.
    pub horizon: Duration,
}

impl Default for CallbackLimits {
    fn default() -> Self {
        let horizon = Duration::from_secs(7 * 86400);
        Self { nonces_per_key: 100_000, nonces: 10_000_000, delivery_keys_per_seller: 10_000_000, horizon }
    }
}

impl Options {
    /// The defaults, with one ledger key.
    pub fn new(database_url: impl Into<String>, key: LedgerKey) -> Self {
        Self {
            database_url: database_url.into(),
            schema: "adcp_ledger".into(),
            keys: vec![key],
            pool_size: 8,
            max_calls: 1024,
            public_url: None,
            lease: Duration::from_secs(30),
            callbacks: CallbackLimits::default(),
        }
    }
}

/// A handle on one ledger. Clones share one connection pool, and their commits.
///
/// Every method that changes something returns only after a synchronous commit. After
/// [`Error::Unavailable`] the change may or may not have been committed, and repeating the call is safe.
#[derive(Clone)]
pub struct Ledger(Arc<Shared>);

#[doc(hidden)]
pub struct Shared {
    pub(crate) store: Arc<Store>,
    pub(crate) gate: Gate,
    pub(crate) metrics: Metrics,
    /// Without a trailing slash.
    pub(crate) public_url: Option<String>,
    pub(crate) lease: Duration,
    pub(crate) limits: CallbackLimits,
    /// Sends that outlive the call that began them.
    pub(crate) sends: TaskTracker,
}

impl std::ops::Deref for Ledger {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Ledger {
    /// Makes a handle without touching the database. It must be called inside a Tokio runtime.
    pub fn new(options: Options, authorizer: Arc<dyn Authorizer>) -> Result<Self, Error> {
        if options.lease < Duration::from_millis(100) {
            return Err(Error::Config("the lease must be at least 100ms".into()));
        }
        let metrics = Metrics::default();
        let vault = Arc::new(Vault::new(&options.keys)?);
        let db = Database::new(
            &options.database_url,
            &options.schema,
            options.pool_size,
            vault.fingerprints(),
            metrics.clone(),
        )?;
        let store = Arc::new(Store::new(db, vault));
        Ok(Self(Arc::new(Shared {
            gate: Gate::new(authorizer, store.clone(), options.lease, options.max_calls),
            store,
            metrics,
            public_url: options.public_url.as_ref().map(callback_base).transpose()?,
            lease: options.lease,
            limits: options.callbacks,
            sends: TaskTracker::new(),
        })))
    }

    /// Creates or upgrades the schema, and returns how many migrations that took. It is safe to run twice or at once.
    pub async fn migrate(&self) -> Result<usize, Error> {
        self.admin().migrate(|_| {}).await
    }

    /// Succeeds if the database answers, takes writes, has a schema that this release can use, and is sealed
    /// with no ledger key that this process lacks.
    pub async fn ready(&self) -> Result<(), Error> {
        self.store.db.ready().await
    }

    /// Waits until every send that this process began has had its reply recorded.
    pub async fn drain(&self) {
        self.sends.close();
        self.sends.wait().await;
    }

    /// Where sellers reach the receiver, without a trailing slash.
    pub fn public_url(&self) -> Option<&str> {
        self.public_url.as_deref()
    }

    /// A digest that only holders of the first ledger key can make, for values that any replica must be able to check.
    pub fn keyed_digest(&self, parts: &[&str]) -> [u8; 32] {
        let digest = Digest::of(&parts.iter().map(|part| part.as_bytes()).collect::<Vec<_>>());
        self.store.vault.keyed_digest(&digest.0)
    }

    /// How long a lease lasts between renewals.
    pub fn lease(&self) -> Duration {
        self.lease
    }
}

/// Signers disagree about how to canonicalize a query or an escape, so callback URLs have neither.
fn callback_base(url: &Url) -> Result<String, Error> {
    let plain_path = url.path().split('/').all(|step| step.is_empty() || is_name(step));
    let plain = url.query().is_none() && url.fragment().is_none() && url.username().is_empty() && plain_path;
    if !plain || !matches!(url.scheme(), "http" | "https") {
        return Err(Error::Config(
            "public_url must be an http(s) URL with no credentials, query or escapes".into(),
        ));
    }
    Ok(url.as_str().trim_end_matches('/').into())
}
