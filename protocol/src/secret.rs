//! Secrets as configuration names them.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use serde::{Deserialize, Deserializer, de};

/// How long a secret file's content is trusted before the file is read again.
const REREAD_AFTER: Duration = Duration::from_millis(200);

/// A value given inline, or as `{ env = "NAME" }` or `{ file = "PATH" }`. A file is reread when it
/// changes. `Debug` never shows the value.
#[derive(Clone)]
pub struct Secret(Source);

#[derive(Clone)]
enum Source {
    Plain(Arc<str>),
    Env(String),
    File(PathBuf, Arc<Mutex<Option<Reading>>>),
}

type Reading = (Instant, Arc<str>);

/// A secret that could not be read.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct SecretError(String);

impl Secret {
    /// The content of an environment variable.
    pub fn env(name: impl Into<String>) -> Self {
        Self(Source::Env(name.into()))
    }

    /// The content of a file, without surrounding white space or a byte-order mark.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self(Source::File(path.into(), Arc::default()))
    }

    /// Makes a relative file path relative to `folder`.
    pub fn anchor(&mut self, folder: &Path) {
        if let Source::File(path, _) = &mut self.0 {
            *path = folder.join(&*path);
        }
    }

    /// The current value, which is never empty.
    pub fn reveal(&self) -> Result<Arc<str>, SecretError> {
        let value = match &self.0 {
            Source::Plain(value) => value.clone(),
            Source::Env(name) => match std::env::var(name) {
                Ok(value) => value.trim().into(),
                Err(_) => return Err(SecretError(format!("{self:?} is not set"))),
            },
            Source::File(path, last) => {
                let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
                match &*last {
                    Some((at, value)) if at.elapsed() < REREAD_AFTER => value.clone(),
                    _ => {
                        let text = std::fs::read_to_string(path)
                            .map_err(|error| SecretError(format!("cannot read {self:?}: {error}")))?;
                        last.insert((Instant::now(), text.trim_start_matches('\u{feff}').trim().into()))
                            .1
                            .clone()
                    }
                }
            }
        };
        if value.is_empty() { Err(SecretError(format!("{self:?} is empty"))) } else { Ok(value) }
    }
}

impl<T: AsRef<str>> From<T> for Secret {
    fn from(value: T) -> Self {
        Self(Source::Plain(value.as_ref().into()))
    }
}

/// Two secrets are equal when they have the same source.
impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Source::Plain(a), Source::Plain(b)) => a == b,
            (Source::Env(a), Source::Env(b)) => a == b,
            (Source::File(a, _), Source::File(b, _)) => a == b,
            _ => false,
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Plain(_) => formatter.write_str("the inline secret"),
            Source::Env(name) => write!(formatter, "the environment variable {name}"),
            Source::File(path, _) => write!(formatter, "the file {}", path.display()),
        }
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Secret;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(r#"a string, { env = "NAME" } or { file = "PATH" }"#)
            }

            fn visit_str<E>(self, value: &str) -> Result<Secret, E> {
                Ok(value.into())
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Secret, A::Error> {
                let secret = match map.next_entry::<String, String>()? {
                    Some((key, name)) if key == "env" => Secret::env(name),
                    Some((key, path)) if key == "file" => Secret::file(path),
                    Some((key, _)) => return Err(de::Error::unknown_field(&key, &["env", "file"])),
                    None => return Err(de::Error::invalid_length(0, &self)),
                };
                match map.next_key::<String>()? {
                    None => Ok(secret),
                    Some(_) => Err(de::Error::invalid_length(2, &self)),
                }
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_gives_the_clean_value_and_is_reread() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}first\r\n\r\n").unwrap();
        let secret = Secret::file(file.path());
        assert_eq!(&*secret.reveal().unwrap(), "first");
        std::fs::write(&file, "second").unwrap();
        std::thread::sleep(REREAD_AFTER);
        assert_eq!(&*secret.reveal().unwrap(), "second");
    }

    #[test]
    fn debug_output_hides_the_value() {
        assert!(!format!("{:?}", Secret::from("hunter2")).contains("hunter2"));
    }
}
