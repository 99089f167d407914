//! Which media buy an `accept_proposal` changes. Its request does not say, but the proposal did.

use adcp_ledger_core::{Error, Filter, State, Tenants};
use serde_json::Value;

use crate::gateway::Agent;

impl Agent<'_> {
    /// The buy that a proposal amends or cancels, if it came from one of the latest `refine_proposals`.
    pub(crate) async fn amended_buy(&self, proposal_id: &str) -> Result<Option<String>, Error> {
        let filter = Filter {
            seller: Some(self.relay.seller().id.clone()),
            tool: Some("refine_proposals".into()),
            state: Some(State::Completed),
            ..Filter::default()
        };
        let page = self.gateway.ledger.queries().list(&Tenants::one(&self.caller.tenant), &filter).await?;
        let results = page
            .items
            .iter()
            .filter_map(|it| it.result.as_deref())
            .filter(|it| it.get().contains(proposal_id));
        Ok(results.filter_map(|it| serde_json::from_str(it.get()).ok()).find_map(|it| find(&it, proposal_id)))
    }
}

fn find(value: &Value, proposal_id: &str) -> Option<String> {
    let amends =
        matches!(value["proposal_kind"].as_str(), Some("media_buy_update" | "media_buy_cancellation"));
    match value {
        _ if amends && value["proposal_id"] == proposal_id => value["media_buy_id"].as_str().map(Into::into),
        Value::Array(items) => items.iter().find_map(|item| find(item, proposal_id)),
        Value::Object(members) => members.values().find_map(|member| find(member, proposal_id)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_proposal_that_changes_a_buy_names_one() {
        let proposal = |id, kind| json!({"proposal_id": id, "proposal_kind": kind, "media_buy_id": "b1"});
        let result = json!({"results": [
            {"proposals": [proposal("new", "new_media_buy"), proposal("more", "media_buy_update")]},
            {"proposal": proposal("end", "media_buy_cancellation")},
        ]});
        let found = ["new", "more", "end", "other"].map(|id| find(&result, id));
        assert_eq!(found, [None, Some("b1".into()), Some("b1".into()), None]);
    }
}
