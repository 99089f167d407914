//! A Slack incoming webhook: each event as a few lines for a person.

use adcp_ledger_core::{Error, Event, Money};
use async_trait::async_trait;
use serde_json::{Value, json};
use url::Url;

use super::{Batch, Sink, SinkError, webhook::Webhook};

/// The most that is quoted of any one value.
const MAX_CHARS: usize = 400;

/// Posts one message for each event: what needs doing, the order and its amount, and a link to the console.
pub struct SlackSink {
    webhook: Webhook,
    api_url: Option<Url>,
}

impl SlackSink {
    /// The types of the events that need a person.
    pub const TYPES: &[&str] = &[
        "adcp.operation.approval_requested",
        "adcp.operation.paused",
        "adcp.operation.needs_review",
        "adcp.operation.disputed",
        "adcp.operation.overcommitted",
        "adcp.media_buy.overspent",
        "adcp.media_buy.health_changed",
        "adcp.limit.nearly_reached",
    ];

    /// `api_url` is where people reach the API and its console. Without it a message has no link.
    pub fn new(url: Url, api_url: Option<Url>) -> Result<Self, Error> {
        Ok(Self { webhook: Webhook::new(url, 1)?, api_url })
    }

    fn message(&self, event: &Event, tenant: &str) -> String {
        let body: Value = serde_json::from_slice(&event.body).unwrap_or_default();
        let data = &body["data"];
        let seller = data["seller"].as_str().unwrap_or_default();
        let (noun, path) = match event.kind.split('.').nth(1) {
            Some("media_buy") => ("Media buy", vec!["media-buys", tenant, seller, &event.subject]),
            Some("limit") => ("Operation", vec!["money"]),
            _ => ("Operation", vec!["operations", tenant, &event.subject]),
        };
        let (headline, explanation) = match event.kind.rsplit('.').next().unwrap_or_default() {
            _ if data["summary"].is_string() => (text(&data["summary"]), &Value::Null),
            "changed" => (format!("A media buy has changed, and is {}", text(&data["status"])), &Value::Null),
            "overspent" => {
                ("A media buy has spent more than its budget: check it, or pause it".into(), &Value::Null)
            }
            "health_changed" => {
                (format!("A media buy's health is now {}", text(&data["health"])), &Value::Null)
            }
            "impairment" => {
                ("The seller reports a problem with a media buy".into(), &data["impairment"]["reason"])
            }
            "budget_changed" => ("A media buy's budget has changed".into(), &Value::Null),
            "ended" => ("A media buy has ended".into(), &Value::Null),
            "approval_requested" => ("Approve or decline this order".into(), &Value::Null),
            "paused" => ("The seller has a question: answer it".into(), &data["pause"]["question"]),
            "needs_review" => ("Find out what became of this order".into(), &data["reason"]),
            "disputed" => {
                ("The seller has contradicted itself: check its books".into(), &data["evidence"]["note"])
            }
            "revised" => ("The seller has revised its result".into(), &Value::Null),
            _ => (format!("An order is {}", text(&data["state"])), &data["error"]["message"]),
        };
        let facts = [
            ("Order", text(&data["natural_key"])),
            ("Amount", money(&data["commitment"]["amount"], &data["commitment"]["currency"])),
            ("Budget", money(&data["budget"], &data["currency"])),
            ("Spent", money(&data["spend"], &data["currency"])),
            ("Seller", text(&data["seller"])),
            ("Tenant", plain(tenant)),
            ("Staged by", text(&data["principal"])),
            (noun, plain(&event.subject)),
            ("Details", text(explanation)),
        ];
        let facts = facts.into_iter().filter(|(_, value)| !value.is_empty());
        let lines = std::iter::once(headline).chain(facts.map(|(name, value)| format!("{name}: {value}")));
        lines.chain(self.link(&path)).collect::<Vec<_>>().join("\n")
    }

    fn link(&self, path: &[&str]) -> Option<String> {
        let mut url = self.api_url.clone()?;
        url.path_segments_mut().ok()?.pop_if_empty().push("console").extend(path);
        Some(url.as_str().replace('&', "%26").replace('|', "%7C"))
    }
}

#[async_trait]
impl Sink for SlackSink {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        let message = |event: &Event| {
            json!({"text": self.message(event, batch.tenant()), "mrkdwn": false, "unfurl_links": false})
                .to_string()
        };
        let fill = |request: reqwest::RequestBuilder, event: &Event| {
            request.header("content-type", "application/json").body(message(event))
        };
        self.webhook.post_each(batch, fill).await
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => plain(text),
        other => plain(&other.to_string()),
    }
}

fn money(amount: &Value, currency: &Value) -> String {
    let money = serde_json::from_value::<Money>(json!({"amount": amount, "currency": currency}));
    money.map_or_else(|_| text(amount), |money| money.to_string())
}

/// Text from a user or a seller, on one line, where it can neither mention anyone nor become a link.
fn plain(text: &str) -> String {
    let mut line: String =
        text.chars().take(MAX_CHARS).map(|it| if it.is_control() { ' ' } else { it }).collect();
    if text.chars().nth(MAX_CHARS).is_some() {
        line.push('…');
    }
    let escapes =
        [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("://", ":\u{2060}//"), (" @", " @\u{2060}")];
    let line = escapes.iter().fold(format!(" {line}"), |line, (from, to)| line.replace(from, to));
    line[1..].replace(['\u{2028}', '\u{2029}'], " ")
}
