//! Looking for the faults of a large document a part at a time.
//!
//! The validator collects every fault before it yields the first, and half a million of them take a gigabyte.

use serde_json::Value;

use crate::Violation;

/// The most values that are validated with an eye on every fault.
const MAX_VALUES: usize = 10_000;
/// How many items of each long list a part has.
const WINDOW: usize = 32;
/// The most values that are copied in all, before the search is given up.
const MAX_EFFORT: usize = 4_000_000;
/// So much of a string counts as one value's effort.
const BYTES_PER_VALUE: usize = 1024;

/// The faults of an invalid document, or else of the first part of it in which `faults` finds any.
pub(crate) fn first_faults(document: &Value, faults: impl Fn(&Value) -> Vec<Violation>) -> Vec<Violation> {
    if count(document) <= MAX_VALUES {
        return faults(document);
    }
    let mut effort = 0;
    for start in (0..).step_by(WINDOW) {
        let mut part = Part { start, values: 0, text: 0, has_more: false };
        let Some(copy) = part.of(document) else { break };
        let mut found = faults(&copy);
        if !found.is_empty() {
            found.iter_mut().for_each(|fault| fault.pointer = part.in_whole(document, &fault.pointer));
            return found;
        }
        effort += part.values + part.text / BYTES_PER_VALUE;
        if !part.has_more || effort > MAX_EFFORT {
            break;
        }
    }
    let hint = "breaks its schema, and is too large to say where: a list may be too long, or repeat an item";
    vec![Violation::new("", hint)]
}

fn count(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count).sum(),
        Value::Object(members) => members.values().map(count).sum(),
        _ => 0,
    }
}

/// A document with each long list cut to the items from `start`, or to its last ones.
struct Part {
    start: usize,
    values: usize,
    text: usize,
    has_more: bool,
}

impl Part {
    fn first_item(&self, items: &[Value]) -> usize {
        self.start.min(items.len().saturating_sub(WINDOW))
    }

    fn of(&mut self, value: &Value) -> Option<Value> {
        self.values += 1;
        match value {
            _ if self.values > MAX_VALUES => None,
            Value::Array(items) => {
                self.has_more |= items.len() > self.start + WINDOW;
                items[self.first_item(items)..].iter().take(WINDOW).map(|item| self.of(item)).collect()
            }
            Value::Object(members) => {
                self.text += members.keys().map(String::len).sum::<usize>();
                members.iter().map(|(name, member)| Some((name.clone(), self.of(member)?))).collect()
            }
            leaf => {
                self.text += leaf.as_str().map_or(0, str::len);
                Some(leaf.clone())
            }
        }
    }

    /// Where a pointer into this part leads in the whole document.
    fn in_whole(&self, mut value: &Value, pointer: &str) -> String {
        let steps = pointer.split('/').skip(1).map(|step| {
            let step = match (value, step.parse::<usize>()) {
                (Value::Array(items), Ok(index)) => format!("/{}", self.first_item(items) + index),
                _ => format!("/{step}"),
            };
            value = value.pointer(&step).unwrap_or(&Value::Null);
            step
        });
        steps.collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::Release;

    #[test]
    fn one_bad_item_deep_in_a_long_list_is_found_at_its_own_index() {
        let member = |n: usize| json!({"external_id": n.to_string(), "hashed_email": "a".repeat(64)});
        let mut request = json!({
            "idempotency_key": "0123456789abcdef", "account": {"account_id": "acct-1"},
            "audiences": [{"audience_id": "a", "add": (0..5000).map(member).collect::<Vec<_>>()}],
        });
        let tool = Release::default().tool("sync_audiences").unwrap();
        tool.check_request(&request).unwrap();
        for index in [4999, 1234, 0] {
            request["audiences"][0]["add"][index]["hashed_email"] = json!(7);
            let faults = tool.check_request(&request).unwrap_err();
            assert_eq!(faults[0].pointer, format!("/audiences/0/add/{index}/hashed_email"));
        }
    }
}
