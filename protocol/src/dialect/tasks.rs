//! The answer to a poll, from sellers whose tasks are steps in a workflow, as Prebid's are.

use serde_json::{Map, Value, json};

use crate::{AdcpError, client::whole_words};

/// The `status` of a task that a person has approved, whose `result` names its media buy and nothing else.
/// The seller books only after approving, and that can fail, so it is no outcome.
pub const APPROVED: &str = "approved";

/// Puts a workflow step in the protocol's words.
pub(crate) fn mend_task(task: &mut Map<String, Value>) {
    // It echoes the request, secrets and all.
    task.remove("request_data");
    let data = task.remove("response_data").filter(|data| data.as_object().is_some_and(|it| !it.is_empty()));
    if let Some(data) = data {
        task.entry("result").or_insert(data);
    }
    let objects = task.get("associated_objects").and_then(Value::as_array).into_iter().flatten();
    let buys: Vec<_> = objects.filter(|it| it["type"] == "media_buy").map(|it| it["id"].clone()).collect();
    let status = task.get("status").and_then(Value::as_str).unwrap_or_default();
    let code = match (status, &buys[..]) {
        (APPROVED, [buy]) => return drop(task.insert("result".into(), json!({"media_buy_id": buy}))),
        ("rejected", _) => "TASK_REJECTED",
        ("failed", []) => "TASK_FAILED",
        // It got as far as making a buy, and does not say what became of that.
        ("failed", _) => AdcpError::IN_PLAIN_WORDS,
        _ => return,
    };
    let has_its_own = |holder: &Map<String, Value>| {
        ["error", "errors", "adcp_error"].iter().any(|name| holder.get(*name).is_some_and(|it| !it.is_null()))
    };
    if let Some(words) = task.get("error_message").and_then(Value::as_str)
        && !has_its_own(task)
        && !task.get("result").and_then(Value::as_object).is_some_and(has_its_own)
    {
        task.insert("error".into(), AdcpError::new(code, &whole_words(words)).to_value());
    }
}
