//! What a seller's no proves, and how it is told.

use super::{link::Link, redact};
use crate::{AdcpError, ErrorClass, Failure, Reply, dialect::Complaint, json};

impl Link {
    /// Why a call that only prepares the way brought no result.
    pub fn failure_of(&self, call: &str, reply: &Reply) -> Failure {
        match self.refused_in(call, reply) {
            Failure::Refused { detail, .. } => Failure::NotSent(detail),
            failure => failure,
        }
    }

    /// Why a read of `tool` brought no result.
    pub async fn refusal(
        &self,
        tool: &str,
        complaint: &Complaint,
        outcome: Result<Reply, Failure>,
    ) -> Failure {
        let lacks_it = self.lacks(tool, complaint).await
            || (complaint.is_unsupported() && self.offers(tool).await.ok().flatten().is_none());
        match outcome.map(|reply| self.refused_in(tool, &reply)) {
            _ if lacks_it => self.no_such_tool(tool).await,
            Ok(Failure::Refused { detail, .. }) if complaint.refuses_credential() => {
                Failure::Unauthenticated(detail)
            }
            Ok(failure) | Err(failure) => failure,
        }
    }

    /// A write's refusal in the protocol's terms, claiming no more than the seller's words prove.
    pub async fn refused_write(
        &self,
        tool: &str,
        complaint: &Complaint,
        outcome: Result<Reply, Failure>,
    ) -> Result<Reply, Failure> {
        if outcome.as_ref().is_ok_and(|reply| !reply.is_error && !is_failed_task(reply)) {
            return outcome;
        }
        if self.lacks(tool, complaint).await {
            return Err(self.no_such_tool(tool).await);
        }
        let is_invalid = complaint.precedes_handler(tool);
        let (reply, words) = match outcome {
            Ok(reply) if complaint.refuses_credential() => {
                return Err(Failure::Unauthenticated(self.refused_in(tool, &reply).to_string()));
            }
            Ok(mut reply) if reply.errors.is_empty() && reply.text.is_some() => {
                let words = reply.text.take().unwrap_or_default();
                (reply, words)
            }
            Err(Failure::Broken { raw, detail, .. }) if is_invalid => {
                let message = json::parse(&raw).unwrap_or_default();
                let words = message["error"]["message"].as_str().map_or(detail, Into::into);
                (Reply { raw, is_error: true, ..Reply::default() }, words)
            }
            outcome => return outcome,
        };
        let code = if is_invalid { "INVALID_REQUEST" } else { AdcpError::IN_PLAIN_WORDS };
        let words = redact::whole_words(&words);
        Ok(Reply { errors: vec![AdcpError::new(code, &words)], ..reply })
    }

    async fn lacks(&self, tool: &str, complaint: &Complaint) -> bool {
        complaint.denies_tool(tool) || (complaint.may_deny_tool() && self.is_unlisted(tool).await)
    }

    /// An agent card's skills are an advertisement, and often leave out tools that the agent has.
    async fn is_unlisted(&self, tool: &str) -> bool {
        self.endpoint.transport == super::Transport::Mcp && matches!(self.offers(tool).await, Ok(Some(false)))
    }

    fn refused_in(&self, call: &str, reply: &Reply) -> Failure {
        let error = reply.first_error();
        let words = error.as_ref().map(|error| format!("{}: {}", error.code(), error.message()));
        let token = self.token.peek().unwrap_or_default();
        let detail = match words.as_deref().or(reply.words()) {
            Some(words) => format!("{call} answered {}", redact::excerpt(words, &token.values)),
            None => format!("{call} answered with neither a result nor an AdCP error"),
        };
        match error.as_ref().map(|error| (error.class(), error.retry_after())) {
            Some((ErrorClass::Unauthenticated, _)) => Failure::Unauthenticated(detail),
            Some((ErrorClass::NotNow, retry_after) | (_, retry_after @ Some(_))) => {
                Failure::TurnedAway { detail, retry_after }
            }
            _ => Failure::Refused { detail, error },
        }
    }
}

fn is_failed_task(reply: &Reply) -> bool {
    use crate::TaskStatus::{Failed, Rejected};
    reply.native.as_ref().is_some_and(|task| matches!(task.state, Failed | Rejected))
}
