//! Judges a result strictly by what it commits, and leniently by the rest.

use serde_json::Value;

use super::mend::{Blemish, drop_nulls};
use crate::{Tool, Violation};

/// Members that commit nothing, whatever is in them.
const ADVISORY: [&str; 8] = [
    "account",
    "available_actions",
    "creative_deadline",
    "ext",
    "message",
    "planned_delivery",
    "valid_actions",
    "warnings",
];
/// Words in the name of a member that may bear on what was committed, or on whether it was.
const COMMITTING: [&str; 33] = [
    "action",
    "amount",
    "approval",
    "approved",
    "bid",
    "bindings",
    "budget",
    "canceled",
    "confirmed",
    "context",
    "cost",
    "currency",
    "dry",
    "error",
    "errors",
    "id",
    "ids",
    "implementation",
    "outcome",
    "paused",
    "pending",
    "price",
    "rate",
    "reason",
    "rejected",
    "review",
    "revision",
    "sandbox",
    "spend",
    "state",
    "status",
    "success",
    "time",
];
/// Each round removes every blemish in sight, which may show others behind it.
const MAX_ROUNDS: usize = 6;
const MAX_BLEMISHES: usize = 10_000;

/// Whether `result`, without its envelope, is a valid response of `tool` once members that commit
/// nothing are set aside. If so they are taken out of it, and if not it is left as it was.
pub fn conform(tool: &Tool, result: &mut Value) -> Result<Vec<Blemish>, Vec<Violation>> {
    if check(tool, result).is_empty() {
        return Ok(Vec::new());
    }
    let mut mended = result.clone();
    let nulls = drop_nulls(&mut mended);
    let mut blemishes = Vec::from_iter((nulls > 0).then_some(Blemish::Nulls(nulls)));
    // What cannot be taken out is filled in for the check alone, so that nothing invented is published.
    let mut checked = mended.clone();
    let mut violations = Vec::new();
    for _ in 0..MAX_ROUNDS {
        violations = check(tool, &mut checked);
        if violations.is_empty() {
            *result = mended;
            return Ok(blemishes);
        }
        let mut spare = Vec::new();
        let known = blemishes.len();
        violations.retain(|Violation { pointer, .. }| {
            let is_excused = excuse(&mut checked, pointer) || {
                let member = spare_member(&checked, pointer);
                member.map(|member| spare.push(member.to_owned())).is_some()
            };
            blemishes.extend(is_excused.then(|| Blemish::Invalid(pointer.clone())));
            !is_excused
        });
        if blemishes.len() == known {
            break;
        }
        // From the end of each list, so that the other indexes hold.
        spare.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
        spare.dedup();
        for pointer in &spare {
            remove(&mut checked, pointer);
            remove(&mut mended, pointer);
        }
    }
    violations.truncate(20);
    Err(violations)
}

/// Some schemas demand the envelope's `status`, and some forbid it.
fn check(tool: &Tool, result: &mut Value) -> Vec<Violation> {
    let toggle = |result: &mut Value| {
        if let Some(members) = result.as_object_mut()
            && members.remove("status").is_none()
        {
            members.insert("status".into(), "completed".into());
        }
    };
    let violations = tool.response_violations(result, MAX_BLEMISHES);
    if violations.is_empty() || result.get("status").is_some_and(|status| status != "completed") {
        return violations;
    }
    toggle(result);
    let others = tool.response_violations(result, MAX_BLEMISHES);
    toggle(result);
    if others.len() < violations.len() { others } else { violations }
}

/// Fills in a missing list of actions, or the zone of the time at which a buy was confirmed.
fn excuse(result: &mut Value, pointer: &str) -> bool {
    let Some(members) = result.as_object_mut() else { return false };
    let name = pointer.trim_start_matches('/');
    let stand_in = match (name, members.get(name)) {
        ("available_actions", None) => Value::Array(Vec::new()),
        ("confirmed_at", Some(Value::String(at))) if at.parse::<jiff::civil::DateTime>().is_ok() => {
            "2000-01-01T00:00:00Z".into()
        }
        _ => return false,
    };
    members.insert(name.into(), stand_in);
    true
}

/// The member or item whose removal would end a violation at `pointer` and hide no commitment.
fn spare_member<'a>(result: &Value, pointer: &'a str) -> Option<&'a str> {
    let ends = pointer.match_indices('/').skip(1).map(|(at, _)| at).chain([pointer.len()]);
    let paths: Vec<_> = ends.map(|end| (&pointer[..end], name_of(&pointer[..end]))).collect();
    if let Some(at) = paths.iter().position(|(_, name)| ADVISORY.contains(name)) {
        let is_list = result.pointer(paths[at].0)?.is_array();
        return Some(paths.get(at + 1).filter(|_| is_list).unwrap_or(&paths[at]).0);
    }
    let is_member = |(path, _): &&(&str, &str)| {
        let parent = result.pointer(&path[..path.rfind('/').unwrap_or_default()]);
        result.pointer(path).is_some() && parent.is_some_and(Value::is_object)
    };
    let (path, name) = paths.iter().rev().find(is_member)?;
    let value = result.pointer(path)?;
    let is_flourish = *name == "success" && *value == true;
    let is_inside_an_error = paths.iter().any(|(_, name)| *name == "errors");
    let commits = is_committing(name) || is_committing(name_of(pointer)) || holds_commitment(value);
    (!path.is_empty() && (is_flourish || !(commits || is_inside_an_error))).then_some(path)
}

fn name_of(pointer: &str) -> &str {
    pointer.rsplit('/').next().unwrap_or_default()
}

/// A name in another style than the protocol's cannot be judged by its words.
fn is_committing(name: &str) -> bool {
    name.contains(|it: char| it.is_uppercase() || it == '-')
        || name.split('_').any(|it| COMMITTING.contains(&it))
}

fn holds_commitment(value: &Value) -> bool {
    match value {
        Value::Object(members) => {
            members.iter().any(|(name, it)| is_committing(name) || holds_commitment(it))
        }
        Value::Array(items) => items.iter().any(holds_commitment),
        _ => false,
    }
}

fn remove(result: &mut Value, pointer: &str) {
    let Some((parent, name)) = pointer.rsplit_once('/') else { return };
    match (result.pointer_mut(parent), name.parse::<usize>()) {
        (Some(Value::Array(items)), Ok(index)) if index < items.len() => drop(items.remove(index)),
        (Some(Value::Object(members)), _) => {
            drop(members.remove(&name.replace("~1", "/").replace("~0", "~")))
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Release;

    fn bought() -> Value {
        json!({
            "media_buy_id": "b1",
            "confirmed_at": "2027-01-04T12:00:00Z",
            "revision": 1,
            "packages": [{"package_id": "p1", "budget": 500}],
            "valid_actions": ["pause"],
        })
    }

    fn conformed(tool: &str, mut result: Value) -> Result<Value, String> {
        let before = result.clone();
        match conform(Release::V3_2.tool(tool).unwrap(), &mut result) {
            Ok(_) => Ok(result),
            Err(violations) => {
                assert_eq!(result, before);
                Err(violations[0].pointer.clone())
            }
        }
    }

    #[test]
    fn what_commits_nothing_is_taken_out() {
        let mut result = bought();
        result["packages"][0]["pacing"] = json!("brisk");
        result["packages"][0]["targeting_overlay"] = Value::Null;
        result["creative_deadline"] = json!("soon");
        result["valid_actions"] = json!(["dance", "pause", "sing"]);
        assert_eq!(conformed("create_media_buy", result), Ok(bought()));

        let changed = json!({"status": "completed", "media_buy_id": "b1", "revision": 2});
        let mut result = changed.clone();
        (result["success"], result["served_by"]) = (json!(true), json!("east"));
        assert_eq!(conformed("control_media_buy", result), Ok(changed));
    }

    #[test]
    fn a_time_without_a_zone_is_published_as_it_came() {
        let mut result = bought();
        result["confirmed_at"] = json!("2027-01-04T12:00:00.5");
        assert_eq!(conformed("create_media_buy", result.clone()), Ok(result));
    }

    #[test]
    fn an_id_an_amount_or_a_status_is_never_set_aside() {
        for (pointer, wrong) in [
            ("/packages/0/budget", json!("lots")),
            ("/packages/0/package_id", Value::Null),
            ("/media_buy_id", json!(7)),
            ("/confirmed_at", json!("later")),
            ("/revision", json!(0)),
        ] {
            let mut result = bought();
            result["creative_deadline"] = json!("soon");
            *result.pointer_mut(pointer).unwrap() = wrong;
            assert_eq!(conformed("create_media_buy", result), Err(pointer.into()));
        }
        for (name, value) in
            [("approval", json!("pending")), ("success", json!(false)), ("needsReview", json!(1))]
        {
            let result = json!({"status": "completed", "media_buy_id": "b1", "revision": 2, name: value});
            assert_eq!(conformed("control_media_buy", result), Err(format!("/{name}")));
        }
    }

    #[test]
    fn a_long_list_with_a_blemish_in_each_item_is_mended_whole() {
        let creative = |n: usize| json!({"creative_id": n.to_string(), "action": "created"});
        let mut result = json!({"creatives": Vec::from_iter((0..300).map(creative))});
        let clean = result.clone();
        for item in result["creatives"].as_array_mut().unwrap() {
            (item["preview_url"], item["platform_id"]) = (json!("not a URL"), Value::Null);
        }
        assert_eq!(conformed("sync_creatives", result), Ok(clean));
    }
}
