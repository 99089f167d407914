//! Takes the blemishes off a payload.

use std::fmt;

use serde_json::{Map, Value};

use crate::{Release, TaskStatus};

/// The members under which sellers nest a whole payload.
const WRAPPERS: [&str; 4] = ["data", "response", "payload", "result"];
/// What may stand beside a wrapper. Any other member shows that the object is the payload itself.
const BESIDE_A_WRAPPER: [&str; 13] = [
    "adcp_error",
    "adcp_major_version",
    "adcp_version",
    "context",
    "context_id",
    "error",
    "errors",
    "message",
    "replayed",
    "status",
    "success",
    "task_id",
    "timestamp",
];
/// Members whose null says "not yet", which is not the same as saying nothing.
const MEANINGFUL_NULLS: [&str; 2] = ["confirmed_at", "implementation_date"];
/// Members whose content is the buyer's, a vendor's or another tool's.
const OPAQUE: [&str; 5] = ["context", "ext", "details", "result", "response_data"];

/// A departure from the protocol that was set aside. Its text quotes no value.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Blemish {
    /// The payload sat under this member.
    Wrapped(&'static str),
    /// This many absent members were written as null.
    Nulls(usize),
    /// The member at this pointer broke the schema, and commits nothing.
    Invalid(String),
}

impl fmt::Display for Blemish {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wrapped(member) => write!(formatter, "the payload sat under `{member}`"),
            Self::Nulls(1) => write!(formatter, "an absent member was null"),
            Self::Nulls(count) => write!(formatter, "{count} absent members were null"),
            Self::Invalid(pointer) => write!(formatter, "{pointer:?} was not valid"),
        }
    }
}

/// Mends a response of `tool` in place, and lists what it mended. Inside a write's result a null can
/// be part of the commitment, so those are left to [`conform`](super::conform).
pub fn mend(tool: &str, payload: &mut Value) -> Vec<Blemish> {
    let Value::Object(members) = payload else { return Vec::new() };
    let mut nulls = drop_own_nulls(members);
    let wrapper = unwrap(tool, members);
    nulls += match Release::default().tool(tool) {
        Some(_) => drop_own_nulls(members),
        None => drop_nulls(payload),
    };
    wrapper.map(Blemish::Wrapped).into_iter().chain((nulls > 0).then_some(Blemish::Nulls(nulls))).collect()
}

pub(super) fn drop_nulls(value: &mut Value) -> usize {
    match value {
        Value::Array(items) => items.iter_mut().map(drop_nulls).sum(),
        Value::Object(members) => {
            let own = drop_own_nulls(members);
            let inner = members.iter_mut().filter(|(name, _)| !OPAQUE.contains(&name.as_str()));
            own + inner.map(|(_, value)| drop_nulls(value)).sum::<usize>()
        }
        _ => 0,
    }
}

fn drop_own_nulls(members: &mut Map<String, Value>) -> usize {
    let before = members.len();
    members.retain(|name, value| !value.is_null() || MEANINGFUL_NULLS.contains(&name.as_str()));
    before - members.len()
}

/// Lifts the payload out of one wrapper. What the outside says against success is kept.
fn unwrap(tool: &str, outer: &mut Map<String, Value>) -> Option<&'static str> {
    let mut others = outer.iter().filter(|(name, _)| !BESIDE_A_WRAPPER.contains(&name.as_str()));
    let (Some((name, Value::Object(_))), None) = (others.next(), others.next()) else { return None };
    let wrapper = WRAPPERS.into_iter().find(|wrapper| wrapper == name)?;
    let is_its_own = match Release::default().tool(tool) {
        Some(tool) => tool.returns(wrapper),
        None => wrapper == "result" && outer.contains_key("task_id"),
    };
    if is_its_own {
        return None;
    }
    let Some(Value::Object(mut inner)) = outer.remove(wrapper) else { return None };
    let status_of = |members: &Map<String, Value>| TaskStatus::parse(members.get("status")?.as_str()?);
    inner.retain(|name, value| name != "status" || !value.is_null());
    let denied =
        outer.remove("success") == Some(false.into()) || outer.get("status") == Some(&"error".into());
    let outside = if denied { Some(TaskStatus::Failed) } else { status_of(outer) };
    outer.remove("status");
    let status = match (outside, status_of(&inner)) {
        (None, _) => None,
        (Some(TaskStatus::Completed), _) if inner.contains_key("status") => None,
        (Some(outside), Some(inside)) if outside != inside => Some(TaskStatus::Unknown),
        (outside, _) => outside,
    };
    inner.extend(status.map(|status| ("status".into(), status.as_str().into())));
    if let (Some(Value::Array(outside)), Some(Value::Array(inside))) =
        (outer.get_mut("errors"), inner.get_mut("errors"))
    {
        inside.append(outside);
    }
    inner.retain(|name, value| !value.is_null() || !outer.contains_key(name));
    outer.extend(inner);
    Some(wrapper)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn mended(tool: &str, mut payload: Value) -> Value {
        mend(tool, &mut payload);
        payload
    }

    #[test]
    fn a_null_is_dropped_unless_it_means_something_or_is_not_the_sellers() {
        let mut payload =
            json!({"a": null, "list": [{"b": null}, null], "confirmed_at": null, "context": {"c": null}});
        assert_eq!(mend("get_media_buys", &mut payload), [Blemish::Nulls(2)]);
        assert_eq!(payload, json!({"list": [{}, null], "confirmed_at": null, "context": {"c": null}}));
    }

    #[test]
    fn one_wrapper_comes_off_and_no_more() {
        let buy = json!({"media_buy_id": "b1"});
        assert_eq!(mended("buy_products", json!({"success": true, "data": buy})), buy);
        assert_eq!(mended("buy_products", json!({"data": {"data": buy}})), json!({"data": buy}));
        for own in [json!({"task_id": "t", "result": buy}), json!({"data": buy, "media_buys": []})] {
            assert_eq!(mended("get_task_status", own.clone()), own);
        }
    }

    #[test]
    fn what_the_outside_says_against_success_is_kept() {
        let status = |outside: Value, inside: &str| {
            let mut payload = outside;
            payload["data"] = json!({"status": inside});
            mended("create_media_buy", payload)["status"].clone()
        };
        assert_eq!(status(json!({"status": "completed"}), "submitted"), "submitted");
        assert_eq!(status(json!({"status": "submitted"}), "active"), "submitted");
        assert_eq!(status(json!({"status": "failed"}), "completed"), "unknown");
        assert_eq!(status(json!({"success": false}), "completed"), "unknown");
    }
}
