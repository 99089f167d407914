//! What a refusal is about. Frameworks have no common code for most of it, so their words count.

use serde_json::Value;

use crate::{AdcpError, Failure, Reply, TaskStatus, json};

const METHOD_NOT_FOUND: i64 = -32601;
const INVALID_PARAMS: i64 = -32602;
/// How much of a refusal is searched.
const SEARCHED_CHARS: usize = 8192;

/// How validators say that a member has no place, as opposed to a wrong value.
const NO_PLACE: [&str; 12] = [
    "additional propert",
    "additionalproperties",
    "extra input",
    "extra field",
    "not allowed",
    "not permitted",
    "not supported",
    "not yet supported",
    "unexpected",
    "unknown field",
    "unknown param",
    "unrecognized",
];

/// How the middleware of Prebid's sales agent begins.
const CREDENTIAL_REFUSED: [&str; 2] =
    ["authentication token is invalid for tenant", "authentication required: missing"];

/// A call that the seller answered with a no, in whatever form.
#[derive(Debug)]
pub(crate) struct Complaint {
    pub error: Option<AdcpError>,
    rpc_code: Option<i64>,
    /// Lower case, without quotes.
    words: String,
}

impl Complaint {
    /// `None` for a result, for an answer about a task, and for a call that brought no answer.
    pub fn of(outcome: &Result<Reply, Failure>) -> Option<Self> {
        let (error, rpc_code, words) = match outcome {
            Err(Failure::Broken { rpc_code: Some(code), raw, .. }) => {
                let words = |error: &Value| format!("{} {}", error["message"], error["data"]);
                let message = json::parse(raw).map(|message| words(&message["error"]));
                (None, Some(*code), message.unwrap_or_else(|_| String::from_utf8_lossy(raw).into()))
            }
            Ok(reply) if is_failed(reply) => match reply.first_error() {
                Some(error) => (Some(error.clone()), None, error.to_value().to_string()),
                None => (None, None, reply.words().unwrap_or_default().into()),
            },
            _ => return None,
        };
        let words = words.replace("\\n", " ").to_ascii_lowercase();
        let words = words.chars().take(SEARCHED_CHARS).filter(|it| !"\\\"'`".contains(*it)).collect();
        Some(Self { error, rpc_code, words })
    }

    pub fn code(&self) -> Option<&str> {
        self.error.as_ref().map(AdcpError::code)
    }

    /// Whether it says that something is unsupported, which may be the tool or one of its members.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.code(), Some("UNSUPPORTED_FEATURE" | "NOT_SUPPORTED"))
    }

    /// Whether it says in so many words that there is no such tool.
    pub fn denies_tool(&self, tool: &str) -> bool {
        let says = |noun| {
            [
                format!("unknown {noun}: {tool}"),
                format!("unknown {noun} {tool}"),
                format!("{noun} not found: {tool}"),
                format!("{noun} {tool} not found"),
                format!("no such {noun}: {tool}"),
            ]
            .iter()
            .any(|phrase| self.has_word(phrase))
        };
        // Without the name, only from the framework: a handler may be speaking of a tool that it called.
        let bare = |noun| {
            self.words.trim().trim_end_matches('.') == format!("unknown {noun}")
                || (self.rpc_code == Some(INVALID_PARAMS)
                    && self.says(&[&format!("unknown {noun}"), &format!("{noun} not found")]))
        };
        self.rpc_code == Some(METHOD_NOT_FOUND)
            || ["tool", "skill"].into_iter().any(|it| says(it) || bare(it))
    }

    /// Whether it has a form that a missing tool may take, which proves that only if the tool is not listed.
    pub fn may_deny_tool(&self) -> bool {
        let is_absent = self.says(&["unknown", "not found", "no such", "not available", "not supported"]);
        let in_words = is_absent && self.has_word("tool") && !self.says(&["executing", "calling"]);
        self.is_unsupported() || self.rpc_code == Some(INVALID_PARAMS) || (self.error.is_none() && in_words)
    }

    /// Whether a framework refused the arguments before it called the handler. Only the frameworks'
    /// own openings count: much the same words come from a handler that fails after booking.
    pub fn precedes_handler(&self, tool: &str) -> bool {
        let words = self.words.trim_start_matches("mcp error -32602: ");
        let words = words.trim_start_matches(&format!("error executing tool {tool}: "));
        let counted = words.trim_start_matches(|it: char| it.is_ascii_digit()).replacen("errors", "error", 1);
        let is_pydantic = |model| counted.starts_with(&format!(" validation error for {model}"));
        self.error.is_none()
            && ([format!("call[{tool}]"), format!("{tool}arguments")].into_iter().any(is_pydantic)
                || words.starts_with(&format!("invalid arguments for tool {tool}"))
                || self.words.trim_start_matches("mcp error -32602: ").starts_with("input validation error"))
    }

    /// Whether a framework refused our credential in plain words.
    pub fn refuses_credential(&self) -> bool {
        self.error.is_none() && CREDENTIAL_REFUSED.iter().any(|opening| self.words.starts_with(opening))
    }

    /// Whether it is about the request's form, so that another wording might be answered.
    pub fn is_about_form(&self) -> bool {
        match self.code() {
            Some("INVALID_REQUEST" | "VALIDATION_ERROR") => true,
            Some(code) => self.is_unsupported() || code.contains("INVALID_VALUE"),
            None => {
                self.rpc_code.is_none_or(|code| code == INVALID_PARAMS) || self.says(&["validation error"])
            }
        }
    }

    /// Whether it names this member of the request.
    pub fn names(&self, member: &str) -> bool {
        self.is_about_form() && self.has_word(member)
    }

    /// Whether it says that this member has no place in the request, whatever its value.
    pub fn has_no_place_for(&self, member: &str) -> bool {
        self.names(member) && (self.is_unsupported() || self.says(&NO_PLACE))
    }

    fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.words.contains(phrase))
    }

    fn has_word(&self, word: &str) -> bool {
        let is_inside = |it: char| it.is_ascii_alphanumeric() || it == '_';
        self.words.match_indices(word).any(|(at, _)| {
            !self.words[..at].ends_with(is_inside) && !self.words[at + word.len()..].starts_with(is_inside)
        })
    }
}

/// Whether the body of an HTTP 400 that does not name our request is about the MCP session.
pub(crate) fn speaks_of_a_session(body: &[u8]) -> bool {
    let words = String::from_utf8_lossy(body).to_ascii_lowercase();
    let is_gone =
        ["expired", "invalid", "missing", "no such", "no valid", "not found", "required", "unknown"];
    body.len() <= 300
        && (words.contains("not initialized")
            || (words.contains("session") && is_gone.iter().any(|word| words.contains(word))))
}

/// Whether the call itself failed, as opposed to the task or the items that it describes.
fn is_failed(reply: &Reply) -> bool {
    let Some(Value::Object(payload)) = &reply.payload else { return true };
    let native = reply.native.as_ref().map(|task| task.state);
    let lists_items = payload
        .iter()
        .any(|(name, value)| name != "errors" && value.as_array().is_some_and(|items| !items.is_empty()));
    payload.get("task_id").is_none_or(Value::is_null)
        && (matches!(native, Some(TaskStatus::Failed | TaskStatus::Rejected))
            || !reply.errors.is_empty()
            || (reply.first_error().is_some() && !lists_items && !payload.contains_key("adcp")))
}
