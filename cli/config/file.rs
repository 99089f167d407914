//! The configuration file's shape. What is left out takes the library's default.

use std::{collections::BTreeMap, path::PathBuf};

use adcp_ledger_core::{Callbacks, Currency, Role};
use adcp_ledger_protocol::{
    Secret, Version,
    client::{AuthHeader, Transport},
};
use serde::Deserialize;
use toml::Spanned;

use super::values::{Count, DAY, HOUR, List, Listen, Period, SECOND, Secrets, TenantList};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub data_dir: Option<Spanned<PathBuf>>,
    pub allow_http: bool,
    pub max_calls: Option<Count<100_000>>,
    pub tenants: Option<Spanned<TenantList>>,
    pub database: Database,
    pub api: Api,
    pub receiver: Option<Receiver>,
    pub metrics: Listener,
    pub worker: Worker,
    pub retention: Retention,
    pub signing: Option<Signing>,
    pub principals: Vec<Principal>,
    pub sellers: Vec<Seller>,
    pub limits: Vec<super::limits::Entry>,
    pub sinks: Vec<Sink>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Database {
    pub url: Option<Spanned<Secret>>,
    pub schema: Option<Spanned<String>>,
    pub keys: Option<Spanned<Secrets>>,
    pub pool_size: Option<Count<1000>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Listener {
    pub listen: Option<Listen>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Api {
    pub listen: Option<Listen>,
    pub public_url: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Receiver {
    pub listen: Option<Listen>,
    pub public_url: Option<Spanned<String>>,
    pub allow_http: Option<bool>,
    pub nonces_per_key: Option<Count<1_000_000_000>>,
    pub nonces: Option<Count<1_000_000_000>>,
    pub delivery_keys_per_seller: Option<Count<1_000_000_000>>,
    pub horizon: Option<Period<SECOND, { 365 * DAY }>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Worker {
    pub lease: Option<Period<100, HOUR>>,
    pub max_event_attempts: Option<Count<1_000_000>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Retention {
    pub operations: Option<Period<SECOND, { 36_500 * DAY }>>,
    pub interval: Option<Period<100, DAY>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Signing {
    pub key: Spanned<Secrets>,
    pub key_id: Option<Spanned<List<String>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[principals]] table")]
pub struct Principal {
    pub id: Spanned<String>,
    pub tenant: Spanned<TenantList>,
    pub token: Option<Spanned<Secrets>>,
    pub role: Role,
    #[serde(default)]
    pub callback_urls: Vec<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[sellers]] table")]
pub struct Seller {
    pub id: Spanned<String>,
    pub tenant: Spanned<TenantList>,
    pub url: Spanned<String>,
    pub protocol: Option<Transport>,
    pub token: Option<Spanned<Secret>>,
    pub oauth: Option<OAuth>,
    pub accounts: Option<Vec<String>>,
    #[serde(default)]
    pub headers: BTreeMap<String, Spanned<Secret>>,
    pub adcp_version: Option<Version>,
    pub auth_header: Option<AuthHeader>,
    pub callbacks: Option<Callbacks>,
    pub jwks_url: Option<Spanned<String>>,
    #[serde(default)]
    pub publishers: Vec<Spanned<String>>,
    #[serde(default)]
    pub serializes_terminal_writes: bool,
    #[serde(default)]
    pub trust_replay: bool,
    pub timeout: Option<Period<10, HOUR>>,
    pub poll_interval: Option<Period<10, { 30 * DAY }>>,
    pub resend_window: Option<Period<0, { 365 * DAY }>>,
    pub review_after: Option<Period<10, { 365 * DAY }>>,
    pub pause_ttl: Option<Period<10, { 365 * DAY }>>,
    pub concurrency: Option<Count<10_000>>,
    pub rate: Option<Spanned<f64>>,
    pub pass_through: Option<Spanned<Vec<String>>>,
    pub currency: Option<Currency>,
    pub allow_http: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with token_url, client_id and client_secret")]
pub struct OAuth {
    pub token_url: Spanned<String>,
    pub client_id: String,
    pub client_secret: Spanned<Secret>,
    pub scope: Option<String>,
    pub resource: Option<String>,
    pub audience: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[sinks]] table")]
pub struct Sink {
    pub name: Option<Spanned<String>>,
    pub types: Option<Spanned<Vec<Spanned<String>>>>,
    pub tenant: Spanned<TenantList>,
    pub kind: Spanned<SinkKind>,
    pub url: Option<Spanned<Secret>>,
    pub secret: Option<Spanned<Secrets>>,
    pub subject: Option<Spanned<String>>,
    pub table: Option<Spanned<String>>,
    pub allow_http: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SinkKind {
    Http,
    Nats,
    Postgres,
    Slack,
}

impl File {
    /// Every secret, so that their paths can be anchored.
    pub fn secrets_mut(&mut self) -> impl Iterator<Item = &mut Secret> {
        let (mut lists, mut singles) = (Vec::new(), Vec::new());
        lists.extend(self.database.keys.as_mut());
        singles.extend(self.database.url.as_mut());
        lists.extend(self.signing.as_mut().map(|signing| &mut signing.key));
        lists.extend(self.principals.iter_mut().flat_map(|principal| &mut principal.token));
        for seller in &mut self.sellers {
            singles.extend(seller.token.as_mut());
            singles.extend(seller.headers.values_mut());
            singles.extend(seller.oauth.as_mut().map(|oauth| &mut oauth.client_secret));
        }
        for sink in &mut self.sinks {
            singles.extend(sink.url.as_mut());
            lists.extend(sink.secret.as_mut());
        }
        let listed = lists.into_iter().flat_map(|list| &mut list.get_mut().0);
        listed.chain(singles.into_iter().map(Spanned::get_mut))
    }
}
