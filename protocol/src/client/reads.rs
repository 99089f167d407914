//! Reads, worded as this seller answers them. The wording is learned from its refusals.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{MutexGuard, PoisonError},
};

use serde_json::{Map, Value};

use super::{extract::items, link::Link};
use crate::{Capabilities, Failure, Reply, dialect::Complaint, json};

/// Members that a read can do without, by their path. Leaving one out never narrows the answer.
const OPTIONAL: [&str; 7] = [
    "adcp_version",
    "adcp_major_version",
    "pagination/max_results",
    "include_history",
    "include_result",
    "include_snapshot",
    "account",
];
/// More rewordings than any one read can need.
const MAX_REWORDINGS: usize = OPTIONAL.len() + 2;
const MAX_MOVED_ACCOUNTS: usize = 1024;

/// How one tool has to be asked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Wording {
    /// The members that the seller refuses, by their path.
    pub without: BTreeSet<&'static str>,
    /// The version to pin instead of the configured one, which the seller refuses.
    pub version: Option<String>,
}

impl Wording {
    /// For a tool that takes these members and no others.
    pub(super) fn with_only(members: &[String]) -> Self {
        let is_refused = |path: &&str| !members.iter().any(|it| path.split('/').next() == Some(it));
        Self { without: OPTIONAL.into_iter().filter(is_refused).collect(), version: None }
    }

    fn apply(&self, mut members: Map<String, Value>) -> Map<String, Value> {
        if let Some(version) = &self.version {
            members.insert("adcp_version".into(), version.as_str().into());
        }
        for path in &self.without {
            let (name, inner) = path.split_once('/').unwrap_or((path, ""));
            let is_emptied = |holder: &mut Map<_, _>| holder.remove(inner).is_some() && holder.is_empty();
            if inner.is_empty()
                || members.get_mut(name).and_then(Value::as_object_mut).is_some_and(is_emptied)
            {
                members.remove(name);
            }
        }
        members
    }

    /// Takes in a refusal of `sent`. Whether there is now another wording to try.
    fn learn(&mut self, sent: &Value, complaint: &Complaint) -> bool {
        let before = self.clone();
        let present = OPTIONAL.into_iter().filter(|path| sent.pointer(&format!("/{path}")).is_some());
        if let Some(error) = complaint.error.as_ref().filter(|it| it.code() == "VERSION_UNSUPPORTED") {
            let error = error.to_value();
            let listed = items(&error["details"]["supported_versions"]).iter().filter_map(Value::as_str);
            match listed.filter(|it| it.starts_with("3.") && it.len() <= 32).max() {
                Some(version) if self.version.is_none() => self.version = Some(version.into()),
                _ => self.without.extend(present.filter(|path| *path == "adcp_version")),
            }
            return *self != before;
        }
        // An account that is merely wrong must stay: without it, the answer could be about another.
        self.without.extend(present.clone().filter(|path| match *path {
            "account" => complaint.has_no_place_for(path),
            _ => path.split('/').any(|member| complaint.names(member)),
        }));
        if *self == before && complaint.is_unsupported() && !complaint.names("status_filter") {
            // It does not say what is unsupported.
            self.without.extend(present.rev().find(|path| !path.starts_with("adcp_")));
        }
        *self != before
    }
}

impl Link {
    /// Calls a read tool with the version pin added, rewording the call for as long as the seller's
    /// refusals show how. A wording is kept once it has been answered.
    pub async fn read(&self, tool: &str, arguments: Value) -> Result<Reply, Failure> {
        self.read_under(self.signing_needs().await?.as_deref(), tool, arguments).await
    }

    pub async fn read_under(
        &self,
        capabilities: Option<&Capabilities>,
        tool: &str,
        arguments: Value,
    ) -> Result<Reply, Failure> {
        let mut members = if let Value::Object(members) = arguments { members } else { Map::new() };
        members.entry("adcp_version").or_insert(self.endpoint.version().to_string().into());
        members.entry("adcp_major_version").or_insert(3.into());
        let mut wording = self.wordings().get(tool).cloned().unwrap_or_default();
        let (account, mut rewordings) = (members.get("account").cloned(), 0);
        loop {
            members.extend(account.iter().map(|account| ("account".into(), self.current_account(account))));
            let sent = Value::Object(wording.apply(members.clone()));
            let bytes = json::canonical(&sent);
            let outcome =
                self.ask_under(capabilities, |route| Ok(route.call(tool, &bytes, None, None)), Self::reply);
            let outcome = outcome.await.map(|reply| reply.mended(tool));
            let complaint = Complaint::of(&outcome);
            match complaint.as_ref().filter(|it| !it.code().is_some_and(|code| code.ends_with("_NOT_FOUND")))
            {
                None if rewordings > 0 && outcome.is_ok() => {
                    drop(self.wordings().insert(tool.into(), wording))
                }
                None => {}
                Some(it) if rewordings < MAX_REWORDINGS && self.learn_of_move(&sent["account"], it) => {
                    rewordings += 1;
                    continue;
                }
                Some(it)
                    if rewordings < MAX_REWORDINGS && !it.denies_tool(tool) && wording.learn(&sent, it) =>
                {
                    rewordings += 1;
                    continue;
                }
                // The seller may have come to want what it once refused.
                Some(_) => drop(self.wordings().remove(tool)),
            }
            return outcome;
        }
    }

    /// The reference under which the seller now knows this account.
    pub fn current_account(&self, account: &Value) -> Value {
        let moved = self.moved_accounts.lock().unwrap_or_else(PoisonError::into_inner);
        moved.get(account).unwrap_or(account).clone()
    }

    /// Whether the seller said where `account` has moved. It is the same account, under a new name.
    fn learn_of_move(&self, account: &Value, complaint: &Complaint) -> bool {
        let Some(error) = complaint.error.as_ref().filter(|it| it.code() == "ACCOUNT_MOVED") else {
            return false;
        };
        let current = error.to_value()["details"]["current_account"].clone();
        if !(account.is_object() && current.is_object()) || current == *account {
            return false;
        }
        let mut moved = self.moved_accounts.lock().unwrap_or_else(PoisonError::into_inner);
        if moved.len() == MAX_MOVED_ACCOUNTS {
            moved.clear();
        }
        moved.remove(&current);
        moved
            .values_mut()
            .filter(|earlier| *earlier == account)
            .for_each(|earlier| *earlier = current.clone());
        moved.insert(account.clone(), current);
        true
    }

    pub fn wordings(&self) -> MutexGuard<'_, HashMap<String, Wording>> {
        self.wordings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
