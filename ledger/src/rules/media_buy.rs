//! What a request, a result or a seller's list says of a media buy, and how newer facts replace older.

use adcp_ledger_protocol::json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ids::MediaBuyId, money::Budget};

/// The statuses of a buy that may yet spend.
pub(crate) const LIVE: [&str; 4] = ["pending_creatives", "pending_start", "active", "paused"];
/// The statuses of a buy that has ended.
pub(crate) const OVER: [&str; 3] = ["completed", "rejected", "canceled"];

/// What is known of a media buy's terms and standing. An absent member is one that the source did not give.
///
/// Of a seller's own text it keeps only package ids.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Facts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) status: Option<String>,
    /// `ok` or `impaired`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) health: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) revision: Option<u64>,
    pub(crate) budget: Budget,
    /// The budget members of a change's request and result, which mean something only beside the budget before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) budget_change: Option<Box<[Value; 2]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) start_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) end_time: Option<Timestamp>,
}

/// What an operation's commit does to one media buy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct BuyWrite {
    pub(crate) media_buy_id: MediaBuyId,
    pub(crate) kind: BuyWriteKind,
    pub(crate) facts: Facts,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BuyWriteKind {
    /// The operation bought it, and its watch starts. If it is the owner already, this is an update.
    Own,
    /// The operation did not buy it after all: a person mistyped the id.
    Disown,
    /// A change to it has completed. A buy that the ledger does not know stays unknown.
    Update,
}

impl Facts {
    /// What a purchase or a change asks for. A `revision` in it is the one to be replaced, so it is left out.
    pub(crate) fn of_request(request: &Value) -> Self {
        if !request["media_buy_id"].is_string() {
            return Self { budget: Budget::requested(request), ..Self::of_flight(request) };
        }
        let status = match (request["canceled"].as_bool(), request["paused"].as_bool()) {
            (Some(true), _) => Some("canceled".into()),
            (_, Some(true)) => Some("paused".into()),
            _ => None,
        };
        Self { status, budget_change: budget_change(request, &Value::Null), ..Self::of_flight(request) }
    }

    /// What the successful response to a purchase or a change confirms.
    pub(crate) fn of_result(result: &Value) -> Self {
        // Sellers put the task's `completed` in both members, and no write ends a buy's flight.
        let status = |name: &str| known_status(&result[name]).filter(|status| status != "completed");
        Self {
            status: status("media_buy_status").or_else(|| status("status")),
            revision: json::whole_number(&result["revision"]),
            budget: Budget::confirmed(result),
            ..Self::of_flight(result).or(Self::of_flight(&result["accepted_proposal"]["commercial_terms"]))
        }
    }

    /// What a completed write establishes: what it asked for, unless the seller's answer says otherwise.
    pub(crate) fn of_write(request: Option<&Value>, result: &Value) -> Self {
        let request = request.unwrap_or(&Value::Null);
        let facts = Self::of_result(result).or(Self::of_request(request));
        let states_all = result["accepted_proposal"].is_object() || result["packages"].is_array();
        Self { budget_change: budget_change(request, result).filter(|_| !states_all), ..facts }
    }

    /// What one entry of `get_media_buys` shows.
    pub(crate) fn of_listing(buy: &Value) -> Self {
        let implied = if items(&buy["impairments"]).is_empty() { "ok" } else { "impaired" };
        Self {
            status: known_status(&buy["status"]),
            // A seller leaves `health` out once it is `ok` again.
            health: known_health(&buy["health"]).or(Some(implied.into())),
            budget: Budget::listed(buy),
            ..Self::of_result(buy)
        }
    }

    fn of_flight(terms: &Value) -> Self {
        Self { start_time: time(&terms["start_time"]), end_time: time(&terms["end_time"]), ..Self::default() }
    }

    /// Whether these facts are of an earlier revision than `other`.
    pub(crate) fn is_behind(&self, other: &Self) -> bool {
        self.revision.zip(other.revision).is_some_and(|(ours, theirs)| ours < theirs)
    }

    /// Takes in what a completed write established, unless a later revision is known already.
    pub(crate) fn update(&mut self, mut newer: Self) {
        if newer.is_behind(self) {
            return;
        }
        // The watch may have seen the change before its reply came. Adding its packages again would
        // overstate the budget, and the next increase would then be counted short against a limit.
        let is_same_revision = newer.revision.is_some() && newer.revision == self.revision;
        if let Some([Value::Object(request), result]) = newer.budget_change.as_deref_mut() {
            let is_known = |it: &Value| {
                it["package_id"].as_str().is_some_and(|id| self.budget.packages.contains_key(id))
            };
            let affected = items(&result["affected_packages"]);
            let knows_them = affected.len() > request.get("packages").map_or(0, |it| items(it).len())
                && affected.iter().all(is_known);
            if is_same_revision || knows_them {
                request.remove("new_packages");
            }
        }
        let changed =
            newer.budget_change.as_deref().map(|[request, result]| self.budget.changed(request, result));
        *self = newer.or(std::mem::take(self));
        self.budget = changed.unwrap_or_else(|| std::mem::take(&mut self.budget));
    }

    /// Each member that is absent here is taken from `older`.
    pub(crate) fn or(self, older: Self) -> Self {
        Self {
            status: self.status.or(older.status),
            health: self.health.or(older.health),
            revision: self.revision.or(older.revision),
            budget: self.budget.or(older.budget),
            budget_change: None,
            start_time: self.start_time.or(older.start_time),
            end_time: self.end_time.or(older.end_time),
        }
    }

    /// Whether the buy has ended.
    pub(crate) fn is_over(&self) -> bool {
        self.status.as_deref().is_some_and(|status| OVER.contains(&status))
    }
}

/// A status that AdCP defines for a media buy. `pending` is the older name of `pending_start`.
pub(crate) fn known_status(status: &Value) -> Option<String> {
    let name = status.as_str().map(|name| if name == "pending" { "pending_start" } else { name })?;
    (LIVE.contains(&name) || OVER.contains(&name)).then(|| name.into())
}

pub(crate) fn known_health(health: &Value) -> Option<String> {
    health.as_str().filter(|health| matches!(*health, "ok" | "impaired")).map(Into::into)
}

pub(crate) fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// What [`Budget::changed`] reads of a change's request and result, if either speaks of a budget.
fn budget_change(request: &Value, result: &Value) -> Option<Box<[Value; 2]>> {
    let only = |object: &Value, names: &[&str]| -> Map<_, _> {
        names.iter().filter_map(|name| Some((name.to_string(), object.get(name)?.clone()))).collect()
    };
    let budget_members = |document: &Value| {
        let mut members = only(document, &["total_budget", "currency"]);
        for list in ["packages", "new_packages", "affected_packages"] {
            if let Some(packages) = document[list].as_array() {
                let lines =
                    packages.iter().map(|it| Value::from(only(it, &["package_id", "budget", "canceled"])));
                members.insert(list.into(), lines.collect());
            }
        }
        members
    };
    let is_purchase = request.is_object() && !request["media_buy_id"].is_string();
    let both = [request, result].map(budget_members);
    (!is_purchase && both.iter().any(|members| !members.is_empty())).then(|| Box::new(both.map(Value::from)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn two_packages() -> Facts {
        let packages = json!([{"package_id": "a", "budget": 0.1}, {"package_id": "b", "budget": 0.2}]);
        Facts::of_listing(
            &json!({"status": "active", "revision": 3, "currency": "EUR", "packages": packages}),
        )
    }

    fn changed(request: Value, revision: u64) -> Facts {
        let mut facts = two_packages();
        let change = Facts::of_write(Some(&request), &json!({"status": "completed", "revision": revision}));
        facts.update(serde_json::from_value(json!(change)).unwrap());
        facts
    }

    fn total(facts: &Facts) -> String {
        facts.budget.total.unwrap().normalize().to_string()
    }

    #[test]
    fn a_result_confirms_each_package_and_replaces_what_was_asked() {
        let request =
            json!({"purchases": [{"budget": 900}, {"budget": 100}], "end_time": "2030-01-01T00:00:00Z"});
        let purchases = json!([{"budget": 800, "pricing": {"currency": "USD"}}, {"budget": 100}]);
        let result = json!({
            "revision": 1,
            "accepted_proposal": {"commercial_terms": {"purchases": purchases}},
            "purchase_bindings": [{"purchase_index": 1, "package_id": "b"}, {"purchase_index": 0, "package_id": "a"}],
        });
        let facts = Facts::of_write(Some(&request), &result);
        assert_eq!((&*total(&facts), facts.budget.packages["a"]), ("900", 800.into()));
        assert_eq!(facts.end_time, time(&request["end_time"]));
        assert_eq!(
            total(&Facts::of_write(Some(&request), &json!({"packages": [{"package_id": "a"}]}))),
            "1000"
        );
    }

    #[test]
    fn a_package_budget_moves_a_total_that_is_the_sum() {
        assert_eq!(total(&two_packages()), "0.3");
        let facts = changed(json!({"media_buy_id": "b1", "packages": [{"package_id": "a", "budget": 5}]}), 4);
        assert_eq!(
            (&*total(&facts), facts.revision, facts.status.as_deref()),
            ("5.2", Some(4), Some("active"))
        );
    }

    #[test]
    fn a_new_total_leaves_the_packages_unknown() {
        let facts =
            changed(json!({"media_buy_id": "b1", "total_budget": {"amount": 7, "currency": "EUR"}}), 4);
        assert_eq!((&*total(&facts), facts.budget.packages.len()), ("7", 0));
    }

    #[test]
    fn an_earlier_revision_replaces_nothing() {
        let pause = json!({"media_buy_id": "b1", "paused": true});
        assert_eq!(changed(pause.clone(), 2), two_packages());
        assert_eq!(changed(pause, 4).status.as_deref(), Some("paused"));
    }

    #[test]
    fn a_completed_task_is_not_a_completed_buy() {
        let result = json!({"status": "completed", "media_buy_status": "completed"});
        assert_eq!(Facts::of_result(&result).status, None);
    }

    #[test]
    fn a_new_package_that_the_watch_saw_first_is_added_once() {
        let request = json!({"media_buy_id": "b", "new_packages": [{"budget": 200}]});
        let total_after = |listed: Value, result: Value| {
            let mut facts = Facts::of_listing(&listed);
            facts.update(Facts::of_write(Some(&request), &result));
            facts.budget.total.unwrap().to_string()
        };
        assert_eq!(total_after(json!({"revision": 1, "total_budget": 500}), json!({"revision": 2})), "700");
        assert_eq!(total_after(json!({"revision": 2, "total_budget": 700}), json!({"revision": 2})), "700");
        let added = json!([{"package_id": "new", "budget": 200}]);
        let listed = json!({"total_budget": 700, "packages": added});
        assert_eq!(total_after(listed, json!({"affected_packages": added})), "700");
    }
}
