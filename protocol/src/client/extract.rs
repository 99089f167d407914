//! Finds the AdCP payload and errors inside MCP and A2A messages. Nothing here does I/O.

use std::collections::HashSet;

use bytes::Bytes;
use serde_json::Value;

use crate::{AdcpError, NativeTask, Reply, TaskStatus, json};

/// The largest MCP text item that is tried as JSON.
const MAX_TEXT_BYTES: usize = 1 << 20;

const A2A_WRAPPERS: [&str; 4] = ["task", "statusUpdate", "artifactUpdate", "message"];

/// Reads the `result` of an MCP `tools/call`.
pub fn mcp(raw: Bytes, mut result: Value) -> Reply {
    let structured = Some(take(&mut result, "structuredContent")).filter(Value::is_object);
    let plain = items(&result["content"])
        .iter()
        .filter(|item| item["type"] == "text")
        .filter_map(|item| item["text"].as_str().filter(|text| text.len() <= MAX_TEXT_BYTES));
    let mut texts =
        plain.clone().filter_map(|text| json::parse(text.as_bytes()).ok().filter(Value::is_object));
    let text = || Some(plain.collect::<Vec<_>>().join("\n")).filter(|text| !text.trim().is_empty());
    if result["isError"] == true {
        return Reply {
            text: text(),
            ..failed(raw, &structured.into_iter().chain(texts).collect::<Vec<_>>())
        };
    }
    let is_payload = |object: &Value| lone_key(object) != Some("adcp_error");
    let payload = match structured {
        Some(object) => Some(object).filter(is_payload),
        None => texts.find(is_payload),
    };
    let errors = payload.iter().filter_map(adcp_error).collect();
    Reply { raw, text: payload.is_none().then(text).flatten(), payload, errors, ..Reply::default() }
}

/// A JSON-RPC message with its result left empty, if that is an MCP result and no error. Skipping a
/// result takes a fraction of the time that parsing it does, and no memory.
pub(super) fn outline_of_success(raw: &[u8]) -> Option<Value> {
    #[derive(serde::Deserialize)]
    struct Message {
        id: String,
        result: Outcome,
        error: Option<serde::de::IgnoredAny>,
    }
    #[derive(serde::Deserialize)]
    struct Outcome {
        #[serde(rename = "isError")]
        is_error: Option<bool>,
    }
    let Message { id, result, error } = serde_json::from_slice(raw).ok()?;
    (error.is_none() && result.is_error != Some(true)).then(|| serde_json::json!({"id": id, "result": {}}))
}

/// Reads the `error` of a JSON-RPC response, if it carries an AdCP error.
pub fn rpc_error(raw: Bytes, error: &Value) -> Option<Reply> {
    Some(failed(raw, std::slice::from_ref(&error["data"]))).filter(|reply| !reply.errors.is_empty())
}

/// Reads an A2A Task, update or Message of either version, bare or wrapped once.
pub fn a2a(raw: Bytes, mut result: Value) -> Option<Reply> {
    let wrapper = A2A_WRAPPERS.into_iter().find(|wrapper| lone_key(&result) == Some(wrapper));
    let mut task = match wrapper {
        Some(wrapper) => take(&mut result, wrapper),
        None => result,
    };
    if !["id", "taskId", "status", "parts"].iter().any(|member| task.get(member).is_some()) {
        return None;
    }
    let artifacts = take(&mut task, "artifacts");
    let status = &task["status"];
    let state = match wrapper.or(task["kind"].as_str()) {
        Some("artifactUpdate" | "artifact-update" | "message") => TaskStatus::Unknown,
        _ => status["state"].as_str().and_then(task_state).unwrap_or(TaskStatus::Unknown),
    };
    let message = &status["message"];
    let payload = match state {
        TaskStatus::Unknown => None,
        state if state.is_terminal() => data_parts(&artifacts[0]).next_back().or(data_parts(message).next()),
        _ => data_parts(message).next(),
    };
    let payload = payload.filter(|data| lone_key(data) != Some("response") || !data["response"].is_object());
    let errors = items(&artifacts).iter().chain([message]).flat_map(data_parts).filter_map(adcp_error);
    let text: Vec<_> = items(&message["parts"]).iter().filter_map(|part| part["text"].as_str()).collect();
    let id = |member: &str| task[member].as_str().filter(|id| !id.is_empty()).map(str::to_owned);
    Some(Reply {
        raw,
        // A copy, because the artifacts are handed over whole as well.
        payload: payload.cloned(),
        errors: errors.collect(),
        native: Some(NativeTask {
            id: id("taskId").or_else(|| id("id")),
            context_id: id("contextId"),
            state,
            revision: json::whole_number(&task["metadata"]["revision"]),
            status_digest: json::digest(status),
            text: (!text.is_empty()).then(|| text.join("\n")),
            artifacts,
        }),
        ..Reply::default()
    })
}

/// Reads a native push body in either version's shapes; `None` if it names no Task. For an
/// `artifactUpdate` or a `message`, the state is `Unknown` and the Task id is still given.
pub fn read_push(raw: Bytes, body: Value) -> Option<Reply> {
    a2a(raw, body).filter(|reply| reply.native.as_ref().is_some_and(|task| task.id.is_some()))
}

/// A failed call with each distinct `adcp_error` of these objects, then each member of their `errors`.
pub(super) fn failed(raw: Bytes, objects: &[Value]) -> Reply {
    let listed = objects.iter().flat_map(|object| items(&object["errors"]));
    let all = objects.iter().map(|object| &object["adcp_error"]).chain(listed);
    let mut seen = HashSet::new();
    let errors = all.filter(|error| seen.insert(*error)).filter_map(AdcpError::parse).collect();
    Reply { raw, is_error: true, errors, ..Reply::default() }
}

/// The members of an array, and none of anything else.
pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Moves a member out of an object. Anything else gives null.
pub(super) fn take(object: &mut Value, member: &str) -> Value {
    object.get_mut(member).map(Value::take).unwrap_or_default()
}

fn adcp_error(object: &Value) -> Option<AdcpError> {
    AdcpError::parse(&object["adcp_error"])
}

fn lone_key(value: &Value) -> Option<&str> {
    value.as_object().filter(|object| object.len() == 1)?.keys().next().map(String::as_str)
}

fn data_parts(holder: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    items(&holder["parts"]).iter().map(|part| &part["data"]).filter(|data| data.is_object())
}

fn task_state(text: &str) -> Option<TaskStatus> {
    TaskStatus::parse(
        &text.strip_prefix("TASK_STATE_").unwrap_or(text).to_ascii_lowercase().replace('_', "-"),
    )
}
