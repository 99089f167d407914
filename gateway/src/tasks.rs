//! Polls. The ledger answers for its operations, and the seller for the tasks that reads have started.

use adcp_ledger_core::{Error, Filter, MARKER, OperationView, Tenants};
use adcp_ledger_protocol::Release;
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    answer::tool_result,
    gateway::Agent,
    marker,
    outcome::{self, Outcome},
    refusal::Refusal,
};

/// What tells the ledger's task ids from the seller's.
const PREFIX: &str = "ledger:";

pub(crate) fn task_id(operation: &str) -> String {
    format!("{PREFIX}{operation}")
}

#[derive(Serialize)]
struct Task<'a> {
    #[serde(flatten)]
    summary: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<&'a RawValue>,
}

impl Agent<'_> {
    pub(crate) async fn poll(
        &self,
        mut request: Value,
        context: Option<&RawValue>,
    ) -> Result<Bytes, Refusal> {
        let Value::String(id) = request["task_id"].take() else {
            return Err(Refusal::invalid("/task_id", "is required"));
        };
        // AdCP leaves the result out unless it is asked for. A model that forgot to ask would be left with no buy.
        let wants_result = request["include_result"] != false;
        let Some(id) = id.strip_prefix(PREFIX) else { return self.poll_seller(&id, request, context).await };
        drop(request);
        if !id.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::NotFound.into());
        }
        let operation = self.gateway.ledger.get(self.caller, id).await?;
        if operation.seller != self.relay.seller().id {
            return Err(Error::NotFound.into());
        }
        let outcome = Outcome::of(&operation);
        let result = wants_result.then(|| final_response(&outcome)).flatten();
        let task = Task { summary: summary(&operation, &outcome), result, context };
        Ok(tool_result(&serde_json::to_string(&task).expect("JSON always serializes"), false))
    }

    /// The agent's own writes to this seller, newest first. A filter can leave a page short.
    pub(crate) async fn list_tasks(
        &self,
        request: Value,
        context: Option<&RawValue>,
    ) -> Result<Bytes, Refusal> {
        const FILTERS: [(&str, &str, &str); 3] = [
            ("status", "status", "statuses"),
            ("task_type", "task_type", "task_types"),
            ("task_id", "", "task_ids"),
        ];
        let (filters, paging) = (&request["filters"], &request["pagination"]);
        let filter = Filter {
            seller: Some(self.relay.seller().id.clone()),
            staged_by: Some(self.caller.principal.clone()),
            cursor: paging["cursor"].as_str().map(Into::into),
            limit: paging["max_results"].as_u64().map(|size| size.clamp(1, 100) as usize),
            ..Filter::default()
        };
        let page = self.gateway.ledger.queries().list(&Tenants::one(&self.caller.tenant), &filter).await;
        let page = page.map_err(|error| match error {
            Error::Invalid(_) => Refusal::invalid("/pagination/cursor", "is not one that a page gave"),
            error => error.into(),
        })?;
        let is_wanted = |task: &Value| {
            FILTERS.iter().all(|(member, one, any)| {
                filters.get(one).is_none_or(|wanted| *wanted == task[member])
                    && filters[any].as_array().is_none_or(|wanted| wanted.contains(&task[member]))
            })
        };
        let mut tasks: Vec<_> =
            page.items.iter().map(|it| summary(it, &Outcome::of(it))).filter(is_wanted).collect();
        for task in &mut tasks {
            let listed_as = ["signals", "creative"].into_iter().find(|domain| task["protocol"] == *domain);
            task["domain"] = listed_as.unwrap_or("media-buy").into();
        }
        let applied =
            FILTERS.iter().flat_map(|(_, one, any)| [one, any]).filter(|name| filters.get(name).is_some());
        let mut response = json!({
            "status": "completed",
            "query_summary": {"returned": tasks.len(), "filters_applied": applied.collect::<Vec<_>>()},
            "tasks": tasks,
            "pagination": {"has_more": page.next_cursor.is_some()},
        });
        if let Some(cursor) = page.next_cursor {
            response["pagination"]["cursor"] = cursor.into();
        }
        if let Some(context) = context {
            response["context"] = json!(context);
        }
        Ok(tool_result(&response.to_string(), false))
    }

    async fn poll_seller(
        &self,
        id: &str,
        request: Value,
        context: Option<&RawValue>,
    ) -> Result<Bytes, Refusal> {
        let reply = self.relay.poll(id, request).await??;
        let mut task = match (reply.payload, reply.errors.first()) {
            (Some(task @ Value::Object(_)), _) if task["task_id"] == id => task,
            (_, Some(error)) => return Err(Refusal(error.to_value())),
            _ => return Err(Error::NotFound.into()),
        };
        // The seller's word on a write can be wrong, and can echo the ledger's callback secret.
        let is_write = task["task_type"].as_str().is_some_and(|tool| Release::default().tool(tool).is_some());
        if is_write || task["result"]["context"][MARKER]["operation"].is_string() {
            return Err(Error::NotFound.into());
        }
        if let Some(context) = context {
            task["context"] = json!(context);
        }
        Ok(tool_result(&marker::strip(&task.to_string()), false))
    }
}

/// What a poll says of a task, apart from its result.
pub(crate) fn summary(operation: &OperationView, outcome: &Outcome<'_>) -> Value {
    let mut task = json!({
        "task_id": task_id(&operation.id),
        "task_type": operation.tool,
        "protocol": protocol(&operation.tool),
        "status": outcome.status(operation),
        "created_at": operation.created_at,
        "updated_at": operation.settled_at.unwrap_or(operation.created_at),
    });
    match outcome {
        Outcome::Open(message) => task["message"] = message.as_str().into(),
        Outcome::Completed(_) => task["completed_at"] = json!(operation.settled_at),
        Outcome::Refused(refusal) => {
            (task["completed_at"], task["error"]) = (json!(operation.settled_at), refusal.0.clone())
        }
    }
    task
}

/// The response that the write would have given, had it waited.
pub(crate) fn final_response(outcome: &Outcome<'_>) -> Option<Box<RawValue>> {
    let response = match outcome {
        Outcome::Open(_) => return None,
        Outcome::Completed(result) => outcome::response(result, None, false),
        Outcome::Refused(refusal) => json!({"status": "failed", "errors": [refusal.0]}).to_string(),
    };
    RawValue::from_string(response).ok()
}

/// The part of AdCP that a write belongs to, among those that a task may name.
fn protocol(tool: &str) -> &'static str {
    const BY_WORD: [(&str, &str); 7] = [
        ("creative", "creative"),
        ("signal", "signals"),
        ("rights", "brand"),
        ("plan", "governance"),
        ("content", "governance"),
        ("_list", "governance"),
        ("si_", "sponsored-intelligence"),
    ];
    BY_WORD.iter().find(|(word, _)| tool.contains(word)).map_or("media-buy", |(_, protocol)| protocol)
}
