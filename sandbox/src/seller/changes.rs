//! Changes to a media buy: by `control_media_buy`, by `update_media_buy`, or by an accepted proposal.

use adcp_ledger_protocol::{Release, json};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Behaviour,
    book::{Answer, BUY, Book, Write},
    effects::refusal,
};
use crate::{
    goods::{Goods, actions, has_ended, items, object},
    samples,
};

/// The buy that a proposal changes, and whether it cancels it. Such a proposal's id is `amend:` or
/// `cancel:` and then the buy's id.
pub(super) fn amended_buy(request: &Value) -> Option<(&str, bool)> {
    let (kind, id) = request["proposal_id"].as_str()?.split_once(':')?;
    matches!(kind, "amend" | "cancel").then_some((id, kind == "cancel"))
}

impl Book {
    pub(super) fn change_buy(&mut self, write: &Write, request: &Value) -> Answer {
        let id = request["media_buy_id"].as_str().unwrap_or_default();
        if id == samples::MEDIA_BUY_ID {
            let revision = json::whole_number(&request["revision"]).unwrap_or(1).saturating_add(1);
            return Answer::Done(changed(write, id, revision, None).into());
        }
        let position = match self.changeable(write, id, request) {
            Ok(position) => position,
            Err(refusal) => return refusal,
        };
        if write.behaviour != Behaviour::Ignored
            && let Err(refusal) = self.edit(position, write, request)
        {
            return refusal;
        }
        let buy = &self.buys[position];
        Answer::Done(changed(write, id, buy.revision(), Some(buy.status)).into())
    }

    /// Answers a change as accepted and not yet in force.
    pub(super) fn defer_change(&self, write: &Write, request: &Value) -> Answer {
        let id = request["media_buy_id"].as_str().unwrap_or_default();
        self.changeable(write, id, request).map_or_else(std::convert::identity, |position| {
            let mut result = changed(write, id, self.buys[position].revision(), None);
            result["implementation_date"] = Value::Null;
            Answer::Done(result.into())
        })
    }

    pub(super) fn amend_buy(&mut self, write: &Write, request: &Value, id: &str, cancel: bool) -> Answer {
        let change = json!({"canceled": cancel, "total_budget": request["total_budget"]});
        let edited = self.changeable(write, id, request).and_then(|position| {
            let parent = self.listed(position)["accepted_proposal_id"].take();
            self.edit(position, write, &change).map(|()| (position, parent))
        });
        let (position, parent) = match edited {
            Ok(edited) => edited,
            Err(refusal) => return refusal,
        };
        let (now, listed) = (Timestamp::now(), self.listed(position));
        let mut terms = request.clone();
        terms["total_budget"] = json!({"amount": listed["total_budget"], "currency": listed["currency"]});
        let mut result =
            Goods { tool: write.tool, request: &terms, id, at: now, currency: &self.currency }.result();
        let buy = &mut self.buys[position];
        (result["revision"], result["media_buy_status"]) = (buy.revision().into(), buy.status.into());
        result["available_actions"] = actions(buy.status);
        let proposal = &mut result["accepted_proposal"];
        proposal["proposal_kind"] = if cancel { "media_buy_cancellation" } else { "media_buy_update" }.into();
        proposal["parent_proposal_id"] = parent.as_str().unwrap_or(id).into();
        proposal["base_media_buy_revision"] = (buy.revision() - 1).into();
        if cancel {
            proposal["commercial_terms"]["cancellation_terms"] = json!({"effective_at": now});
        }
        buy.changed.extend([
            ("accepted_proposal_id".into(), proposal["proposal_id"].clone()),
            ("accepted_proposal_terms_digest".into(), proposal["terms_digest"].clone()),
            ("accepted_proposal".into(), proposal.clone()),
        ]);
        Answer::Done(result.into())
    }

    /// The position of the buy, if this request may change it.
    fn changeable(&self, write: &Write, id: &str, request: &Value) -> Result<usize, Answer> {
        let account = self.orders[write.order].account;
        let position = self.find(BUY, id).filter(|buy| self.buys[*buy].account == account);
        let position =
            position.ok_or_else(|| refusal("MEDIA_BUY_NOT_FOUND", "This account has no such media buy"))?;
        let buy = &self.buys[position];
        let expected = json::whole_number(&request["revision"]).filter(|_| self.checks_revisions);
        if expected.is_some_and(|expected| expected != buy.revision()) {
            Err(refusal("CONFLICT", "The media buy has changed since that revision"))
        } else if has_ended(buy.status) {
            Err(refusal("INVALID_STATE", "The media buy has ended"))
        } else {
            Ok(position)
        }
    }

    fn edit(&mut self, position: usize, write: &Write, change: &Value) -> Result<(), Answer> {
        let budgets = rebudget(&self.listed(position), change)?;
        let buy = &mut self.buys[position];
        let (action, status) = match (change["canceled"].as_bool(), change["paused"].as_bool()) {
            (Some(true), _) => ("canceled", "canceled"),
            (_, Some(true)) => ("paused", "paused"),
            (_, Some(false)) => ("resumed", "active"),
            _ => ("updated", buy.status),
        };
        buy.status = status;
        buy.revise(action);
        buy.changed_by.push(write.order);
        let copied =
            ["name", "end_time", "pacing", "daily_budget_cap"].map(|name| (name, change[name].clone()));
        let members = copied.into_iter().filter(|(_, value)| !value.is_null()).chain(budgets);
        buy.changed.extend(members.map(|(name, value)| (name.into(), value)));
        Ok(())
    }
}

/// The buy's total and packages after a change. A new total alone is shared out in proportion.
fn rebudget(listed: &Value, change: &Value) -> Result<[(&'static str, Value); 2], Answer> {
    let sum =
        |packages: &[Value]| packages.iter().filter_map(|package| package["budget"].as_f64()).sum::<f64>();
    let mut packages = items(&listed["packages"]).to_vec();
    let before = sum(&packages);
    for asked in items(&change["packages"]) {
        let package = packages.iter_mut().find(|package| package["package_id"] == asked["package_id"]);
        let package =
            package.ok_or_else(|| refusal("PACKAGE_NOT_FOUND", "The media buy has no such package"))?;
        for name in ["budget", "paused", "canceled", "pacing", "impressions", "end_time"] {
            if !asked[name].is_null() {
                package[name] = asked[name].clone();
            }
        }
    }
    for asked in items(&change["new_packages"]) {
        let id = format!("{}.{}", listed["media_buy_id"].as_str().unwrap_or_default(), packages.len());
        let [product, pricing, budget] =
            ["product_id", "pricing_option_id", "budget"].map(|name| (name, asked[name].clone()));
        packages.push(object([("package_id", id.into()), product, pricing, budget]));
    }
    let total = change["total_budget"]["amount"].as_f64();
    let only_total = change.get("packages").or(change.get("new_packages")).is_none();
    if let Some(total) = total.filter(|_| only_total && before > 0.0) {
        for package in &mut packages {
            package["budget"] = (package["budget"].as_f64().unwrap_or(0.0) * total / before).into();
        }
    }
    let moved = listed["total_budget"].as_f64().unwrap_or(before) + sum(&packages) - before;
    Ok([("total_budget", total.unwrap_or(moved).into()), ("packages", packages.into())])
}

fn changed(write: &Write, id: &str, revision: u64, status: Option<&str>) -> Value {
    object([
        ("status", (write.tool.name() == "control_media_buy").then_some("completed").into()),
        ("media_buy_id", id.into()),
        ("revision", revision.into()),
        ("media_buy_status", status.filter(|_| write.tool.release() > Release::V3_0).into()),
    ])
}
