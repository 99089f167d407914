//! A2A 0.3 and 1.0 over JSON-RPC: the card, messages, resumes and `GetTask`.

use std::sync::Arc;

use adcp_ledger_protocol::TaskStatus;
use axum::{Json, extract::State, http::HeaderMap, response::Response};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    A2aVersion::{self, V0_3, V1_0},
    Behaviour, Outcome, Shared,
    book::{Answer, NATIVE, Native},
    rpc::{self, INVALID_PARAMS, header},
    tools::{Call, Said, parse_request},
};
use crate::listener::hang_up;

const EXTENSION: &str = "https://adcontextprotocol.org/extensions/adcp/v3";

/// A JSON-RPC error's code and message.
type Refusal = (i64, &'static str);

const NO_SUCH_TASK: Refusal = (-32001, "Task not found");

#[derive(Default, Deserialize)]
#[serde(default)]
struct Params<'a> {
    id: String,
    #[serde(borrow)]
    message: Message<'a>,
    configuration: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Message<'a> {
    task_id: Option<String>,
    context_id: Option<String>,
    #[serde(borrow)]
    parts: Vec<Part<'a>>,
}

#[derive(Deserialize)]
struct Part<'a> {
    #[serde(borrow)]
    data: Option<Invocation<'a>>,
}

#[derive(Deserialize)]
struct Invocation<'a> {
    skill: String,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
}

pub(super) async fn card(State(seller): State<Arc<Shared>>, headers: HeaderMap) -> Json<Value> {
    let (options, url) = (&seller.options, format!("{}/", rpc::origin(&headers)));
    let skills = seller
        .tool_names()
        .map(|name| json!({"id": name, "name": name, "description": name, "tags": ["adcp"]}));
    let mut card = json!({
        "name": super::NAME,
        "description": "A scriptable AdCP seller",
        "version": env!("CARGO_PKG_VERSION"),
        "capabilities": {"streaming": false, "pushNotifications": options.native_push},
        "defaultInputModes": ["application/json"],
        "defaultOutputModes": ["application/json"],
        "skills": skills.collect::<Value>(),
    });
    if options.a2a_versions.contains(&V0_3) {
        (card["url"], card["protocolVersion"], card["preferredTransport"]) =
            (json!(url), json!("0.3.0"), json!("JSONRPC"));
    }
    if options.a2a_versions.contains(&V1_0) {
        let interface =
            |version| json!({"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version});
        card["supportedInterfaces"] = options.a2a_versions.iter().map(interface).collect();
        if options.a2a_extension {
            card["capabilities"]["extensions"] = json!([{"uri": EXTENSION, "required": true}]);
        }
    }
    if options.is_prebid() {
        card["supportedInterfaces"] = json!([{"url": url, "protocolVersion": "1.0"}]);
    }
    Json(card)
}

pub(super) async fn post(State(seller): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    let request = match seller.admit::<Params>(&headers, &body) {
        Ok(request) => request,
        Err(refusal) => return *refusal,
    };
    let version = if header(&headers, "a2a-version") == Some("1.0") { V1_0 } else { V0_3 };
    let params = request.params.unwrap_or_default();
    let context_id = params.message.context_id.clone();
    let exchange = Exchange { seller: &seller, headers: &headers, version };
    let task = match exchange.serve(&request.method, params).await {
        Ok(Said::Http(response)) => return response,
        Ok(Said::Task(task)) => Ok(task),
        Ok(Said::Response(response, is_error)) => Ok(version.passing_task(response, is_error, context_id)),
        Ok(Said::NoSuchTool) if seller.options.is_prebid() => Err((rpc::METHOD_NOT_FOUND, "Unknown skill")),
        Ok(Said::NoSuchTool) => Err((INVALID_PARAMS, "Unknown skill")),
        Err(refusal) => Err(refusal),
    };
    rpc::reply(match task {
        Ok(task) if request.method == "SendMessage" => rpc::result(&request.id, &version.envelope(task)),
        Ok(task) => rpc::result(&request.id, &task),
        Err((code, message)) => rpc::error(&request.id, code, message),
    })
}

struct Exchange<'a> {
    seller: &'a Arc<Shared>,
    headers: &'a HeaderMap,
    version: A2aVersion,
}

impl Exchange<'_> {
    async fn serve(&self, method: &str, params: Params<'_>) -> Result<Said, Refusal> {
        const WRONG_VERSION: Refusal = (-32009, "That A2A version is not served");
        if !self.seller.options.a2a_versions.contains(&self.version) {
            return Err(WRONG_VERSION);
        }
        if self.uses_extension()
            && !header(self.headers, "a2a-extensions").is_some_and(|on| on.contains(EXTENSION))
        {
            return Err((-32008, "The AdCP extension is required"));
        }
        match (self.version, method) {
            (V0_3, "message/send") | (V1_0, "SendMessage") => self.message(params).await,
            (V0_3, "tasks/get") | (V1_0, "GetTask") => self.task(&params.id, false),
            (V0_3, "tasks/cancel") | (V1_0, "CancelTask") => self.task(&params.id, true),
            (V0_3, "SendMessage" | "GetTask" | "CancelTask") => Err(WRONG_VERSION),
            _ => Err((rpc::METHOD_NOT_FOUND, "Method not found")),
        }
    }

    fn uses_extension(&self) -> bool {
        self.version == V1_0 && self.seller.options.a2a_extension
    }

    fn task(&self, id: &str, cancel: bool) -> Result<Said, Refusal> {
        let book = &mut *self.seller.book();
        let task = book.find(NATIVE, id).ok_or(NO_SUCH_TASK)?;
        if !cancel {
            book.totals.task_gets += 1;
            book.orders[book.tasks[task].write.order].polls += 1;
        } else if book.native_state(task).is_terminal() {
            return Err((-32002, "The Task is over"));
        } else {
            book.tasks[task].set(Answer::Bare(TaskStatus::Canceled));
        }
        let mut task = book.native_task(task, Some(self.version), &self.seller.options);
        if self.seller.options.is_prebid() {
            book.show_task_as_prebid(&mut task);
        }
        Ok(Said::Task(task))
    }

    async fn message(&self, params: Params<'_>) -> Result<Said, Refusal> {
        let Params { message, configuration, .. } = params;
        let invocation = message.parts.into_iter().find_map(|part| part.data);
        let invocation = invocation.ok_or((INVALID_PARAMS, "A message needs a data part with a skill"))?;
        let bytes = match (self.uses_extension(), invocation.input, invocation.parameters) {
            (true, Some(request), None) | (false, None, Some(request)) => request.get().as_bytes(),
            (true, ..) => return Err((INVALID_PARAMS, "The request goes in `input`")),
            (false, ..) => return Err((INVALID_PARAMS, "The request goes in `parameters`")),
        };
        if let Some(task) = &message.task_id {
            let said = self.resume(task, message.context_id.as_deref(), &invocation.skill, bytes);
            self.seller.replies.pass().await;
            return said;
        }
        let member =
            if self.version == V1_0 { "taskPushNotificationConfig" } else { "pushNotificationConfig" };
        let push = configuration.get(member).cloned();
        match &push {
            Some(_) if !self.seller.options.native_push => return Err((-32003, "Push is not supported")),
            Some(route) if !self.seller.may_call(route["url"].as_str().unwrap_or_default()) => {
                return Err((INVALID_PARAMS, "This seller pushes only to loopback"));
            }
            _ => {}
        }
        let native = Some(Native { version: self.version, context_id: message.context_id, push });
        Ok(self
            .seller
            .call(Call { tool: &invocation.skill, bytes, origin: &rpc::origin(self.headers), native })
            .await)
    }

    /// Every resume is recorded, refused or not, so that a test can tell whether one was sent twice.
    fn resume(&self, id: &str, context_id: Option<&str>, skill: &str, bytes: &[u8]) -> Result<Said, Refusal> {
        let request = parse_request(bytes).map_err(|_| (INVALID_PARAMS, "A request is a JSON object"))?;
        let book = &mut *self.seller.book();
        let task = book.find(NATIVE, id).ok_or(NO_SUCH_TASK)?;
        let (write, packed) = (book.tasks[task].write.clone(), book.pack(bytes));
        book.totals.resumes += 1;
        book.orders[write.order].resumes.push(packed.clone());
        let first = book.orders[write.order].resumes.len() == 1;
        if first && write.behaviour == Behaviour::DropResume {
            return Ok(Said::Http(hang_up()));
        }
        let state = book.native_state(task);
        if !state.is_pause() {
            return Err((-32004, "The Task is not waiting for input"));
        }
        if context_id != Some(&book.context_id(task)) || skill != write.tool.name() {
            return Err((INVALID_PARAMS, "A resume repeats the Task's contextId and skill"));
        }
        self.seller
            .check(write.tool, &request)
            .map_err(|_| (INVALID_PARAMS, "A resume is a whole, valid request"))?;

        book.orders[write.order].executions += 1;
        let record = &mut book.tasks[task];
        record.write.request = packed;
        if record.pauses < write.behaviour.pauses() {
            record.set(Answer::Bare(state));
        } else {
            book.advance(task, Outcome::Completed, &request);
        }
        if first && matches!(write.behaviour, Behaviour::LostResume | Behaviour::LostResume2) {
            return Ok(Said::Http(hang_up()));
        }
        Ok(Said::Task(book.native_task(task, Some(self.version), &self.seller.options)))
    }
}
