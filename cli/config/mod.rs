//! The configuration file. Loading checks its shape; a secret is read only when a command asks for it.

mod database;
mod directory;
mod file;
mod limits;
mod sinks;
mod source;
mod tenants;
mod values;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use adcp_ledger_core::Error;
use adcp_ledger_protocol::{Secret, signing::SigningKey};
use toml::Spanned;
use url::Url;

pub use self::{
    database::Keys,
    values::{format_duration, is_loopback, parse_duration},
};
use self::{file::File, source::Source};

/// The file that is read when no other is named.
pub const DEFAULT_PATH: &str = "adcp-ledger.toml";

const LOOPBACK: [u8; 4] = [127, 0, 0, 1];

/// A file that has been checked as far as it can be without its secrets.
pub struct Config {
    source: Source,
    folder: PathBuf,
    file: File,
}

impl Config {
    /// Reads and checks the file.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let source = Source::read(path)?;
        let mut file = source.parse()?;
        let mut folder = std::path::absolute(path).map_err(|error| source.error_at(None, error))?;
        folder.pop();
        file.secrets_mut().for_each(|secret| secret.anchor(&folder));
        let config = Self { source, folder, file };
        config.check_database()?;
        config.public_url()?;
        config.check_tenants()?;
        config.api_public_url()?;
        config.check_directory()?;
        config.limits()?;
        config.check_sinks()?;
        Ok(config)
    }

    /// Where the API listens.
    pub fn api_address(&self) -> SocketAddr {
        self.file.api.listen.map_or((LOOPBACK, 8420).into(), |listen| listen.0)
    }

    /// Where people and agents reach the API.
    pub fn api_public_url(&self) -> Result<Option<Url>, Error> {
        self.file.api.public_url.as_ref().map(|url| self.url(url, None)).transpose()
    }

    /// Whether the file has a `[receiver]` at all.
    pub fn has_receiver(&self) -> bool {
        self.file.receiver.is_some()
    }

    /// Where the receiver listens.
    pub fn receiver_address(&self) -> SocketAddr {
        let listen = self.file.receiver.as_ref().and_then(|receiver| receiver.listen);
        listen.map_or((LOOPBACK, 8421).into(), |listen| listen.0)
    }

    /// Where a process without the API role serves its health and metrics.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.file.metrics.listen.map(|listen| listen.0)
    }

    /// Where sellers reach the receiver.
    pub fn public_url(&self) -> Result<Option<Url>, Error> {
        let Some(receiver) = &self.file.receiver else { return Ok(None) };
        receiver.public_url.as_ref().map(|url| self.url(url, receiver.allow_http)).transpose()
    }

    /// Our request-signing keys. The first signs.
    pub fn signing_keys(&self) -> Result<Vec<Arc<SigningKey>>, Error> {
        let Some(signing) = &self.file.signing else { return Ok(Vec::new()) };
        let ids = signing.key_id.as_ref().map_or(&[][..], |ids| &ids.get_ref().0);
        let secrets = &signing.key.get_ref().0;
        if let Some(setting) = signing.key_id.as_ref().filter(|_| ids.len() > secrets.len()) {
            return Err(self.source.error(setting, "there are more ids than keys"));
        }
        let read = |(index, secret)| {
            let pem = self.reveal(&signing.key, secret)?;
            let key = SigningKey::from_pem(&pem, ids.get::<usize>(index).map(String::as_str));
            key.map(Arc::new).map_err(|error| self.source.error(&signing.key, error))
        };
        secrets.iter().enumerate().map(read).collect()
    }

    fn url(&self, setting: &Spanned<String>, allow_http: Option<bool>) -> Result<Url, Error> {
        values::http_url(setting.get_ref(), allow_http.unwrap_or(self.file.allow_http))
            .map_err(|why| self.source.error(setting, why))
    }

    fn reveal<T>(&self, setting: &Spanned<T>, secret: &Secret) -> Result<Arc<str>, Error> {
        secret.reveal().map_err(|error| self.source.error(setting, error))
    }
}
