//! Asking a seller about some of one account's media buys.

use std::{collections::HashMap, time::Duration};

use adcp_ledger_protocol::{AdcpError, ErrorClass, Failure};
use serde_json::{Value, json};

use crate::{Ledger, operations::readback::for_account, rules::binding::Binding, sellers::peers::Peer};

/// Enough for a seller with pages of two, or to find several ids that each fail a whole batch.
const MAX_CALLS: usize = 64;
const METHOD_NOT_FOUND: i64 = -32601;

/// One of the two tools that show a media buy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Question {
    Status,
    Delivery,
}

/// What came of asking.
pub(super) enum Answer<T> {
    Shown(HashMap<String, T>),
    /// The calls ran out, so a buy that is not here may just not have been reached.
    Partial(HashMap<String, T>),
    /// The seller has no such tool.
    Unsupported,
    /// The seller is up, and this tool is of no use.
    Refused(String),
    /// The seller cannot be asked anything now, and may have said for how long.
    Unavailable(String, Option<Duration>),
}

impl<T> Answer<T> {
    pub(super) fn about(&self, id: &str) -> Option<&T> {
        if let Self::Shown(sightings) | Self::Partial(sightings) = self { sightings.get(id) } else { None }
    }

    pub(super) fn error(&self) -> Option<&str> {
        if let Self::Refused(why) | Self::Unavailable(why, _) = self { Some(why) } else { None }
    }

    fn failed(tool: &str, failure: Failure) -> Self {
        let (why, wait) = match failure {
            Failure::Broken { rpc_code: Some(METHOD_NOT_FOUND), .. } => return Self::Unsupported,
            Failure::NoSuchTool { .. } => return Self::Unsupported,
            Failure::Broken { .. } | Failure::Refused { .. } => {
                return Self::Refused(format!("{tool}: the reply was unusable"));
            }
            Failure::Unauthenticated(_) => ("our credential was refused", None),
            Failure::TurnedAway { retry_after, .. } => ("the seller is busy", retry_after),
            Failure::Gateway { retry_after, .. } => ("the seller did not answer", retry_after),
            Failure::NotSent(_) | Failure::Lost(_) => ("the seller did not answer", None),
        };
        Self::Unavailable(format!("{tool}: {why}"), wait)
    }

    fn refused(tool: &str, error: Option<&AdcpError>) -> Self {
        let Some(error) = error else {
            return Self::Refused(format!("{tool}: the reply listed no media buys"));
        };
        // Only a code that the protocol defines is known not to echo a secret.
        let code = if error.class() == ErrorClass::Unknown { "an error of its own" } else { error.code() };
        let code = code.replace(|letter: char| !letter.is_ascii_alphabetic() && letter != '_', " ");
        let why = format!("{tool}: the seller answered with {code}");
        match error.class() {
            _ if matches!(error.code(), "UNSUPPORTED_FEATURE" | "NOT_SUPPORTED") => Self::Unsupported,
            ErrorClass::NotNow | ErrorClass::Outage => Self::Unavailable(why, error.retry_after()),
            _ => Self::Refused(why),
        }
    }
}

impl Ledger {
    pub(super) async fn ask_about<T>(
        &self,
        peer: &Peer,
        binding: &Binding,
        question: Question,
        ids: &[&str],
        read: fn(&Value, &Value) -> T,
    ) -> Answer<T> {
        let (tool, member) = match question {
            Question::Status => ("get_media_buys", "media_buys"),
            Question::Delivery => ("get_media_buy_delivery", "media_buy_deliveries"),
        };
        let client = &peer.connection.client;
        match client.offers(tool).await {
            Ok(Some(false)) => return Answer::Unsupported,
            // A list that cannot be read is no reason not to ask.
            Ok(_) | Err(Failure::Broken { .. }) => {}
            Err(failure) => return Answer::failed(tool, failure),
        }
        let (mut sightings, mut pending) = (HashMap::new(), vec![(ids, None)]);
        for _ in 0..MAX_CALLS {
            let Some((ids, cursor)) = pending.pop() else { break };
            let mut arguments = for_account(binding.account(), json!({ "media_buy_ids": ids }));
            // Unasked, a seller sends pages of 50.
            if question == Question::Status && ids.len() > 50 {
                arguments["pagination"]["max_results"] = ids.len().into();
            }
            if let Some(cursor) = cursor {
                arguments["pagination"]["cursor"] = cursor;
            }
            let reply = match self.metrics.call(&binding.seller, "watch", client.read(tool, arguments)).await
            {
                Ok(reply) => reply,
                Err(failure) => return Answer::failed(tool, failure),
            };
            let page = reply.payload.unwrap_or_default();
            let entries = page[member].as_array().filter(|_| !reply.is_error);
            let error = reply.errors.into_iter().next().or_else(|| AdcpError::parse(&page["errors"][0]));
            if entries.is_none_or(|entries| entries.is_empty() && error.is_some()) {
                if error.as_ref().is_none_or(|error| error.code() != "MEDIA_BUY_NOT_FOUND") {
                    return Answer::refused(tool, error.as_ref());
                }
                // A buy that the seller has forgotten must not hide the others.
                if ids.len() > 1 {
                    pending.extend(ids.chunks(ids.len().div_ceil(2)).map(|half| (half, None)));
                }
                continue;
            }
            for entry in entries.into_iter().flatten() {
                if let Some(id) = entry["media_buy_id"].as_str().filter(|id| ids.contains(id)) {
                    sightings.insert(id.to_owned(), read(entry, &page));
                }
            }
            if let cursor @ Value::String(_) = &page["pagination"]["cursor"]
                && page["pagination"]["has_more"] != false
                && !ids.iter().all(|id| sightings.contains_key(*id))
            {
                pending.push((ids, Some(cursor.clone())));
            }
        }
        match pending.is_empty() {
            true => Answer::Shown(sightings),
            false => Answer::Partial(sightings),
        }
    }
}
