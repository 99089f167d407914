//! The dialect of Prebid's sales agent 2.0.0, as seen on the wire. Each method rewords what the
//! ordinary seller says.

use std::sync::Arc;

use adcp_ledger_protocol::{Release, TaskStatus};
use axum::http::HeaderMap;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    A2aVersion, Behaviour, Callback, DeliveryDefault, Dialect, PollTool, SellerError, SellerOptions, Shared,
    book::{Answer, BUY, Book, NATIVE, TASK, Write},
    effects::error,
    tools::{Call, Said, parse_request},
};
use crate::goods::{items, object};

const TOOLS: [&str; 8] = [
    "get_adcp_capabilities",
    "get_media_buys",
    "get_media_buy_delivery",
    "get_task",
    "create_media_buy",
    "update_media_buy",
    "sync_creatives",
    "sync_accounts",
];
const LISTED: [&str; 6] = ["media_buy_id", "status", "currency", "total_budget", "created_at", "updated_at"];
const REASON: &str = "The order did not pass review";

impl SellerOptions {
    /// A seller like Prebid's sales agent 2.0.0. Its `unconfirmed` behaviour holds a buy for approval.
    pub fn prebid() -> Self {
        let others = Release::V3_1.tools().map(|tool| tool.name()).filter(|name| !TOOLS.contains(name));
        Self {
            dialect: Dialect::Prebid,
            releases: vec![Release::V3_1],
            poll_tool: PollTool::GetTask,
            disabled_tools: others.map(Into::into).collect(),
            page_size: usize::MAX,
            replay_changes: false,
            check_revisions: false,
            delivery_default: DeliveryDefault::Last30Days,
            event_stream: true,
            a2a_versions: vec![A2aVersion::V1_0],
            native_push: true,
            task_revisions: false,
            signed_callbacks: false,
            callback_attempts: 3,
            ..Self::default()
        }
    }

    pub(super) fn is_prebid(&self) -> bool {
        self.dialect == Dialect::Prebid
    }
}

impl Shared {
    pub(super) async fn call_as_prebid(self: &Arc<Self>, call: Call<'_>) -> Said {
        let (tool, request) = (call.tool, parse_request(call.bytes).unwrap_or_default());
        let native = call.native.clone();
        match tool {
            "get_media_buys" if request.get("account").is_some() => {
                return Said::error(
                    &error("UNSUPPORTED_FEATURE", "This list cannot be narrowed to an account"),
                    &request,
                );
            }
            "get_task" if native.is_some() => return Said::NoSuchTool,
            _ => {}
        }
        let mut said = self.call_plainly(call).await;
        let mut book = self.book();
        let order = book.orders.iter().rposition(|order| request["idempotency_key"] == *order.key);
        let bought = order.and_then(|order| book.orders[order].last.clone());
        let bought = bought.filter(|(_, answer)| matches!(answer, Answer::Bought(_))).map(|(write, _)| write);
        if let Some((write, push)) = bought.as_ref().zip(native.and_then(|native| native.push)) {
            book.push_routes.insert(write.order, push);
        }
        let held = bought.as_ref().and_then(|write| book.held_task(write));
        match (&mut said, held) {
            (Said::Task(task), Some(_)) => keep_submitted(task),
            (Said::Response(response, false), Some(task)) => {
                *response = json!({"status": "submitted", "task_id": book.id(TASK, task), "context": request["context"]});
            }
            (Said::Response(response, false), None) => book.reword(tool, &request, response),
            _ => {}
        }
        // A buy that is booked at once draws callbacks too, which say nothing.
        let empty = bought.filter(|_| held.is_none()).and_then(|write| {
            let answer = Answer::Done(json!({}).into());
            let mut callback =
                book.callback(&write, &request, &answer, book.id("step", write.order), Timestamp::now())?;
            callback.body["result"] = json!({});
            Some(callback)
        });
        for mut callback in std::iter::repeat_n(empty, 2).flatten() {
            callback.rekeyed = true;
            let seller = self.clone();
            self.spawn(async move { seller.deliver(callback).await });
        }
        said
    }

    /// The headers and bytes of a callback. An HMAC covers compact JSON, and spaced JSON is sent.
    pub(super) fn word_as_prebid(
        &self,
        callback: &mut Callback,
    ) -> Result<(HeaderMap, Vec<u8>), SellerError> {
        let body = &mut callback.body;
        body.as_object_mut().map(|members| members.remove("operation_id"));
        if body["status"] == "rejected" {
            body["result"] =
                json!({"errors": [{"code": "POLICY_VIOLATION", "message": format!("Rejected: {REASON}")}]});
        } else if let Some(status) = body["result"].get_mut("media_buy_status") {
            *status = "completed".into();
        }
        if let Some(route) = self.book().push_routes.get(&callback.order) {
            let artifacts = json!([{"artifactId": "result", "parts": [{"data": body["result"]}]}]);
            let status = json!({"state": body["status"], "timestamp": body["timestamp"]});
            *body = json!({"id": body["task_id"], "contextId": "ctx_step", "status": status, "artifacts": artifacts});
            callback.url = route["url"].as_str().unwrap_or_default().into();
            callback.authentication = route["authentication"].clone();
        }
        let headers = self.headers(callback, callback.body.to_string().as_bytes())?;
        Ok((headers, format!("{:#}", callback.body).into()))
    }
}

impl Book {
    /// The task under which a write's buy is, or was, held for approval.
    fn held_task(&self, write: &Write) -> Option<usize> {
        self.orders[write.order].tasks.first().copied().filter(|_| write.behaviour == Behaviour::Unconfirmed)
    }

    /// The Task of a held buy never moves, whatever is decided.
    pub(super) fn show_task_as_prebid(&self, task: &mut Value) {
        let position = task["id"].as_str().and_then(|id| self.find(NATIVE, id));
        if position.is_some_and(|position| self.held_task(&self.tasks[position].write).is_some()) {
            keep_submitted(task);
        }
    }

    fn reword(&self, tool: &str, request: &Value, response: &mut Value) {
        match tool {
            "get_adcp_capabilities" => {
                response["adcp"]["supported_versions"] = Value::Null;
                add_nulls(response, &["webhook_signing", "identity", "payload", "task_id", "errors"]);
            }
            "get_media_buys" => {
                let buys: Value = items(&response["media_buys"]).iter().map(listing).collect();
                *response = json!({"media_buys": buys, "errors": null, "context": null});
            }
            "get_task" => {
                let task = request["task_id"].as_str().and_then(|id| self.find(TASK, id));
                let Some(task) = task.map(|task| &self.tasks[task]) else { return };
                if self.held_task(&task.write).is_none() {
                    return;
                }
                let buy = self.orders[task.write.order].buys.first().map(|buy| self.id(BUY, *buy));
                (response["status"], response["error_message"]) = match task.status() {
                    TaskStatus::Completed => ("approved".into(), Value::Null),
                    status if status.is_terminal() => ("rejected".into(), REASON.into()),
                    _ => ("requires_approval".into(), Value::Null),
                };
                response["request_data"] = self.unpack(&task.write.request);
                response["response_data"] = json!({});
                response["associated_objects"] =
                    json!([{"type": "media_buy", "id": buy, "action": "create"}]);
            }
            "sync_creatives" | "sync_accounts" => {
                add_nulls(response, &["adcp_version", "dry_run", "sandbox", "ext"]);
                for creative in
                    response.get_mut("creatives").and_then(Value::as_array_mut).into_iter().flatten()
                {
                    add_nulls(creative, &["account", "status", "platform_id", "preview_url", "assigned_to"]);
                }
            }
            _ => {}
        }
    }
}

fn keep_submitted(task: &mut Value) {
    *task = json!({"id": task["id"], "contextId": task["contextId"], "status": {"state": "TASK_STATE_SUBMITTED"}});
}

fn add_nulls(holder: &mut Value, names: &[&str]) {
    names.iter().for_each(|name| holder[*name] = Value::Null);
}

/// No marker, flight, revision or confirmation; and a package's budget only if its buy was held.
fn listing(buy: &Value) -> Value {
    let package = |it: &Value| {
        let budget = Some(it["budget"].clone()).filter(|_| buy["status"] != "pending_creatives");
        object([
            ("package_id", it["package_id"].clone()),
            ("product_id", it["product_id"].clone()),
            ("budget", budget.into()),
        ])
    };
    let mut listing = object(LISTED.map(|name| (name, buy[name].clone())));
    if buy["status"] == "pending_start" && buy["confirmed_at"].is_string() {
        listing["updated_at"] = buy["confirmed_at"].clone();
    }
    listing["packages"] = items(&buy["packages"]).iter().map(package).collect();
    listing
}
