//! Members that a newer release stored in a document. This one keeps them, so that two releases can share a database.

use serde::Serialize;
use serde_json::{Value, json};

use super::json::to_json;

/// The members of a stored document that were passed over when it was read, each under the names that lead to it.
#[derive(Clone, Default)]
pub(crate) struct Newer(Vec<(Vec<String>, Value)>);

impl Newer {
    pub(crate) fn of(stored: &str, read: &impl Serialize) -> Self {
        let mut newer = Self::default();
        if to_json(read) != stored {
            newer.collect(&[], serde_json::from_str(stored).unwrap_or_default(), &json!(read));
        }
        newer
    }

    fn collect(&mut self, path: &[String], stored: Value, read: &Value) {
        let Value::Object(members) = stored else { return };
        for (name, member) in members {
            let known = read.get(&name);
            let path = [path, &[name]].concat();
            match known {
                Some(known) => self.collect(&path, member, known),
                None => self.0.push((path, member)),
            }
        }
    }

    /// The document to store. A member is dropped with the object that it was in.
    pub(crate) fn put_into(&self, document: &impl Serialize) -> String {
        if self.0.is_empty() {
            return to_json(document);
        }
        let mut document = json!(document);
        for (path, member) in &self.0 {
            let Some((name, parents)) = path.split_last() else { continue };
            let parent = parents.iter().try_fold(&mut document, |value, name| value.get_mut(name));
            if let Some(Value::Object(members)) = parent {
                members.entry(name).or_insert_with(|| member.clone());
            }
        }
        document.to_string()
    }
}
