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
    extract::items,
    link::{Link, first_error},
    request::Request,
};
use crate::{Failure, Reply, TaskStatus};

/// The names that sellers give to the polling tool, the standard one first.
const POLL_TOOLS: [&str; 4] = ["get_task_status", "tasks/get", "tasks_get", "get_task"];
const MAX_PAGES: usize = 100;
const MAX_TOOLS: usize = 10_000;
/// How much of an error is searched for word of a missing tool.
const SEARCHED_BYTES: usize = 8192;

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

    async fn list_tools(&self) -> Result<(Option<Listing>, Duration), Failure> {
        let mut listing = Listing::default();
        match &self.connect().await?.1.card {
            Some(card) => card.skills.iter().for_each(|skill| listing.add(skill, &Value::Null)),
            None => match self.list_pages(&mut listing).await {
                Err(Failure::Broken { rpc_code: Some(METHOD_NOT_FOUND), .. }) => {}
                outcome => outcome?,
            },
        }
        Ok(((!listing.names.is_empty()).then_some(listing), REFRESH_AFTER))
    }

    async fn list_pages(&self, listing: &mut Listing) -> Result<(), Failure> {
        let mut params = json!({});
        for _ in 0..MAX_PAGES {
            let request = |_: &_| Ok(Request::plain("tools/list", &params));
            let page = match self.ask(request, |_, _, _, answer| Ok(answer)).await? {
                Answer::Result { result, .. } => result,
                Answer::Error(reply) => return Err(self.failure_of("tools/list", &reply)),
            };
            for tool in items(&page["tools"]) {
                if let Some(name) = tool["name"].as_str() {
                    listing.add(name, &tool["inputSchema"]);
                }
            }
            match page["nextCursor"].as_str() {
                _ if listing.names.len() > MAX_TOOLS => break,
                None | Some("") => return Ok(()),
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
            let mut arguments = self.pinned(json!({"task_id": task_id, "include_result": true}));
            if let Some(account) = account {
                arguments["account"] = account.clone();
            }
            if let (Some(accepts), Some(members)) = (&tool.accepts, arguments.as_object_mut()) {
                members.retain(|name, _| accepts.contains(name));
            }
            let outcome = self.read(tool.name, &arguments).await;
            let remember = |tool| *self.poll_tool.lock().unwrap_or_else(PoisonError::into_inner) = tool;
            if is_unknown(tool.name, &outcome) {
                remember(None);
                continue;
            }
            let (name, mut reply) = (tool.name, outcome?);
            if !is_failed(&reply) {
                remember(Some(tool));
            }
            if let Some(Value::Object(members)) = &mut reply.payload
                && members.get("result").is_none_or(Value::is_null)
                && let Some(result @ Value::Object(_)) = members.remove("response_data")
            {
                members.insert("result".into(), result);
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

/// Whether the seller said that it has no such tool. There is no one code for that, so words count too.
pub(super) fn is_unknown(tool: &str, outcome: &Result<Reply, Failure>) -> bool {
    let raw = match outcome {
        Err(Failure::Broken { rpc_code: Some(METHOD_NOT_FOUND), .. }) => return true,
        Err(Failure::Broken { rpc_code: Some(_), raw, .. }) => raw,
        Ok(reply) if is_failed(reply) => match first_error(reply) {
            Some(error) if matches!(error.code(), "UNSUPPORTED_FEATURE" | "NOT_SUPPORTED") => return true,
            _ => &reply.raw,
        },
        _ => return false,
    };
    let words = String::from_utf8_lossy(&raw[..raw.len().min(SEARCHED_BYTES)]).to_ascii_lowercase();
    let words = words.replace(['\\', '"', '\'', '`'], "");
    ["tool", "skill"].iter().any(|noun| {
        [format!("unknown {noun}"), format!("{noun} not found"), format!("{noun} {tool} not found")]
            .iter()
            .any(|phrase| words.contains(phrase))
    })
}

/// Whether the call itself failed, as opposed to the task that it describes.
fn is_failed(reply: &Reply) -> bool {
    let native = reply.native.as_ref().map(|task| task.state);
    reply.payload.as_ref().is_none_or(|payload| {
        payload["task_id"].is_null()
            && (matches!(native, Some(TaskStatus::Failed | TaskStatus::Rejected))
                || first_error(reply).is_some())
    })
}
