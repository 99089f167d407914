//! `[database]`, or the private PostgreSQL and generated key of `data_dir`.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use adcp_ledger_core::{Error, Ledger, LedgerKey, Options};
use adcp_ledger_postgres::{Postgres, check_owner};
use adcp_ledger_protocol::Secret;
use jiff::Timestamp;

use super::Config;
use crate::files;

/// Whether a command opens or seals stored data.
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// It does.
    Needed,
    /// Only if it finds old data to convert, so it can run where the ledger keys are not available.
    Optional,
}

impl Config {
    pub(super) fn check_database(&self) -> Result<(), Error> {
        let database = &self.file.database;
        match (&self.file.data_dir, &database.url) {
            (Some(dir), Some(_)) => {
                Err(self.source.error(dir, "a private database cannot go with `database.url`: remove one"))
            }
            (None, None) => Err(self.source.error_at(
                None,
                "it needs `url` and `keys` under [database], or `data_dir` for a private one",
            )),
            _ => Ok(()),
        }
    }

    /// The ledger's options, and with `data_dir` the private server, which runs for as long as it is held.
    pub async fn database(&self, keys: Keys) -> anyhow::Result<(Options, Option<Postgres>)> {
        let database = &self.file.database;
        let data_dir = self.data_dir();
        data_dir.as_deref().map(check_owner).transpose()?;
        let keys = match (&database.keys, &data_dir) {
            (None, Some(dir)) => vec![generated_key(dir)?],
            _ if keys == Keys::Optional => self.ledger_keys().unwrap_or_else(|_| vec![LedgerKey::generate()]),
            _ => self.ledger_keys()?,
        };
        let (url, private) = match (&database.url, &data_dir) {
            (Some(url), _) => (self.reveal(url, url.get_ref())?.to_string(), None),
            (None, dir) => {
                let server = Postgres::start(dir.as_deref().unwrap_or(&self.folder)).await?;
                (server.url(), Some(server))
            }
        };
        let mut options = Options::new(url, keys[0].clone());
        options.keys = keys;
        options.public_url = self.public_url()?;
        options.schema = database.schema.as_ref().map_or(options.schema, |schema| schema.get_ref().clone());
        options.pool_size = database.pool_size.map_or(options.pool_size, |size| size.0 as usize);
        options.max_calls = self.file.max_calls.map_or(options.max_calls, |count| count.0 as usize);
        options.lease = self.file.worker.lease.map_or(options.lease, |lease| lease.0);
        if let Some(receiver) = &self.file.receiver {
            let limits = &mut options.callbacks;
            for (limit, setting) in [
                (&mut limits.nonces_per_key, receiver.nonces_per_key),
                (&mut limits.nonces, receiver.nonces),
                (&mut limits.delivery_keys_per_seller, receiver.delivery_keys_per_seller),
            ] {
                *limit = setting.map_or(*limit, |count| count.0.into());
            }
            limits.horizon = receiver.horizon.map_or(limits.horizon, |horizon| horizon.0);
        }
        Ok((options, private))
    }

    /// Adds the line to an error that the library found in these options.
    pub fn locate(&self, error: Error) -> Error {
        let Error::Config(why) = &error else { return error };
        let (database, receiver) = (&self.file.database, self.file.receiver.as_ref());
        let settings = [
            ("schema", database.schema.as_ref().map(|it| it.span())),
            ("public_url", receiver.and_then(|it| it.public_url.as_ref()).map(|it| it.span())),
            ("", database.url.as_ref().map(|it| it.span())),
        ];
        let span = settings.into_iter().find(|(word, _)| why.contains(word)).and_then(|(_, span)| span);
        self.source.error_at(span.map(|span| span.start), why)
    }

    /// A copy of `data_dir` lacks what was bought after it was made, so it is frozen as a loaded dump is.
    pub async fn freeze_if_copied(&self, ledger: &Ledger) -> anyhow::Result<()> {
        let Some(dir) = self.data_dir() else { return Ok(()) };
        let (path, folder) = (dir.join("origin"), fs::metadata(dir.join("postgres"))?);
        let made = folder.created().ok().and_then(|at| Timestamp::try_from(at).ok());
        let origin = made.map_or_else(|| folder.ino().to_string(), |at| at.to_string());
        if fs::read_to_string(&path).is_ok_and(|recorded| recorded != origin) {
            ledger.admin().note_copy().await?;
            drop(fs::remove_file(&path));
        }
        if !path.exists() {
            files::create(&path, &origin)?;
        }
        Ok(())
    }

    fn data_dir(&self) -> Option<PathBuf> {
        self.file.data_dir.as_ref().map(|dir| self.folder.join(dir.get_ref()))
    }

    /// Fails unless the ledger keys are at hand.
    pub fn check_ledger_keys(&self) -> Result<(), Error> {
        let is_generated = self.file.database.keys.is_none() && self.data_dir().is_some();
        if is_generated { Ok(()) } else { self.ledger_keys().map(drop) }
    }

    fn ledger_keys(&self) -> Result<Vec<LedgerKey>, Error> {
        let Some(keys) = &self.file.database.keys else {
            let why = "[database] needs `keys`: make one with `openssl rand -base64 32`";
            return Err(self.source.error_at(None, why));
        };
        let parse =
            |secret| LedgerKey::parse(&self.reveal(keys, secret)?).map_err(|it| self.source.error(keys, it));
        keys.get_ref().0.iter().map(parse).collect()
    }
}

/// The key is made before the database, so a database without one has lost it.
fn generated_key(dir: &Path) -> anyhow::Result<LedgerKey> {
    let path = dir.join("ledger.key");
    let has_data = dir.join("postgres").exists();
    if !path.exists() {
        if has_data {
            let why = format!(
                "{} is gone, and the data beside it is sealed with it: restore it, or set database.keys and see `adcp-ledger keys forget`",
                path.display()
            );
            return Err(Error::Config(why).into());
        }
        files::create_private_dir(dir)?;
        files::create(&path, &(LedgerKey::generate().reveal() + "\n"))?;
    }
    let text = Secret::file(&path).reveal()?;
    Ok(LedgerKey::parse(&text).map_err(|error| Error::Config(format!("{}: {error}", path.display())))?)
}
