//! The AdCP releases, and what each one's manifest says.

use std::{collections::BTreeMap, fmt, io::Read, str::FromStr, sync::OnceLock};

use serde::{Deserialize, Serialize};

use crate::{Recovery, Tool};

/// An AdCP release whose schemas are built in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Release {
    /// AdCP 3.0.
    #[serde(rename = "3.0")]
    V3_0,
    /// AdCP 3.1.
    #[serde(rename = "3.1")]
    V3_1,
    /// AdCP 3.2.
    #[default]
    #[serde(rename = "3.2")]
    V3_2,
}

/// A version as it is pinned: a release, or a prerelease of one such as `3.2-beta.4`. A prerelease
/// matches only itself at a seller, and is validated by its release's schemas.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Version {
    /// The release.
    pub release: Release,
    /// What follows the hyphen.
    pub prerelease: Option<String>,
}

/// A version that is not built in.
#[derive(Debug, thiserror::Error)]
#[error("the supported AdCP versions are 3.0, 3.1 and 3.2, and their prereleases such as 3.2-rc.1")]
pub struct UnknownRelease;

#[derive(Deserialize)]
struct Manifest {
    tools: BTreeMap<String, Tool>,
    errors: BTreeMap<String, Recovery>,
}

macro_rules! bundles {
    ($part:literal) => {
        [
            include_bytes!(concat!("../schemas/3.0-", $part, ".json.gz")).as_slice(),
            include_bytes!(concat!("../schemas/3.1-", $part, ".json.gz")).as_slice(),
            include_bytes!(concat!("../schemas/3.2-", $part, ".json.gz")).as_slice(),
        ]
    };
}

impl Release {
    /// Every release, oldest first.
    pub const ALL: [Self; 3] = [Self::V3_0, Self::V3_1, Self::V3_2];

    /// The pin as it goes on the wire.
    pub fn as_str(self) -> &'static str {
        ["3.0", "3.1", "3.2"][self as usize]
    }

    /// The write tool of this name: one that mutates and requires an idempotency key.
    pub fn tool(self, name: &str) -> Option<&'static Tool> {
        self.manifest().tools.get(name)
    }

    /// Every write tool, by name.
    pub fn tools(self) -> impl Iterator<Item = &'static Tool> {
        self.manifest().tools.values()
    }

    pub(crate) fn recovery_of(self, code: &str) -> Option<Recovery> {
        self.manifest().errors.get(code).copied()
    }

    /// The release's schemas as one JSON object. It is large, so callers take what they need and drop it.
    pub(crate) fn schemas(self) -> String {
        gunzip(bundles!("schemas")[self as usize])
    }

    fn manifest(self) -> &'static Manifest {
        static MANIFESTS: [OnceLock<Manifest>; 3] = [const { OnceLock::new() }; 3];
        MANIFESTS[self as usize].get_or_init(|| {
            let text = gunzip(bundles!("manifest")[self as usize]);
            let mut manifest: Manifest = serde_json::from_str(&text).expect("the built-in manifest parses");
            for (name, tool) in &mut manifest.tools {
                tool.place(name, self);
            }
            manifest
        })
    }
}

fn gunzip(bytes: &[u8]) -> String {
    let mut text = String::new();
    flate2::read::GzDecoder::new(bytes).read_to_string(&mut text).expect("the built-in bundle unpacks");
    text
}

impl fmt::Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl FromStr for Release {
    type Err = UnknownRelease;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|release| release.as_str() == text).ok_or(UnknownRelease)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.release.fmt(formatter)?;
        self.prerelease.iter().try_for_each(|prerelease| write!(formatter, "-{prerelease}"))
    }
}

impl FromStr for Version {
    type Err = UnknownRelease;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (release, prerelease) = text.split_once('-').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_label = |label: &str| {
            (1..=32).contains(&label.len())
                && label.chars().all(|it| it.is_ascii_alphanumeric() || ".-".contains(it))
        };
        match prerelease.is_none_or(is_label) {
            true => Ok(Self { release: release.parse()?, prerelease: prerelease.map(Into::into) }),
            false => Err(UnknownRelease),
        }
    }
}

impl TryFrom<String> for Version {
    type Error = UnknownRelease;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
