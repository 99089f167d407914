//! Strict parsing and the RFC 8785 canonical form.
//!
//! Two parsers that disagree about a duplicate key can disagree about what was bought, so every
//! outside document goes through [`parse`].

use std::{fmt, sync::LazyLock};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value, map::Entry};
use sha2::{Digest, Sha256};

pub use crate::weight::weight;

/// The deepest nesting of arrays and objects that [`parse`] accepts.
pub const MAX_DEPTH: usize = 64;

/// The largest document that [`parse`] accepts.
pub const MAX_BYTES: usize = 32 << 20;

/// The most memory that a document may take once parsed, by its [`weight`]: about 280,000 small objects.
pub const MAX_WEIGHT: usize = 192 << 20;

/// No document this short can reach [`MAX_WEIGHT`].
const SURELY_LIGHT_BYTES: usize = 1 << 20;

/// The largest integer that every JSON implementation carries exactly.
pub const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

const TYPICAL_BYTES: usize = 4096;

/// They do not if any crate in the host's build turns on serde_json's `preserve_order`.
static MAPS_SORT_THEIR_KEYS: LazyLock<bool> =
    LazyLock::new(|| Map::from_iter(["b", "a"].map(|key| (key.into(), Value::Null))).keys().is_sorted());

/// Why a document was refused. The text names a position and never quotes a value.
#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    /// Larger than [`MAX_BYTES`].
    #[error("the document is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    /// Heavier than [`MAX_WEIGHT`].
    #[error("the document holds too many objects and values to work on at once")]
    TooHeavy,
    /// Not JSON, nested too deeply, or holding a key twice.
    #[error(transparent)]
    Malformed(#[from] serde_json::Error),
}

/// Parses JSON, refusing duplicate keys and documents past [`MAX_DEPTH`], [`MAX_BYTES`] or [`MAX_WEIGHT`].
pub fn parse(bytes: &[u8]) -> Result<Value, JsonError> {
    if bytes.len() > MAX_BYTES {
        return Err(JsonError::TooLarge);
    }
    if bytes.len() > SURELY_LIGHT_BYTES && weight(bytes) > MAX_WEIGHT {
        return Err(JsonError::TooHeavy);
    }
    let strict = Strict { depth: 0 };
    // Checking UTF-8 once up front is much cheaper than checking it string by string.
    let text = std::str::from_utf8(bytes).map_err(<serde_json::Error as de::Error>::custom)?;
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let value = strict.deserialize(&mut deserializer)?;
    deserializer.end()?;
    Ok(value)
}

/// The RFC 8785 form of a value.
pub fn canonical(value: &Value) -> Vec<u8> {
    let mut out = Vec::with_capacity(TYPICAL_BYTES);
    write_canonical(value, &mut out);
    out
}

/// SHA-256 of the canonical form.
pub fn digest(value: &Value) -> [u8; 32] {
    Sha256::digest(canonical(value)).into()
}

/// The canonical form of an object given as borrowed members, which spares a copy of each value.
pub fn canonical_object<'a>(members: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Vec<u8> {
    let mut members: Vec<_> = members.into_iter().collect();
    members.sort_by(|a, b| a.0.encode_utf16().cmp(b.0.encode_utf16()));
    let mut out = Vec::with_capacity(TYPICAL_BYTES);
    write_members(members.into_iter(), &mut out);
    out
}

/// The JSON pointer of the first number too large to survive a trip through a double as an integer.
pub fn find_unsafe_integer(value: &Value) -> Option<String> {
    match value {
        Value::Number(number) => (number.as_f64()?.abs() > MAX_SAFE_INTEGER as f64).then(String::new),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("/{index}{}", find_unsafe_integer(item)?))),
        Value::Object(members) => members.iter().find_map(|(key, member)| {
            let rest = find_unsafe_integer(member)?;
            Some(format!("/{}{rest}", escape_pointer(key)))
        }),
        _ => None,
    }
}

/// A key as one step of a JSON pointer.
pub fn escape_pointer(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

/// A whole number however it was written: A2A sellers return `3` as `3.0`.
pub fn whole_number(value: &Value) -> Option<u64> {
    value
        .as_f64()
        .filter(|n| n.fract() == 0.0 && (0.0..=MAX_SAFE_INTEGER as f64).contains(n))
        .map(|n| n as u64)
}

fn write_canonical(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.extend_from_slice(b"null"),
        Value::Bool(true) => out.extend_from_slice(b"true"),
        Value::Bool(false) => out.extend_from_slice(b"false"),
        Value::Number(number) => {
            let number = number.as_f64().unwrap_or_default();
            out.extend_from_slice(ryu_js::Buffer::new().format_finite(number).as_bytes());
        }
        Value::String(text) => write_string(text, out),
        Value::Array(items) => {
            out.push(b'[');
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    out.push(b',');
                }
                write_canonical(item, out);
            }
            out.push(b']');
        }
        Value::Object(object) => {
            let members = object.iter().map(|(key, member)| (key.as_str(), member));
            // Byte order is UTF-16 order for ASCII keys, so the map is nearly always sorted already.
            if *MAPS_SORT_THEIR_KEYS && object.keys().all(|key| key.is_ascii()) {
                write_members(members, out);
            } else {
                out.extend_from_slice(&canonical_object(members));
            }
        }
    }
}

fn write_members<'a>(members: impl Iterator<Item = (&'a str, &'a Value)>, out: &mut Vec<u8>) {
    out.push(b'{');
    for (index, (key, member)) in members.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_string(key, out);
        out.push(b':');
        write_canonical(member, out);
    }
    out.push(b'}');
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    // Without an early exit the test compiles to vector instructions, and nearly every string passes it.
    if !text.bytes().fold(false, |found, byte| found | (byte < 0x20) | (byte == b'"') | (byte == b'\\')) {
        out.reserve(text.len() + 2);
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        return out.push(b'"');
    }
    serde_json::to_writer(out, text).expect("a string always serializes into a vector");
}

#[derive(Clone, Copy)]
struct Strict {
    depth: usize,
}

impl Strict {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format_args!("nested deeper than {MAX_DEPTH} levels")));
        }
        Ok(Self { depth: self.depth + 1 })
    }
}

impl<'de> DeserializeSeed<'de> for Strict {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Strict {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        Number::from_f64(value).map(Value::Number).ok_or_else(|| E::custom("number out of range"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(inner)? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let mut members = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            match members.entry(key) {
                Entry::Vacant(slot) => slot.insert(access.next_value_seed(inner)?),
                Entry::Occupied(_) => return Err(de::Error::custom("duplicate key")),
            };
        }
        Ok(Value::Object(members))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_duplicate_key_is_refused_at_any_depth_and_in_any_spelling() {
        for text in [r#"{"a":1,"a":1}"#, r#"[{"b":{"a":1,"\u0061":2}}]"#] {
            assert!(parse(text.as_bytes()).unwrap_err().to_string().starts_with("duplicate key"), "{text}");
        }
    }

    #[test]
    fn nesting_is_accepted_up_to_the_limit() {
        let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        assert!(parse(nested(MAX_DEPTH).as_bytes()).is_ok());
        assert!(parse(nested(MAX_DEPTH + 1).as_bytes()).unwrap_err().to_string().contains("nested deeper"));
    }

    #[test]
    fn one_number_has_one_form_and_null_is_not_absence() {
        assert_eq!(canonical(&json!({"b": 1.0, "a": -0.0, "c": 1e21})), br#"{"a":0,"b":1,"c":1e+21}"#);
        assert_ne!(digest(&json!({"a": null})), digest(&json!({})));
    }

    #[test]
    fn an_integer_that_a_double_would_round_is_located() {
        let value = parse(br#"{"a/b": [9007199254740991, 123456789012345678901234567890]}"#).unwrap();
        assert_eq!(find_unsafe_integer(&value).as_deref(), Some("/a~1b/1"));
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<i32>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            any::<String>().prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 32, 6, |inner| {
            let key = "[a\u{0}\u{ffee}\u{1f600}\"]{0,3}";
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..6).prop_map(Value::from),
                prop::collection::btree_map(key, inner, 0..6).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8785), failure_persistence: None, ..Default::default() })]

        #[test]
        fn canonical_form_agrees_with_an_independent_implementation(value in any_json()) {
            let ours = canonical(&value);
            prop_assert_eq!(&ours, &serde_json_canonicalizer::to_vec(&value).unwrap());
            prop_assert_eq!(&canonical(&parse(&ours).unwrap()), &ours);
        }
    }
}
