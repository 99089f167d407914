//! A type for each identity, so that none can stand in for another.

use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use uuid::Uuid;

/// The longest natural key, order reference or seller-chosen id. They are indexed.
pub const MAX_ID_BYTES: usize = 512;

/// Whether a value can be indexed, logged and shown as it is.
pub fn is_plain_text(text: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&text.len()) && !text.chars().any(char::is_control)
}

macro_rules! text_ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl $name {
            /// The id in a seller's message, unless it is empty, too long or holds a control character.
            pub fn read(value: &serde_json::Value) -> Option<Self> {
                value.as_str().filter(|text| is_plain_text(text)).map(Self::from)
            }

            /// Its text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, formatter)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(&self.0)
            }
        }
    )*};
}

text_ids! {
    /// The caller's id for an operation, unique in its tenant.
    OperationId,
    /// The business intent that a purchase serves, as the caller spelt it.
    NaturalKey,
    /// The seller's id for a media buy.
    MediaBuyId,
    /// The handle by which a seller's AdCP task is polled.
    SellerTaskId,
    /// An A2A `Task.id`, which names one invocation.
    A2aTaskId,
    /// An A2A `contextId`, which names a conversation.
    A2aContextId,
}

/// The ledger's own key for an operation. It begins with the time of staging, and is the unique value in the marker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OperationKey(pub Uuid);

impl OperationKey {
    /// The bytes that its sealed values are bound to.
    pub fn as_bytes(&self) -> &[u8; 16] {
        self.0.as_bytes()
    }
}

/// The `operation_id` that a seller knows. It is minted here, so it tells nothing of the caller's own id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CallbackId(pub OperationKey);

impl CallbackId {
    /// Reads what [`Display`](fmt::Display) writes.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix("cb_").filter(|digits| digits.len() == 32)?;
        Uuid::try_parse(digits).ok().map(|key| Self(OperationKey(key)))
    }
}

impl fmt::Display for CallbackId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cb_{}", self.0.0.simple())
    }
}

/// The random token of the process that holds a lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LeaseId(pub u64);

/// A SHA-256 digest, stored as hex.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The digest of several parts, each delimited so that no two lists collide.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }
}

/// A fixed-size stand-in for values that are secret, or whose length a seller chooses.
pub fn short_digest(parts: &[&[u8]]) -> Uuid {
    let Digest(bytes) = Digest::of(parts);
    Uuid::from_bytes(std::array::from_fn(|index| bytes[index]))
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [0; 64];
        hex::encode_to_slice(self.0, &mut text).map_err(|_| fmt::Error)?;
        formatter.write_str(std::str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

impl Serialize for Digest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(String::deserialize(deserializer)?, &mut bytes)
            .map_err(serde::de::Error::custom)?;
        Ok(Self(bytes))
    }
}
