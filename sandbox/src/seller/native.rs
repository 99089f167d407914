//! How an A2A Task looks on the wire, in each version.

use adcp_ledger_protocol::TaskStatus;
use serde_json::{Value, json};

use super::{
    A2aVersion::{self, V0_3, V1_0},
    SellerOptions,
    book::{Answer, Book, NATIVE},
};
use crate::goods::object;

impl A2aVersion {
    /// A Task as a message's result or a push carries it.
    pub(super) fn envelope(self, task: Value) -> Value {
        if self == V1_0 { object([("task", task)]) } else { task }
    }

    /// A finished Task around a response, which the seller does not keep.
    pub(super) fn passing_task(self, response: Value, is_error: bool, context_id: Option<String>) -> Value {
        let id = uuid::Uuid::new_v4().to_string();
        let state = if is_error { TaskStatus::Failed } else { TaskStatus::Completed };
        let mut task = self.task(&id, context_id.unwrap_or_else(|| format!("ctx_{id}")), state);
        task["artifacts"] = vec![self.artifact("result", self.part("data", response))].into();
        task
    }

    fn task(self, id: &str, context_id: String, state: TaskStatus) -> Value {
        let mut state = json!(state);
        if self == V1_0 {
            state =
                format!("TASK_STATE_{}", state.as_str().unwrap_or_default().to_uppercase().replace('-', "_"))
                    .into();
        }
        let status = object([("state", state)]);
        object([self.kind("task"), ("id", id.into()), ("contextId", context_id.into()), ("status", status)])
    }

    fn artifact(self, id: &str, part: Value) -> Value {
        object([("artifactId", id.into()), ("parts", vec![part].into())])
    }

    fn part(self, kind: &'static str, content: Value) -> Value {
        object([self.kind(kind), (kind, content)])
    }

    fn kind(self, kind: &str) -> (&'static str, Value) {
        ("kind", (self == V0_3).then_some(kind).into())
    }
}

impl Book {
    /// A Task that only wraps a reply is over, whatever that reply says.
    pub(super) fn native_state(&self, task: usize) -> TaskStatus {
        let record = &self.tasks[task];
        match record.answer {
            Answer::Error(_) => TaskStatus::Failed,
            Answer::Bare(status) if self.orders[record.write.order].tasks.contains(&task) => status,
            _ => TaskStatus::Completed,
        }
    }

    pub(super) fn context_id(&self, task: usize) -> String {
        let chosen = self.tasks[task].native.as_ref().and_then(|native| native.context_id.clone());
        chosen.unwrap_or_else(|| self.id("ctx", task))
    }

    /// A Task as it stands, by default in the version that opened it.
    pub(super) fn native_task(
        &self,
        task: usize,
        version: Option<A2aVersion>,
        options: &SellerOptions,
    ) -> Value {
        let record = &self.tasks[task];
        let response = self.render(&record.write, &self.unpack(&record.write.request), &record.answer);
        let version = version.or(record.native.as_ref().map(|native| native.version)).unwrap_or(V1_0);
        self.wrap(task, response, version, options)
    }

    /// A Task around its already rendered `response`.
    pub(super) fn wrap(
        &self,
        position: usize,
        response: Value,
        version: A2aVersion,
        options: &SellerOptions,
    ) -> Value {
        let (record, id, state) =
            (&self.tasks[position], self.id(NATIVE, position), self.native_state(position));
        let mut task = version.task(&id, self.context_id(position), state);
        task["status"]["timestamp"] = json!(record.updated);
        if options.task_revisions {
            task["metadata"] = json!({"revision": record.revision});
        }
        let data = version.part("data", response);
        if state.is_pause() {
            let text = version.part("text", format!("Approval {} needed", record.pauses).into());
            task["status"]["message"] = object([
                version.kind("message"),
                ("messageId", format!("{id}_pause_{}", record.pauses).into()),
                ("role", if version == V1_0 { "ROLE_AGENT" } else { "agent" }.into()),
                ("parts", vec![data, text].into()),
            ]);
        } else if matches!(state, TaskStatus::Completed | TaskStatus::Failed) {
            let late = || version.artifact("late", version.part("text", "The signed insertion order".into()));
            let artifacts =
                [version.artifact("result", data)].into_iter().chain(record.late_artifact.then(late));
            task["artifacts"] = artifacts.collect();
        }
        task
    }
}
