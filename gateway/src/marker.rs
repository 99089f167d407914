//! Taking the ledger's marker out of what a seller says, and changing no other byte.

use std::{borrow::Cow, collections::BTreeMap};

use adcp_ledger_core::MARKER;
use adcp_ledger_protocol::budget::keeping;
use bytes::Bytes;
use memchr::memmem;
use serde::de::IgnoredAny;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

/// The result of an MCP tool call, without markers in its structured content or its text.
pub(crate) fn strip_result(result: Bytes) -> Bytes {
    if memmem::find(&result, MARKER.as_bytes()).is_none() {
        return result;
    }
    let text = String::from_utf8_lossy(&result);
    let text = strip(&text);
    let stripped = strip_texts(&text).unwrap_or_else(|| text.into_owned());
    keeping(stripped.into(), result.clone())
}

/// A text item holds its JSON escaped, so it is unescaped first.
fn strip_texts(result: &str) -> Option<String> {
    memmem::find(result.as_bytes(), MARKER.as_bytes())?;
    let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(result).ok()?;
    let mut content: Vec<Value> = serde_json::from_str(members.get("content")?.get()).ok()?;
    for item in &mut content {
        if let Some(Value::String(text)) =
            item.get_mut("text").filter(|it| it.as_str().is_some_and(has_marker))
        {
            *text = match (strip(text), members.get("structuredContent")) {
                // It is prose, or another language's notation, and says what the structured content says.
                (Cow::Borrowed(_), Some(structured)) => structured.get().into(),
                (stripped, _) => stripped.into_owned(),
            };
        }
    }
    let content = to_raw_value(&content).ok()?;
    members.insert("content".into(), &content);
    serde_json::to_string(&members).ok()
}

fn has_marker(text: &str) -> bool {
    text.contains(MARKER)
}

/// JSON text without any member that is a marker.
pub(crate) fn strip(json: &str) -> Cow<'_, str> {
    let (mut kept, mut copied) = (String::new(), 0);
    for found in memmem::find_iter(json.as_bytes(), MARKER.as_bytes()) {
        let Some(before) = json.get(copied..found).and_then(|it| it.strip_suffix('"')) else { continue };
        let Some(after) = after_marker(&json[found + MARKER.len()..]) else { continue };
        // One of the commas around the member goes with it.
        let (before, after) =
            match (before.trim_end().strip_suffix(','), after.trim_start().strip_prefix(',')) {
                (Some(before), _) => (before, after),
                (None, _) if !before.trim_end().ends_with('{') => continue,
                (None, rest) => (before, rest.unwrap_or(after)),
            };
        kept.push_str(before);
        copied = json.len() - after.len();
    }
    if copied == 0 { json.into() } else { (kept + &json[copied..]).into() }
}

/// What follows the member's value, if that names an operation. An agent's own member of this name does not.
fn after_marker(after_name: &str) -> Option<&str> {
    let value = after_name.strip_prefix('"')?.trim_start().strip_prefix(':')?;
    let mut values = serde_json::Deserializer::from_str(value).into_iter::<BTreeMap<String, IgnoredAny>>();
    values.next()?.ok()?.contains_key("operation").then(|| &value[values.byte_offset()..])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const MEMBER: &str = r#""adcp_ledger" : {"natural_key": "a\"}, adcp_ledger", "operation": "1"}"#;

    #[test]
    fn the_marker_goes_from_any_place_in_its_object_and_every_other_byte_stays() {
        for (with, without) in [
            ("{@}", "{}"),
            (r#"{@, "z": 1.50}"#, r#"{ "z": 1.50}"#),
            (r#"{"z": 123456789012345678901234567890 , @ }"#, r#"{"z": 123456789012345678901234567890  }"#),
            (r#"[{"z":"é",@,"a":2},{@}]"#, r#"[{"z":"é","a":2},{}]"#),
        ] {
            assert_eq!(strip(&with.replace('@', MEMBER)), without);
        }
    }

    #[test]
    fn what_only_looks_like_a_marker_stays() {
        let quoted = json!({"note": format!("{{{MEMBER}}}"), "x\"adcp_ledger": {"operation": 1}}).to_string();
        for json in [r#"{"adcp_ledger":{"natural_key":"mine"}}"#, r#"["a","adcp_ledger"]"#, &quoted] {
            assert_eq!(strip(json), json);
        }
    }

    #[test]
    fn a_results_text_loses_the_marker_too() {
        let response = json!({"context": {"adcp_ledger": {"operation": "1"}, "mine": 1}});
        let texts = [format!("{response:#}"), "Listed {'adcp_ledger': {'operation': '1'}}".into()];
        let content = texts.map(|text| json!({"type": "text", "text": text}));
        let result = json!({"content": content, "structuredContent": response, "_meta": {"a": 1}});
        let result: Value = serde_json::from_slice(&strip_result(result.to_string().into())).unwrap();
        let clean = json!({"context": {"mine": 1}});
        assert_eq!((&result["structuredContent"], &result["_meta"]), (&clean, &json!({"a": 1})));
        for item in result["content"].as_array().unwrap() {
            assert_eq!(serde_json::from_str::<Value>(item["text"].as_str().unwrap()).unwrap(), clean);
        }
    }
}
