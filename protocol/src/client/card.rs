//! A2A: what an agent card says, and the requests that follow from it.

use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use url::Url;
use uuid::Uuid;

use super::{Continuation, NativePush, extract::items, request::Request};

const PROFILE: &str = "https://adcontextprotocol.org/extensions/adcp/v3";

#[derive(Clone)]
pub(super) struct Card {
    /// The JSON-RPC endpoint. The seller chose it, so it is not yet trusted.
    pub url: Url,
    /// Each skill in the shape of an MCP tool.
    pub skills: Vec<Value>,
    pub offers_push: bool,
    /// A2A 1.0 rather than 0.3.
    v1: bool,
    /// Whether the AdCP profile extension is in force.
    profile: bool,
    tenant: Option<String>,
}

impl Card {
    /// Where to look, in order. A host with several agents keeps each one's card under its path.
    pub fn locations(agent: &Url) -> Vec<Url> {
        let path = agent.path().trim_end_matches('/');
        if path.ends_with(".json") {
            return vec![agent.clone()];
        }
        let folders = if path.is_empty() { vec![""] } else { vec![path, ""] };
        let at = |folder: &str, file: &str| {
            let mut url = agent.clone();
            url.set_path(&format!("{folder}/.well-known/{file}"));
            url
        };
        folders
            .into_iter()
            .flat_map(|folder| [at(folder, "agent-card.json"), at(folder, "agent.json")])
            .collect()
    }

    /// Whether this card, found at `location`, is that of the agent at `agent`. The card at a host's
    /// root may be another agent's, and counts only if it leads back to the agent's path.
    pub fn describes(&self, agent: &Url, location: &Url) -> bool {
        let is_under_agent = |url: &Url| {
            let rest = url.path().strip_prefix(agent.path().trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        is_under_agent(location) || is_under_agent(&self.url)
    }

    /// `None` if the card names no JSON-RPC interface in a version that we speak.
    pub fn parse(card: &Value, location: &Url) -> Option<Self> {
        let supported = |version: &str| {
            items(&card["supportedInterfaces"]).iter().find(|interface| {
                let offered = interface["protocolVersion"].as_str().unwrap_or_default();
                let patch = offered.strip_prefix(version);
                // JSON-RPC is A2A's default, and a protobuf encoder leaves out what was not set.
                let binding = interface["protocolBinding"].as_str().or(interface["transport"].as_str());
                binding.is_none_or(|binding| binding.eq_ignore_ascii_case("JSONRPC"))
                    && patch.is_some_and(|patch| patch.is_empty() || patch.starts_with('.'))
            })
        };
        let v1 = supported("1.0");
        let preferred = card["preferredTransport"].as_str().unwrap_or("JSONRPC");
        let interface =
            v1.or_else(|| supported("0.3")).or_else(|| (preferred == "JSONRPC").then_some(card)).or_else(
                || items(&card["additionalInterfaces"]).iter().find(|it| it["transport"] == "JSONRPC"),
            )?;
        let capabilities = &card["capabilities"];
        Some(Self {
            url: location.join(interface["url"].as_str()?).ok()?,
            skills: items(&card["skills"])
                .iter()
                .filter_map(|it| Some((it["id"].as_str()?, it["description"].as_str().unwrap_or_default())))
                .map(|(name, text)| json!({"name": name, "description": text, "inputSchema": {"type": "object"}}))
                .collect(),
            offers_push: capabilities["pushNotifications"] == true,
            v1: v1.is_some(),
            profile: v1.is_some() && items(&capabilities["extensions"]).iter().any(|it| it["uri"] == PROFILE),
            tenant: v1.and_then(|it| it["tenant"].as_str()).filter(|it| !it.is_empty()).map(Into::into),
        })
    }

    /// The headers of every call.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert("accept", HeaderValue::from_static("application/json"));
        if self.v1 {
            headers.insert("a2a-version", HeaderValue::from_static("1.0"));
        }
        if self.profile {
            headers.insert("a2a-extensions", HeaderValue::from_static(PROFILE));
        }
        headers
    }

    pub fn send_message<'a>(
        &self,
        skill: &'a str,
        arguments: &[u8],
        push: Option<NativePush<'_>>,
        continues: Option<Continuation<'_>>,
    ) -> Request<'a> {
        Request::new(if self.v1 { "SendMessage" } else { "message/send" }, Some(skill), |out| {
            out.raw(r#"{"message":{"messageId":"#).value(Uuid::new_v4());
            if let Some(Continuation { task_id, context_id }) = continues {
                out.raw(r#","taskId":"#).value(task_id).raw(r#","contextId":"#).value(context_id);
            }
            out.raw(match self.v1 {
                true => r#","role":"ROLE_USER","parts":[{"#,
                false => r#","kind":"message","role":"user","parts":[{"kind":"data","#,
            });
            out.raw(r#""data":{"skill":"#).value(skill);
            out.raw(if self.profile { r#","input":"# } else { r#","parameters":"# }).raw(arguments);
            out.raw(r#"}}]},"configuration":"#).value(self.configuration(push));
            if let Some(tenant) = &self.tenant {
                out.raw(r#","tenant":"#).value(tenant);
            }
            out.raw("}");
        })
    }

    pub fn get_task(&self, id: &str) -> Request<'static> {
        let mut params = json!({"id": id});
        if let Some(tenant) = &self.tenant {
            params["tenant"] = json!(tenant);
        }
        Request::plain(if self.v1 { "GetTask" } else { "tasks/get" }, params)
    }

    fn configuration(&self, push: Option<NativePush<'_>>) -> Value {
        let mut configuration = if self.v1 { json!({}) } else { json!({"blocking": true}) };
        if let Some(NativePush { url, secret }) = push.filter(|_| self.offers_push) {
            let (member, authentication) = match self.v1 {
                true => ("taskPushNotificationConfig", json!({"scheme": "Bearer", "credentials": secret})),
                false => ("pushNotificationConfig", json!({"schemes": ["Bearer"], "credentials": secret})),
            };
            configuration[member] = json!({"url": url, "token": secret, "authentication": authentication});
        }
        configuration
    }
}
