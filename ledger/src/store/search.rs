//! Search by any part of a name, and the chore that keeps it quick.

use std::collections::{BTreeMap, BTreeSet};

use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{Store, lists::Listed, param, records::records};
use crate::{
    Error,
    rules::{binding::Binding, machine::Operation, natural_key::fold},
};

const SIGNATURE_BITS: u32 = 8192;
/// A block is closed at this many bytes of names, which set under half of a signature's bits.
const BLOCK_BYTES: usize = 5000;
/// A queue shorter than the first is quick to read as it is, and would make thin blocks. One step takes the second.
const QUEUED: (i32, i32) = (4000, 12_000);

/// The names that an operation has `now` and did not have `before`, if any. They are folded, one to a line,
/// and leave out those that are part of another.
pub(crate) fn new_names(binding: &Binding, before: Option<&Operation>, now: &Operation) -> Option<String> {
    fn learned(op: &Operation) -> impl Iterator<Item = &str> {
        let buys = op.media_buy_id().into_iter().chain(&op.claimed_buys).map(|buy| buy.as_str());
        buys.chain(op.seller_task_id.as_deref())
    }
    let (key, id) = (binding.natural_key.as_str(), binding.id.as_str());
    let staged =
        [Some(key), Some(id), binding.purchase_order_ref.as_deref(), binding.media_buy_id.as_deref()];
    let is_new = |name: &&str| before.is_none_or(|before| learned(before).all(|known| known != *name));
    let names = staged.into_iter().flatten().filter(|_| before.is_none()).chain(learned(now).filter(is_new));
    let mut lines = String::new();
    for name in names.map(fold) {
        if !lines.contains(&name) {
            lines = lines + &name + "\n";
        }
    }
    Some(lines).filter(|lines| !lines.is_empty())
}

/// A bit for each run of four bytes, as hex. A text's signature has all the bits of any part's.
fn signature(text: &str) -> String {
    let mut bits = [0_u8; SIGNATURE_BITS as usize / 8];
    for run in text.as_bytes().array_windows() {
        let bit = u32::from_le_bytes(*run).wrapping_mul(0x9e37_79b1) >> (32 - SIGNATURE_BITS.ilog2());
        bits[bit as usize / 8] |= 1 << (bit % 8);
    }
    hex::encode(bits)
}

#[derive(Default)]
struct Block<'a> {
    keys: Vec<String>,
    tenants: Vec<&'a str>,
    names: Vec<String>,
    bytes: usize,
}

impl Store {
    /// The `size` best matches: those that have `text` as a whole name, and then the newest that have it as a part.
    pub(crate) async fn search(
        &self,
        tenants: Option<Vec<&str>>,
        text: &str,
        size: usize,
    ) -> Result<Vec<Listed>, Error> {
        let (part, size) = (fold(text), size as i32);
        if part.is_empty() {
            return Ok(Vec::new());
        }
        let mask = signature(&part);
        let params = [
            param(&tenants, Type::TEXT_ARRAY),
            param(&text, Type::TEXT),
            param(&part, Type::TEXT),
            param(&mask, Type::TEXT),
            param(&size, Type::INT4),
        ];
        Ok(self
            .db
            .query("select * from @.search($1, $2, $3, $4, $5)", &params)
            .await?
            .iter()
            .map(Listed::of)
            .collect())
    }

    /// Packs the head of the queue of names into blocks, and returns whether there may be more to pack.
    pub(crate) async fn pack_names(&self) -> Result<bool, Error> {
        let params = [param(&QUEUED.0, Type::INT4), param(&QUEUED.1, Type::INT4)];
        let rows = self.db.query("select * from @.queued_names($1, $2)", &params).await?;
        let mut by_operation = BTreeMap::<(&str, Uuid), String>::new();
        for row in &rows {
            by_operation.entry((row.get("tenant"), row.get("key"))).or_default().push_str(row.get("names"));
        }
        let mut blocks = Vec::<Block<'_>>::new();
        for ((tenant, key), names) in by_operation {
            let mut block = blocks.pop_if(|block| block.bytes < BLOCK_BYTES).unwrap_or_default();
            block.bytes += names.len();
            block.keys.push(key.simple().to_string());
            block.tenants.push(tenant);
            block.names.push(names);
            blocks.push(block);
        }
        if blocks.is_empty() {
            return Ok(false);
        }
        let ids = Vec::from_iter(rows.iter().map(|row| row.get("id")).collect::<BTreeSet<i64>>());
        let blocks = records(blocks.iter().collect(), |block: &Block<'_>, row| {
            let names = block.names.join("\t");
            row.put(block.tenants.first()).put(block.tenants.last()).put(signature(&names));
            row.put(block.keys.join("\t")).put(block.tenants.join("\t")).put(names);
        });
        let params = [param(&ids, Type::INT8_ARRAY), (&*blocks as _, Type::UNKNOWN)];
        self.db.query("select @.pack_names($1, $2)", &params).await?;
        Ok(rows.len() >= QUEUED.1 as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_signature_never_rules_out_a_part_of_its_text(before in ".{0,9}", part in ".{0,9}", after in ".{0,9}") {
            let [whole, part] = [format!("{before}{part}{after}"), part].map(|it| hex::decode(signature(&it)).unwrap());
            assert!(whole.iter().zip(part).all(|(whole, part)| whole & part == part));
        }
    }

    #[test]
    fn the_signature_is_the_one_that_stored_blocks_have() {
        let bits = hex::decode(signature("abcd")).unwrap();
        assert_eq!(bits.iter().enumerate().find(|(_, byte)| **byte != 0), Some((396, &2)));
    }
}
