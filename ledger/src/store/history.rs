//! An operation's history: one part for each commit that added to it.

use std::borrow::Cow;

use adcp_ledger_protocol::budget::Party;
use jiff::Timestamp;
use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};
use serde::{Deserialize, Serialize};
use tokio_postgres::{Row, types::Type};

use super::{
    Store, param,
    snapshot::{UNSEALING, parse},
    vocabulary::PHRASES,
};
use crate::{Error, rules::snapshot::Snapshot};

/// One commit's entries, as they are stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entries<'a> {
    pub(crate) source: Cow<'a, str>,
    pub(crate) state: Cow<'a, str>,
    /// The kind and the text of each.
    pub(crate) notes: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) actor: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) detail: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) label: Option<Cow<'a, str>>,
}

/// Entries as they ride on an operation's row.
pub(super) fn compress(entries: &str) -> Vec<u8> {
    compress_prepend_size_with_dict(entries.as_bytes(), PHRASES.as_bytes())
}

/// What one commit added.
pub(crate) struct Part {
    pub(crate) version: i32,
    pub(crate) at: Timestamp,
    pub(crate) entries: Entries<'static>,
    evidence: Evidence,
}

/// The seller's exact bytes, still sealed.
enum Evidence {
    /// There were none, or they have been pruned.
    None,
    Small(Vec<u8>),
    /// They have this size, and are read alone.
    Large(usize),
}

const SMALL_EVIDENCE_BYTES: i32 = 16 << 10;

impl Store {
    /// The history up to a snapshot, oldest first. The winner's evidence opens only beside the result, so nothing newer is read.
    pub(crate) async fn history(&self, snapshot: &Snapshot) -> Result<Vec<Part>, Error> {
        let sql = "select version, at, entries, case when octet_length(evidence) <= $3 then evidence end, compressed,
                          octet_length(evidence)
                   from (select version, at, entries, evidence, null as compressed from @.history where key = $1
                         union all
                         select h.version, h.at, null, h.evidence, h.entries
                         from @.states s, unnest(s.history) h where s.key = $1) parts
                   where version <= $2 order by version";
        let params = [
            param(&snapshot.key.0, Type::UUID),
            param(&snapshot.version, Type::INT4),
            param(&SMALL_EVIDENCE_BYTES, Type::INT4),
        ];
        let part = |row: &Row| {
            Ok(Part {
                version: row.get(0),
                at: row.get(1),
                entries: match row.get::<_, Option<&str>>(2) {
                    Some(json) => parse(json.as_bytes())?,
                    None => parse(
                        &decompress_size_prepended_with_dict(row.get(4), PHRASES.as_bytes())
                            .unwrap_or_default(),
                    )?,
                },
                evidence: match (row.get(3), row.get::<_, Option<i32>>(5)) {
                    (Some(sealed), _) => Evidence::Small(sealed),
                    (None, Some(size)) => Evidence::Large(size as usize),
                    (None, None) => Evidence::None,
                },
            })
        };
        self.db.query(sql, &params).await?.iter().map(part).collect()
    }

    /// The seller's exact bytes in one part of a history, unless it has none.
    pub(crate) async fn evidence(&self, snapshot: &Snapshot, part: &Part) -> Result<Option<Vec<u8>>, Error> {
        let result = snapshot.result.as_ref().map(|result| result.get().as_bytes());
        let open =
            |sealed: &[u8]| self.vault.open_beside(snapshot.key.as_bytes(), "evidence", sealed, result);
        match &part.evidence {
            Evidence::None => Ok(None),
            Evidence::Small(sealed) => open(sealed).map(Some),
            Evidence::Large(size) => {
                let _turn = UNSEALING.take(Party::named(&snapshot.binding.tenant), *size).await;
                let sql =
                    "select evidence from @.history where key = $1 and version = $2 and evidence is not null";
                let params = [param(&snapshot.key.0, Type::UUID), param(&part.version, Type::INT4)];
                self.db.query(sql, &params).await?.first().map(|row| open(row.get(0))).transpose()
            }
        }
    }
}
