//! Sealing: AES-256-GCM under a rotatable ledger key, bound to the row and column that holds it.
//!
//! A sealed value is a format byte, four bytes that name the key, a random nonce, and the
//! ciphertext of the LZ4-compressed value, whose first byte says which dictionary that took.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};

use super::vocabulary::VOCABULARY;
use crate::{Error, rules::binding::derive};

const FORMAT: u8 = 1;
const PREFIX_LEN: usize = 5;
const HEADER_LEN: usize = PREFIX_LEN + NONCE_LEN;

const ALONE: u8 = 0;
const BY_VOCABULARY: u8 = 1;
const BY_TWIN: u8 = 2;
/// Below this, a dictionary takes longer to index than its saving is worth.
const SHORT: usize = 256;
/// How far back LZ4 can refer.
const LZ4_WINDOW: usize = 64 << 10;

/// A ledger key: 32 random bytes.
#[derive(Clone)]
pub struct LedgerKey([u8; 32]);

impl LedgerKey {
    /// A new random key.
    pub fn generate() -> Self {
        Self(rand::random())
    }

    /// Reads the base64 form.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let bytes = BASE64_STANDARD.decode(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| Error::Config("a ledger key must be the base64 of 32 bytes".into()))
    }

    /// The base64 form, for a secret store.
    pub fn reveal(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }
}

impl std::fmt::Debug for LedgerKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("LedgerKey(..)")
    }
}

/// The ledger keys. The first seals, and all open.
pub(crate) struct Vault {
    keys: Vec<([u8; PREFIX_LEN], LessSafeKey)>,
    digests: [u8; 32],
}

impl Vault {
    pub(crate) fn new(keys: &[LedgerKey]) -> Result<Self, Error> {
        let first = keys.first().ok_or_else(|| Error::Config("at least one ledger key is needed".into()))?;
        let prepare = |key: &LedgerKey| {
            let name = derive(&key.0, b"name");
            let cipher = UnboundKey::new(&AES_256_GCM, &derive(&key.0, b"seal")).expect("it is 32 bytes");
            ([FORMAT, name[0], name[1], name[2], name[3]], LessSafeKey::new(cipher))
        };
        Ok(Self { keys: keys.iter().map(prepare).collect(), digests: derive(&first.0, b"digests") })
    }

    /// A digest that only holders of the first key can make.
    pub(crate) fn keyed_digest(&self, value: &[u8]) -> [u8; 32] {
        derive(&self.digests, value)
    }

    /// How every value sealed under the first key begins.
    pub(crate) fn current_prefix(&self) -> &[u8] {
        &self.keys[0].0
    }

    /// How the values that can be opened begin.
    pub(crate) fn prefixes(&self) -> Vec<&[u8]> {
        self.keys.iter().map(|(prefix, _)| &prefix[..]).collect()
    }

    /// The names by which the database knows the keys. They tell nothing of the keys themselves.
    pub(crate) fn fingerprints(&self) -> Vec<String> {
        self.prefixes().into_iter().map(hex::encode).collect()
    }

    pub(crate) fn seal(&self, row: &[u8], column: &str, value: &[u8]) -> Vec<u8> {
        self.seal_beside(row, column, value, None)
    }

    /// Seals a value that mostly repeats `twin`, at little more than the size of their difference.
    /// It then opens only beside the same bytes.
    pub(crate) fn seal_beside(&self, row: &[u8], column: &str, value: &[u8], twin: Option<&[u8]>) -> Vec<u8> {
        let (packing, dictionary) = match twin {
            Some(twin) if twin.len() <= LZ4_WINDOW => (BY_TWIN, twin),
            _ if value.len() < SHORT => (ALONE, &[][..]),
            _ => (BY_VOCABULARY, VOCABULARY.as_bytes()),
        };
        self.encrypt(row, column, &[&[packing], &compress_prepend_size_with_dict(value, dictionary)])
    }

    pub(crate) fn open(&self, row: &[u8], column: &str, sealed: &[u8]) -> Result<Vec<u8>, Error> {
        self.open_beside(row, column, sealed, None)
    }

    pub(crate) fn open_beside(
        &self,
        row: &[u8],
        column: &str,
        sealed: &[u8],
        twin: Option<&[u8]>,
    ) -> Result<Vec<u8>, Error> {
        let plain = self.decrypt(row, column, sealed)?;
        let (dictionary, block) = match (&plain[..], twin) {
            ([ALONE, block @ ..], _) => (&[][..], block),
            ([BY_VOCABULARY, block @ ..], _) => (VOCABULARY.as_bytes(), block),
            ([BY_TWIN, block @ ..], Some(twin)) => (twin, block),
            _ => return Err(damaged(column)),
        };
        decompress_size_prepended_with_dict(block, dictionary).map_err(|_| damaged(column))
    }

    /// The same value under the first key.
    pub(crate) fn reseal(&self, row: &[u8], column: &str, sealed: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self.encrypt(row, column, &[&self.decrypt(row, column, sealed)?]))
    }

    fn encrypt(&self, row: &[u8], column: &str, parts: &[&[u8]]) -> Vec<u8> {
        let ((prefix, key), nonce) = (&self.keys[0], rand::random::<[u8; NONCE_LEN]>());
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let mut sealed = Vec::with_capacity(HEADER_LEN + length + AES_256_GCM.tag_len());
        [&prefix[..], &nonce].iter().chain(parts).for_each(|part| sealed.extend_from_slice(part));
        let (nonce, body) = (Nonce::assume_unique_for_key(nonce), &mut sealed[HEADER_LEN..]);
        let tag = key.seal_in_place_separate_tag(nonce, place(row, column), body);
        sealed.extend_from_slice(tag.expect("a value is far below the cipher's limit").as_ref());
        sealed
    }

    fn decrypt(&self, row: &[u8], column: &str, sealed: &[u8]) -> Result<Vec<u8>, Error> {
        let (header, body) = sealed.split_at_checked(HEADER_LEN).ok_or_else(|| damaged(column))?;
        let Some((_, key)) = self.keys.iter().find(|(prefix, _)| header.starts_with(prefix)) else {
            return Err(Error::Unreadable(format!(
                "the {column} is sealed under a ledger key that is not configured"
            )));
        };
        let nonce = Nonce::try_assume_unique_for_key(&header[PREFIX_LEN..]).map_err(|_| damaged(column))?;
        let mut body = body.to_vec();
        let length =
            key.open_in_place(nonce, place(row, column), &mut body).map_err(|_| damaged(column))?.len();
        body.truncate(length);
        Ok(body)
    }
}

fn damaged(column: &str) -> Error {
    Error::Unreadable(format!("the sealed {column} is damaged, or belongs to another row"))
}

fn place(row: &[u8], column: &str) -> Aad<Vec<u8>> {
    Aad::from([column.as_bytes(), b"\0", row].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_in_its_own_place_and_under_a_configured_key() {
        let (old, new) = (LedgerKey::generate(), LedgerKey::generate());
        let sealed = Vault::new(std::slice::from_ref(&old)).unwrap().seal(b"row", "request", b"bank details");
        let rotated = Vault::new(&[new.clone(), old]).unwrap();
        assert_eq!(rotated.open(b"row", "request", &sealed).unwrap(), b"bank details");
        assert!(rotated.open(b"another", "request", &sealed).is_err());
        assert!(rotated.open(b"row", "result", &sealed).is_err());
        assert!(!sealed.starts_with(rotated.current_prefix()));
        let error = Vault::new(&[new]).unwrap().open(b"row", "request", &sealed).unwrap_err();
        assert!(error.to_string().contains("not configured"));
    }

    #[test]
    fn a_value_beside_its_twin_is_small_and_survives_a_reseal() {
        let (old, new) = (LedgerKey::generate(), LedgerKey::generate());
        let (before, rotated) = (Vault::new(std::slice::from_ref(&old)), Vault::new(&[new.clone(), old]));
        let (before, rotated, after) = (before.unwrap(), rotated.unwrap(), Vault::new(&[new]).unwrap());
        for length in [0, 3, 2000, LZ4_WINDOW, LZ4_WINDOW + 1] {
            let twin: Vec<_> =
                (0..length).map(|n| derive(b"noise", &(n / 32).to_be_bytes())[n % 32]).collect();
            let value = [b"before ", &twin[..], b" after"].concat();
            let sealed = before.seal_beside(b"row", "evidence", &value, Some(&twin));
            let sealed = rotated.reseal(b"row", "evidence", &sealed).unwrap();
            assert_eq!(after.open_beside(b"row", "evidence", &sealed, Some(&twin)).unwrap(), value);
            assert_eq!(after.open(b"row", "evidence", &sealed).is_ok(), length > LZ4_WINDOW);
            assert!(length > 2000 || sealed.len() < 100, "{length} bytes took {}", sealed.len());
        }
    }
}
