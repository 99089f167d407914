//! The file's text, and errors that name a line of it without quoting it.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use adcp_ledger_core::Error;
use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::file::File;

pub struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display();
        match std::fs::read_to_string(path) {
            Ok(text) => Ok(Self { path: path.into(), text }),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::Config(format!(
                "there is no {name}: run `adcp-ledger init` to write one, or name yours with --config"
            ))),
            Err(error) => Err(Error::Config(format!("cannot read {name}: {error}"))),
        }
    }

    pub fn parse(&self) -> Result<File, Error> {
        let explain = |error: toml::de::Error| {
            self.error_at(error.span().map(|span| span.start), without_value(error.message()))
        };
        File::deserialize(Deserializer::parse(&self.text).map_err(explain)?).map_err(explain)
    }

    /// An error about one setting.
    pub fn error<T>(&self, setting: &Spanned<T>, why: impl Display) -> Error {
        self.error_at(Some(setting.span().start), why)
    }

    pub fn error_at(&self, offset: Option<usize>, why: impl Display) -> Error {
        let name = self.path.display();
        let Some(offset) = offset else { return Error::Config(format!("{name}: {why}")) };
        let line = 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let key = DeTable::parse(&self.text).ok().and_then(|root| key_at(root.get_ref(), offset));
        let key = key.map(|key| format!("{key}: ")).unwrap_or_default();
        Error::Config(format!("{name}, line {line}: {key}{why}"))
    }
}

/// The dotted name of the innermost setting whose value covers `offset`.
fn key_at(table: &DeTable<'_>, offset: usize) -> Option<String> {
    table.iter().find_map(|(key, value)| {
        let items = match value.get_ref() {
            DeValue::Array(items) => &items[..],
            _ => std::slice::from_ref(value),
        };
        match items.iter().find_map(|item| key_at(item.get_ref().as_table()?, offset)) {
            Some(inner) => Some(format!("{}.{inner}", key.get_ref())),
            None => {
                let covers = items.iter().chain([value]).any(|item| item.span().contains(&offset));
                (covers && !key.span().contains(&offset)).then(|| key.get_ref().to_string())
            }
        }
    })
}

/// Serde quotes the value that it found, before saying what it expected.
fn without_value(message: &str) -> String {
    let quotes_it = ["invalid type", "invalid value", "invalid length", "unknown variant"];
    match message.rsplit_once(", expected ") {
        Some((_, expected)) if quotes_it.iter().any(|start| message.starts_with(start)) => {
            format!("expected {expected}")
        }
        _ => message.replacen("unknown field", "unknown key", 1).replacen("missing field", "missing key", 1),
    }
}
