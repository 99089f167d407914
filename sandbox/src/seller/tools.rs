//! A tool call, whichever transport brought it: finds the tool and checks the request.

use std::sync::Arc;

use adcp_ledger_protocol::{Release, Tool, Version, json};
use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use super::{
    PollTool, Shared,
    book::Native,
    effects::{error, failure},
};
use crate::samples::echo_context;

const READS: [&str; 4] =
    ["get_adcp_capabilities", "list_products", "get_media_buys", "get_media_buy_delivery"];

pub(super) struct Call<'a> {
    pub(super) tool: &'a str,
    /// The request exactly as it arrived.
    pub(super) bytes: &'a [u8],
    /// The origin at which the caller reached us.
    pub(super) origin: &'a str,
    /// Present over A2A.
    pub(super) native: Option<Native>,
}

/// What a transport is to do about a call.
pub(super) enum Said {
    /// An AdCP response, and whether to mark the call as failed.
    Response(Value, bool),
    /// A whole A2A Task.
    Task(Value),
    /// No JSON-RPC reply at all.
    Http(Response),
    NoSuchTool,
}

impl Said {
    pub(super) fn error(error: &Value, request: &Value) -> Self {
        Self::Response(echo_context(failure(error), request), true)
    }

    pub(super) fn redirect() -> Self {
        Self::Http((StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, "/elsewhere")]).into_response())
    }
}

impl Shared {
    /// The names of the tools on offer.
    pub(super) fn tool_names(&self) -> impl Iterator<Item = &'static str> {
        let writes = self.newest_release().tools().map(Tool::name);
        READS
            .into_iter()
            .chain([self.options.poll_tool.name()])
            .chain(writes)
            .filter(|name| self.offers(name))
    }

    pub(super) fn offers(&self, tool: &str) -> bool {
        !self.options.disabled_tools.iter().any(|disabled| disabled == tool)
            && (tool != "list_products" || self.newest_release() >= Release::V3_2)
    }

    pub(super) fn newest_release(&self) -> Release {
        self.options.releases.iter().copied().max().unwrap_or_default()
    }

    pub(super) async fn call(self: &Arc<Self>, call: Call<'_>) -> Said {
        match self.options.is_prebid() {
            true => Box::pin(self.call_as_prebid(call)).await,
            false => self.call_plainly(call).await,
        }
    }

    pub(super) async fn call_plainly(self: &Arc<Self>, call: Call<'_>) -> Said {
        if !self.offers(call.tool) {
            return Said::NoSuchTool;
        }
        let request = match parse_request(call.bytes) {
            Ok(request) => request,
            Err(error) => return Said::error(&error, &Value::Null),
        };
        let Some(release) = self.release_for(&request) else {
            let mut error = error("VERSION_UNSUPPORTED", "This seller does not serve that AdCP version");
            error["details"] = json!({"supported_versions": self.options.releases});
            return Said::error(&error, &request);
        };
        let read = match call.tool {
            "get_adcp_capabilities" => Ok(self.capabilities(call.origin)),
            "list_products" => Ok(super::reads::products(&self.options.currency)),
            "get_media_buys" => self.book().media_buys(&request, release, &self.options),
            "get_media_buy_delivery" => Ok(self.book().delivery(&request, &self.options)),
            name if self.polls_as(name) => self.book().poll(&request, self.options.poll_tool),
            name => {
                let Some(tool) = release.tool(name) else { return Said::NoSuchTool };
                let mut said = self.write(tool, &request, call).await;
                let pinned = request["adcp_version"].as_str();
                if let Said::Response(response, _) = &mut said
                    && pinned.is_some_and(|pinned| pinned != release.as_str())
                {
                    response["adcp_version"] = release.as_str().into();
                }
                return said;
            }
        };
        match read {
            Ok(response) => Said::Response(echo_context(response, &request), false),
            Err(error) => Said::error(&error, &request),
        }
    }

    /// The standard poll tool also answers, unlisted, to the names that the official TypeScript client uses.
    fn polls_as(&self, name: &str) -> bool {
        let own = self.options.poll_tool;
        let is_alias = [PollTool::TasksGet, PollTool::TasksSlashGet].iter().any(|alias| alias.name() == name);
        name == own.name() || (is_alias && own == PollTool::GetTaskStatus && self.offers(own.name()))
    }

    /// The highest release that is not above the request's pin. The official TypeScript client pins a
    /// prerelease, which is served as its release.
    fn release_for(&self, request: &Value) -> Option<Release> {
        let Some(pin) = request.get("adcp_version") else { return Some(self.newest_release()) };
        let pin = pin.as_str()?.parse::<Version>().ok()?.release;
        self.options.releases.iter().copied().filter(|release| *release <= pin).max()
    }

    /// The error that a write earns before its key is looked up.
    pub(super) fn check(&self, tool: &Tool, request: &Value) -> Result<(), Value> {
        if let Err(violations) = tool.check_request(request) {
            let first = violations.first().map(ToString::to_string).unwrap_or_default();
            let mut error = error("VALIDATION_ERROR", &format!("The request breaks its schema at {first}"));
            error["details"] = json!({"side": "request", "issues": violations[..violations.len().min(5)]});
            return Err(error);
        }
        let Some(route) = request.get("push_notification_config") else { return Ok(()) };
        let problem = if !self.may_call(route["url"].as_str().unwrap_or_default()) {
            "This seller calls back only to loopback, unless started with `allow_remote_callbacks`"
        } else if tool.release() >= Release::V3_2 && route.get("operation_id").is_none() {
            "push_notification_config needs an operation_id"
        } else {
            return Ok(());
        };
        Err(error("INVALID_REQUEST", problem))
    }
}

pub(super) fn parse_request(bytes: &[u8]) -> Result<Value, Value> {
    match json::parse(bytes) {
        Ok(request) if request.is_object() => Ok(request),
        Ok(_) => Err(error("INVALID_REQUEST", "A request is a JSON object")),
        Err(cause) => Err(error("INVALID_REQUEST", &cause.to_string())),
    }
}
