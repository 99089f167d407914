//! What one entry of a seller's list of media buys says: whether it is bought, whether it shows a change,
//! and the result that it amounts to.

use std::time::Duration;

use adcp_ledger_protocol::{Release, Tool, json};
use serde_json::{Map, Value, json};

use super::{
    ids::MediaBuyId,
    intent::is_instruction,
    machine::{Shown, Standing, Values},
    media_buy::{known_status, time},
};

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// How far the seller has committed to a listed buy. Older sellers do not say when they confirmed one.
pub fn standing(buy: &Value) -> Standing {
    let confirmed_at = buy.get("confirmed_at");
    let is_known_unconfirmed = confirmed_at.is_some_and(Value::is_null);
    match known_status(&buy["status"]).as_deref() {
        _ if matches!(buy["status"].as_str(), Some("pending_approval" | "requires_approval")) => {
            Standing::Unconfirmed
        }
        _ if confirmed_at.is_some_and(Value::is_string) => Standing::Bought,
        Some("active" | "completed") => Standing::Bought,
        Some("rejected") => Standing::Rejected,
        Some("canceled") if is_known_unconfirmed => Standing::Canceled,
        _ if is_known_unconfirmed => Standing::Unconfirmed,
        Some("pending_start") => {
            changed_after(buy).map_or(Standing::MayAwaitApproval, |after| Standing::Changed { after })
        }
        None => Standing::MayAwaitApproval,
        Some(_) => Standing::Bought,
    }
}

fn changed_after(buy: &Value) -> Option<Duration> {
    time(&buy["updated_at"])?.duration_since(time(&buy["created_at"])?).try_into().ok()
}

/// The proposal that a listed buy was last agreed under.
pub(crate) fn proposal_of(buy: &Value) -> Option<&str> {
    buy["accepted_proposal_id"].as_str().or(buy["accepted_proposal"]["proposal_id"].as_str())
}

/// Compares a buy with a change to it. `earlier_packages` are those that it had when the change was staged.
pub fn compare(id: MediaBuyId, request: &Value, buy: &Value, earlier_packages: Option<&[String]>) -> Shown {
    let status = known_status(&buy["status"]);
    let status = status.as_deref();
    let member = |(name, asked): (&String, &Value)| match (name.as_str(), asked.as_bool()) {
        ("paused", Some(false)) | ("proposal_terms_digest" | "io_acceptance", _) => Values::NoneAsked,
        ("paused", _) if status == Some("active") => Values::Differ,
        ("paused", _) if status == Some("paused") || buy["paused"] == true => Values::Shown,
        ("canceled", Some(true)) if status.is_some() => agree(status == Some("canceled")),
        ("total_budget", _) => same(asked.get("amount").unwrap_or(asked), amount(&buy[name])),
        ("proposal_id", _) => proposal_of(buy).map_or(Values::Unknown, |listed| agree(asked == listed)),
        ("packages", _) => all(items(asked).iter().map(|package| package_shows(package, buy))),
        ("new_packages", _) => additions_show(items(asked), buy, earlier_packages),
        _ => same(asked, &buy[name]),
    };
    let members = request.as_object().into_iter().flatten();
    let entry = |name: &str| request.as_object()?.get_key_value(name);
    let values = match entry("proposal_id") {
        // Accepting a proposal is all or nothing, so its id stands for the rest.
        Some(proposal) => member(proposal),
        None => all(members.filter(|(name, _)| is_instruction(name)).map(member)),
    };
    // A change that adds packages must not be repeated while any of them may be there.
    let may_have_added = entry("new_packages").is_some_and(|it| member(it) != Values::Differ);
    Shown {
        media_buy_id: id,
        values: if may_have_added { values.min(Values::Unknown) } else { values },
        is_running: matches!(status, Some("active" | "pending_start" | "pending_creatives"))
            && buy["paused"] != true,
        revision: json::whole_number(&buy["revision"]),
    }
}

fn all(values: impl Iterator<Item = Values>) -> Values {
    values.max().unwrap_or(Values::NoneAsked)
}

fn agree(is_same: bool) -> Values {
    if is_same { Values::Shown } else { Values::Differ }
}

/// A budget is a bare number in some places and `{amount, currency}` in others.
fn amount(budget: &Value) -> &Value {
    budget.get("amount").unwrap_or(budget)
}

/// Sellers may reorder and add to what is structured, so only plain values can be seen to differ.
fn same(asked: &Value, listed: &Value) -> Values {
    match (asked, listed) {
        (_, Value::Null) => Values::Unknown,
        (Value::Number(_), Value::Number(_)) => agree(asked.as_f64() == listed.as_f64()),
        (Value::Bool(_), Value::Bool(_)) => agree(asked == listed),
        (Value::String(_), Value::String(_)) if asked != "asap" => {
            agree(asked == listed || time(asked).is_some_and(|at| Some(at) == time(listed)))
        }
        _ if json::canonical(asked) == json::canonical(listed) => Values::Shown,
        _ => Values::Unknown,
    }
}

fn package_shows(asked: &Value, buy: &Value) -> Values {
    let listed = items(&buy["packages"]).iter().find(|it| it["package_id"] == asked["package_id"]);
    let members = asked.as_object().into_iter().flatten().filter(|(name, _)| is_instruction(name));
    listed.map_or(Values::Unknown, |listed| all(members.map(|(name, asked)| same(asked, &listed[name]))))
}

fn additions_show(asked: &[Value], buy: &Value, earlier_packages: Option<&[String]>) -> Values {
    let Some(listed) = buy["packages"].as_array() else { return Values::Unknown };
    let is_earlier =
        |it: &Value| earlier_packages.unwrap_or_default().iter().any(|id| it["package_id"] == **id);
    let could_be = |it: &Value, new: &Value| same(&new["product_id"], &it["product_id"]) != Values::Differ;
    let mut added: Vec<_> =
        listed.iter().filter(|it| !is_earlier(it) && asked.iter().any(|new| could_be(it, new))).collect();
    if added.is_empty() {
        return Values::Differ;
    }
    let mut take = |new: &Value| {
        let is_it = |it: &&Value| {
            it["product_id"] == new["product_id"] && same(&new["budget"], &it["budget"]) != Values::Differ
        };
        added.iter().position(is_it).map(|found| added.swap_remove(found)).is_some()
    };
    if earlier_packages.is_some() && asked.iter().all(&mut take) { Values::Shown } else { Values::Unknown }
}

/// A listed buy in the shape of `tool`'s successful response. What the listing does not say is left out.
pub fn as_result(tool: &Tool, buy: &Value) -> Value {
    let is_shared = |name: &str| tool.returns(name) && !matches!(name, "status" | "ext" | "errors");
    let members = buy.as_object().into_iter().flatten().filter(|(name, _)| is_shared(name));
    let mut result: Value =
        members.map(|(name, value)| (name.clone(), value.clone())).collect::<Map<_, _>>().into();
    let has_own_status = tool.release() == Release::V3_0;
    if let Some(status) = known_status(&buy["status"]) {
        result[if has_own_status { "status" } else { "media_buy_status" }] = status.into();
    }
    if !has_own_status {
        result["status"] = "completed".into();
    }
    if !tool.is_purchase() {
        // The listing's `context` is the purchase's, and not this write's.
        result.as_object_mut().map(|members| members.remove("context"));
    }
    if tool.returns("purchase_bindings") {
        if let Some(bindings) = bindings(buy) {
            result["purchase_bindings"] = bindings;
        }
        // A listing may give actions in an older form, which this response does not admit.
        if tool.check_response(&result).is_err() {
            result["available_actions"] = json!([]);
        }
    }
    result
}

/// Which package each purchase became. Packages of one product are told apart by budget, and else by order.
fn bindings(buy: &Value) -> Option<Value> {
    let purchases = buy["accepted_proposal"]["commercial_terms"]["purchases"].as_array()?;
    let mut packages: Vec<_> = items(&buy["packages"]).iter().collect();
    let bind = |(index, purchase): (usize, &Value)| {
        let has_product = |it: &&Value| it["product_id"] == purchase["product_id"];
        let is_exact =
            |it: &&Value| has_product(it) && same(&purchase["budget"], &it["budget"]) == Values::Shown;
        let found = packages.iter().position(is_exact).or(packages.iter().position(has_product))?;
        let package_id = &packages.remove(found)["package_id"];
        Some(json!({"purchase_index": index, "product_id": purchase["product_id"], "package_id": package_id}))
    };
    purchases.iter().enumerate().map(bind).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(request: Value, buy: Value, earlier: Option<&[String]>) -> Values {
        compare("b".into(), &request, &buy, earlier).values
    }

    #[test]
    fn being_listed_is_not_being_bought() {
        use Standing::*;
        let (at, none) = (json!("2027-01-01T00:00:00Z"), Value::Null);
        for (status, confirmed_at, expected) in [
            ("pending_start", Some(&at), Bought),
            ("rejected", Some(&at), Bought),
            ("pending_start", Some(&none), Unconfirmed),
            ("pending_start", None, MayAwaitApproval),
            ("pending_creatives", None, Bought),
            ("pending_approval", None, Unconfirmed),
            ("active", Some(&none), Bought),
            ("rejected", None, Rejected),
            ("canceled", Some(&none), Canceled),
        ] {
            let mut buy = json!({"status": status});
            confirmed_at.inspect(|at| buy["confirmed_at"] = (*at).clone());
            assert_eq!(standing(&buy), expected, "{buy}");
        }
    }

    #[test]
    fn a_change_is_shown_only_if_every_value_is() {
        let buy = json!({"status": "active", "total_budget": 500.0, "end_time": "2027-02-01T00:00:00+00:00",
                         "packages": [{"package_id": "p", "budget": 500}]});
        let budget = |budget| json!([{"package_id": "p", "budget": budget}]);
        for (request, expected) in [
            (
                json!({"packages": budget(500), "revision": 9, "end_time": "2027-02-01T00:00:00Z"}),
                Values::Shown,
            ),
            (json!({"total_budget": {"amount": 500, "currency": "USD"}}), Values::Shown),
            (json!({"packages": budget(900), "pacing": "even"}), Values::Differ),
            (json!({"packages": budget(500), "pacing": "even"}), Values::Unknown),
            (json!({"canceled": true, "cancellation_reason": "why"}), Values::Differ),
            (json!({"paused": true}), Values::Differ),
            (json!({"paused": false}), Values::NoneAsked),
        ] {
            assert_eq!(values(request.clone(), buy.clone(), None), expected, "{request}");
        }
    }

    #[test]
    fn a_package_that_may_have_been_added_is_never_reported_missing() {
        let request = json!({"new_packages": [{"product_id": "x", "budget": 5}], "name": "new"});
        let buy = |ids: &[&str], name: &str| {
            let packages: Vec<_> =
                ids.iter().map(|id| json!({"package_id": id, "product_id": "x", "budget": 5})).collect();
            json!({"packages": packages, "name": name})
        };
        let earlier = Some(&["old".to_owned()][..]);
        assert_eq!(values(request.clone(), buy(&["old"], "new"), earlier), Values::Differ);
        assert_eq!(values(request.clone(), buy(&["old", "added"], "new"), earlier), Values::Shown);
        assert_eq!(values(request.clone(), buy(&["old", "added"], "old"), earlier), Values::Unknown);
        assert_eq!(values(request, buy(&["old"], "new"), None), Values::Unknown);
    }
}
