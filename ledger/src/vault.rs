//! Sealing: AES-256-GCM under a rotatable ledger key, bound to the row and column that holds it.
//!
//! A sealed value is a format byte, four bytes that name the key, a random nonce, and the
//! ciphertext of the LZ4-compressed value.

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
};
use base64::{Engine, prelude::BASE64_STANDARD};

use crate::Error;

const FORMAT: u8 = 1;
const PREFIX_LEN: usize = 5;
const HEADER_LEN: usize = PREFIX_LEN + NONCE_LEN;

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

/// A secret for one purpose, from which the parent cannot be recovered.
pub(crate) fn derive(parent: &[u8], purpose: &[u8]) -> [u8; 32] {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, parent), purpose);
    std::array::from_fn(|index| tag.as_ref()[index])
}

/// The ledger keys. The first seals, and all open.
pub(crate) struct Vault {
    keys: Vec<([u8; PREFIX_LEN], LessSafeKey)>,
    seeds: [u8; 32],
}

impl Vault {
    pub(crate) fn new(keys: &[LedgerKey]) -> Result<Self, Error> {
        let first = keys.first().ok_or_else(|| Error::Config("at least one ledger key is needed".into()))?;
        let prepare = |key: &LedgerKey| {
            let name = derive(&key.0, b"name");
            let cipher = UnboundKey::new(&AES_256_GCM, &derive(&key.0, b"seal")).expect("it is 32 bytes");
            ([FORMAT, name[0], name[1], name[2], name[3]], LessSafeKey::new(cipher))
        };
        Ok(Self { keys: keys.iter().map(prepare).collect(), seeds: derive(&first.0, b"seeds") })
    }

    /// The seed of one operation's secrets.
    pub(crate) fn seed(&self, row: &[u8]) -> [u8; 32] {
        derive(&self.seeds, row)
    }

    /// How every value sealed under the first key begins.
    pub(crate) fn current_prefix(&self) -> &[u8] {
        &self.keys[0].0
    }

    /// How the values that can be opened begin.
    pub(crate) fn prefixes(&self) -> Vec<&[u8]> {
        self.keys.iter().map(|(prefix, _)| &prefix[..]).collect()
    }

    pub(crate) fn seal(&self, row: &[u8], column: &str, value: &[u8]) -> Vec<u8> {
        let (prefix, key) = &self.keys[0];
        let nonce: [u8; NONCE_LEN] = rand::random();
        let mut body = lz4_flex::block::compress_prepend_size(value);
        let tag = key
            .seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), place(row, column), &mut body)
            .expect("a value is far below the cipher's limit");
        [prefix, &nonce[..], &body, tag.as_ref()].concat()
    }

    pub(crate) fn open(&self, row: &[u8], column: &str, sealed: &[u8]) -> Result<Vec<u8>, Error> {
        let damaged =
            || Error::Unreadable(format!("the sealed {column} is damaged, or belongs to another row"));
        let (header, body) = sealed.split_at_checked(HEADER_LEN).ok_or_else(damaged)?;
        let Some((_, key)) = self.keys.iter().find(|(prefix, _)| header.starts_with(prefix)) else {
            return Err(Error::Unreadable(format!(
                "the {column} is sealed under a ledger key that is not configured"
            )));
        };
        let nonce = Nonce::try_assume_unique_for_key(&header[PREFIX_LEN..]).map_err(|_| damaged())?;
        let mut body = body.to_vec();
        let compressed = key.open_in_place(nonce, place(row, column), &mut body).map_err(|_| damaged())?;
        lz4_flex::block::decompress_size_prepended(compressed).map_err(|_| damaged())
    }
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
}
