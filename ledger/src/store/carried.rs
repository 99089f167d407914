//! A newer release's fields inside a lease or errands. The state machine copies those two as plain
//! values, with no room for more, so their fields are carried past it from the read to the write.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::{operations::commit::to_json, rules::machine::Operation};

/// Nearly always nothing.
#[derive(Clone, Default)]
pub(crate) struct Carried(Option<Arc<Fields>>);

struct Fields {
    lease_id: Option<u64>,
    lease: Map<String, Value>,
    errands: Map<String, Value>,
}

impl Carried {
    /// What `document` holds in those two places and `op` does not.
    pub(crate) fn of(document: &str, op: &Operation) -> Self {
        if op.lease.is_none() && !document.contains("\"errands\"") {
            return Self(None);
        }
        let stored: Value = serde_json::from_str(document).unwrap_or_default();
        let unknown = |name: &str, known: Value| -> Map<_, _> {
            let members = stored[name].as_object().into_iter().flatten();
            members
                .filter(|(name, _)| known.get(name).is_none())
                .map(|(a, b)| (a.clone(), b.clone()))
                .collect()
        };
        let (lease, errands) = (unknown("lease", json!(op.lease)), unknown("errands", json!(op.errands)));
        let has_any = !(lease.is_empty() && errands.is_empty());
        Self(has_any.then(|| Arc::new(Fields { lease_id: op.lease.map(|it| it.id), lease, errands })))
    }

    /// The document to store for `op`. A lease's fields end with that lease.
    pub(crate) fn document(&self, op: &Operation) -> String {
        let Some(fields) = &self.0 else { return to_json(op) };
        let mut document = json!(op);
        if op.lease.map(|it| it.id) == fields.lease_id {
            fields.lease.iter().for_each(|(name, value)| document["lease"][name] = value.clone());
        }
        if !fields.errands.is_empty() {
            document["errands"] = json!(op.errands);
            fields.errands.iter().for_each(|(name, value)| document["errands"][name] = value.clone());
        }
        document.to_string()
    }
}
