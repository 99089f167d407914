//! Which tools a seller has, and which of them polls a task.

use std::{
    collections::HashSet,
    sync::{Arc, PoisonError},
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    REFRESH_AFTER,
    exchange::{self, Answer, METHOD_NOT_FOUND},
    extract::take,
    link::Link,
    reads::Wording,
    route::Route,
};
use crate::{
    Failure, Reply,
    dialect::{self, Complaint},
};

/// The names that sellers give to the polling tool, the standard one first.
const POLL_TOOLS: [&str; 4] = ["get_task_status", "tasks/get", "tasks_get", "get_task"];
const MAX_PAGES: usize = 100;
const MAX_TOOLS: usize = 10_000;
/// Tools that do one job in different releases.
const SAME_JOB: [&[&str]; 2] =
    [&["buy_products", "create_media_buy", "accept_proposal"], &["control_media_buy", "update_media_buy"]];

#[derive(Default)]
pub(super) struct Listing {
    pub names: HashSet<String>,
    poll_tools: Vec<PollTool>,
}

#[derive(Clone)]
pub(super) struct PollTool {
    name: &'static str,
    /// The only arguments that it takes, where that is known.
    accepts: Option<Arc<[String]>>,
}

impl Listing {
    fn add(&mut self, name: &str, schema: &Value) {
        if self.names.insert(name.to_owned())
            && let Some(name) = POLL_TOOLS.into_iter().find(|known| *known == name)
        {
            // Servers that make a schema from a function's signature refuse other arguments without saying so.
            let open = schema["additionalProperties"] == true || schema.get("allOf").is_some();
            let listed = schema["properties"].as_object().filter(|it| !open && it.contains_key("task_id"));
            self.poll_tools.push(PollTool { name, accepts: listed.map(|it| it.keys().cloned().collect()) });
        }
    }
}

impl Link {
    pub async fn listing(&self) -> Result<Arc<Option<Listing>>, Failure> {
        self.listing.get(|| self.list_tools()).await
    }

    pub async fn offers(&self, tool: &str) -> Result<Option<bool>, Failure> {
        Ok(Option::as_ref(&*self.listing().await?).map(|listing| listing.names.contains(tool)))
    }

    pub async fn no_such_tool(&self, tool: &str) -> Failure {
        let listing = self.listing().await.unwrap_or_default();
        let is_listed = |name: &&str| *name != tool && listing.iter().any(|it| it.names.contains(*name));
        let same_job = SAME_JOB.into_iter().find(|job| job.contains(&tool)).unwrap_or_default();
        Failure::NoSuchTool { tool: tool.into(), instead: same_job.iter().copied().find(is_listed) }
    }

    async fn list_tools(&self) -> Result<(Option<Listing>, Duration), Failure> {
        let mut listing = Listing::default();
        for tool in self.tool_list().await? {
            if let Some(name) = tool["name"].as_str() {
                listing.add(name, &tool["inputSchema"]);
            }
        }
        Ok(((!listing.names.is_empty()).then_some(listing), REFRESH_AFTER))
    }

    pub async fn tool_list(&self) -> Result<Vec<Value>, Failure> {
        match &self.connect().await?.1.card {
            Some(card) => Ok(card.skills.clone()),
            None => match self.list_pages().await {
                Err(Failure::Broken { rpc_code: Some(METHOD_NOT_FOUND), .. }) => Ok(Vec::new()),
                outcome => outcome,
            },
        }
    }

    async fn list_pages(&self) -> Result<Vec<Value>, Failure> {
        let mut tools = Vec::new();
        let mut params = json!({});
        for _ in 0..MAX_PAGES {
            let request = |route: &Route| Ok(route.plain("tools/list", params.clone()));
            let mut page = match self.ask(request, |_, _, _, answer| Ok(answer)).await? {
                Answer::Result { result, .. } => result,
                Answer::Error(reply) => return Err(self.failure_of("tools/list", &reply)),
            };
            if let Value::Array(listed) = take(&mut page, "tools") {
                tools.extend(listed);
            }
            match page["nextCursor"].as_str() {
                _ if tools.len() > MAX_TOOLS => break,
                None | Some("") => return Ok(tools),
                Some(cursor) => params = json!({"cursor": cursor}),
            }
        }
        Err(exchange::broken(
            format!("tools/list runs past {MAX_PAGES} pages or {MAX_TOOLS} tools"),
            None,
            &[],
        ))
    }

    /// The poll tool that worked last, else the best one listed.
    pub async fn known_poll_tool(&self) -> Result<Option<PollTool>, Failure> {
        if let Some(tool) = self.poll_tool.lock().unwrap_or_else(PoisonError::into_inner).clone() {
            return Ok(Some(tool));
        }
        let listing = match self.listing().await {
            Err(failure @ (Failure::Unauthenticated(_) | Failure::TurnedAway { .. })) => return Err(failure),
            // A list that cannot be had is no reason not to poll.
            outcome => outcome.unwrap_or_default(),
        };
        let listed = listing.iter().flat_map(|listing| &listing.poll_tools);
        Ok(listed.min_by_key(|tool| POLL_TOOLS.iter().position(|name| *name == tool.name)).cloned())
    }

    /// The first poll tool that the seller has, and its answer.
    pub async fn poll(
        &self,
        task_id: &str,
        account: Option<&Value>,
    ) -> Result<Option<(&'static str, Reply)>, Failure> {
        let known = self.known_poll_tool().await?;
        let known_name = known.as_ref().map(|tool| tool.name);
        let others = POLL_TOOLS.into_iter().filter(|name| Some(*name) != known_name);
        let others: Vec<_> = others.map(|name| PollTool { name, accepts: None }).collect();
        for tool in known.into_iter().chain(others) {
            let mut arguments = json!({"task_id": task_id, "include_result": true});
            if let Some(account) = account {
                arguments["account"] = account.clone();
            }
            if let Some(accepts) = &tool.accepts {
                self.wordings().entry(tool.name.into()).or_insert_with(|| Wording::with_only(accepts));
            }
            let outcome = self.read(tool.name, arguments).await;
            let complaint = Complaint::of(&outcome);
            let remember = |tool| *self.poll_tool.lock().unwrap_or_else(PoisonError::into_inner) = tool;
            if complaint.as_ref().is_some_and(|it| it.is_unsupported() || it.denies_tool(tool.name)) {
                remember(None);
                continue;
            }
            let (name, mut reply) = (tool.name, outcome?);
            if complaint.is_none() {
                remember(Some(tool));
            }
            if let Some(Value::Object(task)) = &mut reply.payload {
                dialect::mend_task(task);
            }
            return Ok(Some((name, reply)));
        }
        Ok(None)
    }
}

impl PollTool {
    pub fn name(&self) -> &'static str {
        self.name
    }
}

pub(super) fn no_poll_tool() -> Failure {
    let detail = format!("the seller has none of the polling tools {}", POLL_TOOLS.join(", "));
    exchange::broken(detail, Some(METHOD_NOT_FOUND), &[])
}
