//! Strict JSON bodies, read through their structs. A fault is reported at its pointer, and quotes no value,
//! which may be a secret.

use adcp_ledger_core::{Error, NewOperation};
use adcp_ledger_protocol::{Violation, json};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

const MAX_FAULTS: usize = 20;
const MAX_NAME_CHARS: usize = 100;

/// The body of a route that takes none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NoMembers {}

/// Parses JSON strictly, after any byte-order mark. No bytes at all are `{}`.
pub fn parse_json(bytes: &[u8]) -> Result<Value, Error> {
    strict(bytes).map_err(|why| Error::invalid("", why))
}

/// Reads the body of `PUT /v1/operations/{id}`.
///
/// ```
/// let error = adcp_ledger_api::parse_operation(br#"{"seller": "daily-news", "request": {}}"#).err().unwrap();
/// assert_eq!(adcp_ledger_api::Problem::from(error).errors[0].pointer, "/natural_key");
/// ```
pub fn parse_operation(bytes: &[u8]) -> Result<NewOperation, Error> {
    operation_from_value(parse_json(bytes)?)
}

/// The same, from JSON that has been parsed. The request is moved, not copied.
pub fn operation_from_value(mut value: Value) -> Result<NewOperation, Error> {
    let request = match value.get_mut("request") {
        Some(Value::Null) => return Err(Error::invalid("/request", "is required")),
        Some(request) => request.take(),
        None => Value::Null,
    };
    let mut new: NewOperation = from_value(value)?;
    new.request = request;
    Ok(new)
}

pub(crate) fn strict(bytes: &[u8]) -> Result<Value, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    match bytes.trim_ascii() {
        [] => Ok(Map::new().into()),
        _ => json::parse(bytes).map_err(|error| format!("is not valid JSON: {error}")),
    }
}

/// Reads an object into a struct. Serde stops at the first fault, so the member at fault is taken out and the
/// rest read again. A null where the struct takes none counts as left out.
pub(crate) fn from_value<T: DeserializeOwned>(value: Value) -> Result<T, Error> {
    let Value::Object(mut members) = value else { return Err(Error::invalid("", "must be an object")) };
    let mut faults: Vec<Violation> = Vec::new();
    while faults.len() < MAX_FAULTS {
        let error = match serde_path_to_error::deserialize(&members) {
            Ok(body) if faults.is_empty() => return Ok(body),
            Ok(_) => break,
            Err(error) => error,
        };
        let Some(Segment::Map { key }) = error.path().iter().next() else {
            // A member is missing, perhaps because it was taken out.
            let missing = fault(&error).unwrap_or_else(|| Violation::new("", "is not valid"));
            if !faults.iter().any(|earlier| earlier.pointer.split('/').nth(1) == missing.pointer.get(1..)) {
                faults.push(missing);
            }
            break;
        };
        let is_left_out = members[key].is_null() && !error.inner().to_string().starts_with("unknown field");
        if !is_left_out {
            faults.push(fault(&error).unwrap_or_else(|| expected_of::<T>(key)));
        }
        members.remove(key);
    }
    Err(Error::Invalid(faults))
}

type Refusal = serde_path_to_error::Error<serde_json::Error>;

/// Serde's standard messages, without the value that they quote.
fn fault(error: &Refusal) -> Option<Violation> {
    let mut pointer: String = error.path().iter().map(|segment| step(&name_of(segment))).collect();
    let said = error.inner().to_string();
    let starts = |kinds: &[&str]| kinds.iter().any(|kind| said.starts_with(kind));
    let message = if let Some(name) = said.strip_prefix("missing field ") {
        pointer += &step(name.trim_matches('`'));
        "is required".into()
    } else if starts(&["unknown field"]) {
        "is not a known member".into()
    } else if starts(&["invalid type", "invalid value", "invalid length", "unknown variant"]) {
        let expected = match said.rsplit_once(", expected ")?.1 {
            "f64" => "a number",
            "u32" | "u64" | "usize" => "a whole number from 0",
            whole if whole.starts_with("a nonzero") => "a whole number from 1",
            object if object.starts_with("struct ") => "an object",
            expected => expected,
        };
        format!("must be {expected}")
    } else {
        return None;
    };
    Some(Violation::new(pointer, message))
}

/// A type with a parser of its own, such as a time, may quote what it refused. Given a value of the wrong kind
/// instead, it says what it expects.
fn expected_of<T: DeserializeOwned>(name: &str) -> Violation {
    let wrong = Map::from_iter([(name.to_owned(), false.into())]);
    let refusal = serde_path_to_error::deserialize::<_, T>(&wrong).err();
    let fault = refusal.as_ref().and_then(fault).filter(|fault| fault.pointer == step(name));
    fault.unwrap_or_else(|| Violation::new(step(name), "is not valid"))
}

fn name_of(segment: &Segment) -> String {
    match segment {
        Segment::Seq { index } => index.to_string(),
        Segment::Map { key: name } | Segment::Enum { variant: name } => name.clone(),
        Segment::Unknown => String::new(),
    }
}

fn step(name: &str) -> String {
    format!("/{}", json::escape_pointer(&name.chars().take(MAX_NAME_CHARS).collect::<String>()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::problem::Problem;

    #[test]
    fn every_member_that_the_library_serializes_is_read_back() {
        let body = json!({
            "seller": "s", "natural_key": "k", "request": {"a": null}, "tool": "t", "after": "op-0",
            "send_before": "2030-01-31T12:00:00Z", "recovery_key": "r", "hold": true, "adopt": {"media_buy_id": "m"},
        });
        let saved = format!("\u{feff}{body:#}\n\n").replace('\n', "\r\n");
        assert_eq!(json!(parse_operation(saved.as_bytes()).unwrap()), body);
    }

    #[test]
    fn every_fault_is_named_by_pointer_and_no_value_is_quoted() {
        let body = json!({
            "seller": "s", "request": {}, "recovery_key": 271828, "hold": "271828, expected 271828", "a/b": null,
            "send_before": "2030-01-31T271828", "adopt": {"media_buy_id": 271828},
        });
        let problem = Problem::from(operation_from_value(body).err().unwrap());
        let pointers: Vec<_> = problem.errors.iter().map(|fault| &fault.pointer).collect();
        assert_eq!(
            pointers,
            ["/a~1b", "/adopt/media_buy_id", "/hold", "/recovery_key", "/send_before", "/natural_key"]
        );
        assert!(!problem.detail.contains("271828"), "{}", problem.detail);
        assert!(problem.errors[4].message.contains("timestamp"), "{}", problem.detail);
    }

    #[test]
    fn null_counts_as_left_out() {
        let body =
            |seller| json!({"seller": seller, "natural_key": "k", "request": {}, "hold": null, "tool": null});
        assert!(!operation_from_value(body(json!("s"))).unwrap().hold);
        let refusal = |seller| operation_from_value(body(seller)).err().unwrap().to_string();
        assert_eq!(refusal(Value::Null), "invalid: /seller: is required");
        assert_eq!(refusal(json!(1)), "invalid: /seller: must be a string");
    }
}
