//! Which tools an agent is offered, and where a call to each goes.

use std::sync::Arc;

use adcp_ledger_http::{Received, SMALL_BODY_BYTES};
use adcp_ledger_protocol::{Tool, json};
use bytes::Bytes;
use serde_json::{Value, json, value::to_raw_value};

use crate::{gateway::Agent, refusal::Refusal};

/// The names that SDKs give to a poll, the standard one first.
const POLLS: [&str; 4] = ["get_task_status", "tasks_get", "tasks/get", "get_task"];

/// A call to a tool, with the room that its request was parsed in.
pub(crate) struct Call {
    tool: String,
    request: Result<Value, Refusal>,
    traceparent: Option<String>,
    room: Arc<Received>,
}

impl Call {
    pub(crate) fn read(
        tool: String,
        arguments: &str,
        traceparent: Option<String>,
        room: Arc<Received>,
    ) -> Self {
        let request = match json::parse(arguments.as_bytes()) {
            Ok(request) if request.is_object() => Ok(request),
            Ok(_) => Err(Refusal::invalid("", "must be an object")),
            Err(error) => Err(Refusal::invalid("", format!("are not valid JSON: {error}"))),
        };
        Self { tool, request, traceparent, room }
    }
}

enum Route {
    Poll,
    Tasks,
    Write(&'static Tool),
    Read,
}

impl Agent<'_> {
    fn route(&self, name: &str) -> Option<Route> {
        match self.relay.seller().endpoint.release.tool(name) {
            Some(tool) => Some(Route::Write(tool)),
            None if POLLS.contains(&name) => Some(Route::Poll),
            None if name == "list_tasks" => Some(Route::Tasks),
            None => self.relay.tools().any(|read| read == name).then_some(Route::Read),
        }
    }

    /// The MCP result of a call. A refusal is a result too, so that a model gets to read it.
    pub(crate) async fn call(&self, Call { tool, request, traceparent, room }: Call) -> Bytes {
        let request = match request {
            Ok(request) => request,
            Err(refusal) => return refusal.result(None),
        };
        let context = request.get("context").filter(|context| context.is_object());
        let context = context.and_then(|context| to_raw_value(context).ok());
        let context = context.as_deref();
        // A large context is kept until it is echoed, so it keeps its room.
        let _kept = context.is_some_and(|it| it.get().len() > SMALL_BODY_BYTES).then(|| room.clone());
        let answer = match self.route(&tool) {
            Some(Route::Write(tool)) => self.write(tool, request, context, traceparent, room).await,
            Some(Route::Tasks) => self.list_tasks(request, context).await,
            Some(route) => {
                // The seller's reply needs room to be parsed in, and both calls drop the request at once.
                room.rest();
                match route {
                    Route::Poll => self.poll(request, context).await,
                    _ => self.read(&tool, request).await,
                }
            }
            None => Err(Refusal::terminal("UNSUPPORTED_FEATURE", "Unknown tool: it is not in tools/list.")),
        };
        answer.unwrap_or_else(|refusal| refusal.result(context))
    }

    /// The seller's own tools, less those that are not served.
    pub(crate) async fn tools(&self) -> Result<Value, Refusal> {
        let mut tools = self.relay.listing().await??;
        if tools.is_empty() {
            let writes = self.relay.seller().endpoint.release.tools().map(|tool| -> &str { tool.name() });
            let blank = |name| json!({"name": name, "inputSchema": {"type": "object"}});
            tools.extend(self.relay.tools().chain(writes).map(blank));
        }
        tools.retain_mut(|tool| match tool["name"].as_str().and_then(|name| self.route(name)) {
            None | Some(Route::Poll) => false,
            Some(route) => {
                amend(tool, &route);
                true
            }
        });
        tools.extend(POLLS[..2].iter().map(|name| poll_tool(name)));
        Ok(tools.into())
    }
}

fn amend(tool: &mut Value, route: &Route) {
    // A client would check the gateway's own answers against the first, and start MCP tasks for the second.
    if let Some(members) = tool.as_object_mut() {
        members.retain(|name, _| !matches!(name.as_str(), "outputSchema" | "execution"));
    }
    if matches!(route, Route::Write(_)) && tool["inputSchema"]["properties"]["idempotency_key"].is_null() {
        let description = tool["description"].as_str().unwrap_or_default();
        let note =
            "Needs `idempotency_key`: a new UUID for each write, and the same one when you repeat a call.";
        tool["description"] = format!("{description} {note}").trim_start().into();
    }
}

fn poll_tool(name: &str) -> Value {
    json!({
        "name": name,
        "description": "Gives the status of a call that answered `submitted`, and its result once it is over.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "task_id": {"type": "string"},
                "include_result": {"type": "boolean"},
                "account": {"type": "object"},
                "context": {"type": "object"},
            },
            "required": ["task_id"],
            "additionalProperties": true,
        },
        "annotations": {"readOnlyHint": true},
    })
}
