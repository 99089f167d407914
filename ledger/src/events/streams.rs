//! Named streams. Each has its own copy of the events that it takes, with its own retries and dead letters.

use super::Events;
use crate::{
    Error, Tenants,
    rules::parties::{NAME_RULE, is_name},
    store::streams::{ANY_TENANT, StreamRow},
};

/// The stream that always exists and takes every event. It is pulled if it has no sink.
pub const DEFAULT_STREAM: &str = "default";

/// What a stream takes for some tenants.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subscription {
    /// The stream's name.
    pub name: String,
    /// Whose events it takes. Where several of one name match a tenant, [`Tenants::pick`] chooses.
    pub tenants: Tenants,
    /// The event types that it takes. None is all.
    pub types: Option<Vec<String>>,
}

impl Subscription {
    /// Whether events of this type belong in the stream.
    pub fn takes(&self, kind: &str) -> bool {
        self.types.as_ref().is_none_or(|types| types.iter().any(|it| it == kind))
    }

    /// Refuses a name that users may not give a stream.
    pub fn check_name(name: &str) -> Result<(), Error> {
        match is_name(name) {
            true => Ok(()),
            false => Err(Error::Config(format!("a stream's name {NAME_RULE}"))),
        }
    }
}

impl Events<'_> {
    /// Stores streams, so that from now on every process copies events into them. A stream that is
    /// left out stays, since another process may deliver it: only [`Events::drop_stream`] ends one.
    pub async fn subscribe(self, subscriptions: &[Subscription]) -> Result<(), Error> {
        self.put(subscriptions, true).await
    }

    /// The same, but changes none that is stored already. It suits a process that delivers none of them.
    pub async fn subscribe_if_new(self, subscriptions: &[Subscription]) -> Result<(), Error> {
        self.put(subscriptions, false).await
    }

    /// The stored streams, one tenant or `*` at a time.
    pub async fn subscriptions(self) -> Result<Vec<Subscription>, Error> {
        let subscription = |StreamRow { tenant, name, types }| {
            let tenants = if tenant == ANY_TENANT { Tenants::All } else { Tenants::one(tenant) };
            Subscription { name, tenants, types }
        };
        Ok(self.ledger.store.streams().await?.into_iter().map(subscription).collect())
    }

    /// Ends a named stream for every tenant, and deletes its waiting events and dead letters. Returns how many those were.
    pub async fn drop_stream(self, name: &str) -> Result<u64, Error> {
        if name == DEFAULT_STREAM {
            return Err(Error::Config("the `default` stream cannot be dropped".into()));
        }
        Subscription::check_name(name)?;
        match self.ledger.store.drop_stream(name).await? {
            (false, 0) => Err(Error::Config(format!("there is no stream named {name:?}"))),
            (_, dropped) => Ok(dropped),
        }
    }

    async fn put(self, subscriptions: &[Subscription], replace: bool) -> Result<(), Error> {
        let rows = rows(subscriptions);
        if rows.is_empty() { Ok(()) } else { self.ledger.store.put_streams(&rows, replace).await }
    }
}

/// One row for each stream and tenant. `default` needs none, and neither does a stream of the ledger's
/// own, whose name no user can give: its events are addressed to it.
fn rows(subscriptions: &[Subscription]) -> Vec<StreamRow> {
    let mut rows = Vec::<StreamRow>::new();
    for Subscription { name, tenants, .. } in subscriptions {
        let names = match tenants {
            _ if name == DEFAULT_STREAM || !is_name(name) => continue,
            Tenants::All => &vec![ANY_TENANT.into()],
            Tenants::Named(names) => names,
        };
        for tenant in names {
            let rivals = subscriptions.iter().filter(|it| it.name == *name).map(|it| (&it.tenants, it));
            let types = Tenants::pick(rivals, tenant).and_then(|chosen| chosen.types.clone());
            if !rows.iter().any(|row| (&row.name, &row.tenant) == (name, tenant)) {
                rows.push(StreamRow { tenant: tenant.clone(), name: name.clone(), types });
            }
        }
    }
    rows
}
