//! What kind of seller to be.

use std::{net::SocketAddr, time::Duration};

use adcp_ledger_protocol::{Release, client::AuthHeader};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Behaviour, SellerError};
use crate::{goods::CURRENCY, listener::LOOPBACK};

const DEFAULT_TOKEN: &str = "sandbox-token";

/// The settings of a [`Seller`](super::Seller). In JSON every member is optional.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SellerOptions {
    /// Where to listen. Default: a free loopback port.
    pub listen: SocketAddr,
    /// The bearer token. The default, `sandbox-token`, is refused off loopback.
    pub token: String,
    /// The header that must carry it.
    pub auth_header: AuthHeader,
    /// Takes only tokens from `/oauth/token`, which issues them to this client.
    pub oauth: Option<OAuth>,
    /// Whose way of speaking to follow. [`prebid`](Self::prebid) also sets the other options to match.
    pub dialect: Dialect,
    /// The AdCP releases served. Default: all.
    pub releases: Vec<Release>,
    /// The behaviour of a request that names none.
    pub behaviour: Behaviour,
    /// How long a task or a slow reply takes. Default: 100.
    pub delay_ms: u64,
    /// What the capabilities say about replay. Only a seller that declares it replays.
    pub replay: Replay,
    /// How long a key is remembered. Default: a day.
    pub replay_ttl_seconds: u64,
    /// The name of the poll tool.
    pub poll_tool: PollTool,
    /// Tools that this seller lacks.
    pub disabled_tools: Vec<String>,
    /// The largest page of `get_media_buys`. Default: 100.
    pub page_size: usize,
    /// Whether `get_media_buys` echoes each purchase's `context`. Default: true.
    pub readback_context: bool,
    /// How long a new buy is missing from `get_media_buys`.
    pub list_lag_ms: u64,
    /// Whether `get_media_buys` shows only what AdCP 3.0 requires of it.
    pub sparse_listing: bool,
    /// Whether a resent change to a buy is replayed, as a purchase is. Default: true.
    pub replay_changes: bool,
    /// Whether a stale `revision` draws `CONFLICT`. Default: true.
    pub check_revisions: bool,
    /// The currency of a buy whose request names none. Default: USD.
    pub currency: String,
    /// The wait that `rate_limit` and `http_429` ask for. Default: 1.
    pub retry_after_seconds: u32,
    /// What a delivery report covers unless it is asked for more.
    pub delivery_default: DeliveryDefault,
    /// Whether `is_final` is only on packages, and false until the delivery is finalized.
    pub package_finality: bool,
    /// Whether MCP issues and requires sessions. Default: true.
    pub sessions: bool,
    /// Whether MCP replies are event streams, not plain JSON.
    pub event_stream: bool,
    /// The A2A versions served. Default: both.
    pub a2a_versions: Vec<A2aVersion>,
    /// Whether the card lists the AdCP extension, which makes 1.0 take `input` in place of `parameters`.
    pub a2a_extension: bool,
    /// Whether the card offers native A2A push.
    pub native_push: bool,
    /// Whether A2A Tasks carry `metadata.revision`. Default: true.
    pub task_revisions: bool,
    /// Whether callbacks can be signed per RFC 9421. HMAC and Bearer are always offered. Default: true.
    pub signed_callbacks: bool,
    /// How often a callback is tried. Default: 30.
    pub callback_attempts: u32,
    /// The wait between tries. Default: 1000.
    pub callback_retry_ms: u64,
    /// Whether callbacks may go to hosts other than loopback.
    pub allow_remote_callbacks: bool,
    /// Members that replace those of the same name in the reply to `get_adcp_capabilities`; null removes one.
    pub capabilities: Map<String, Value>,
}

/// The one OAuth client that the seller knows.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    /// Its id.
    pub client_id: String,
    /// Its secret.
    pub client_secret: String,
    /// How many seconds a token lasts.
    pub expires_in: u32,
}

/// A way of speaking AdCP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    /// As the specification has it.
    Standard,
    /// As Prebid's sales agent 2.0.0 does.
    Prebid,
}

/// What a seller declares about idempotent replay.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Replay {
    /// Supported, with a window.
    Declared,
    /// `supported: false`.
    Unsupported,
    /// Nothing at all.
    Undeclared,
}

/// What a delivery report covers when its request has no `status_filter` or `start_date`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeliveryDefault {
    /// All that the named buys ever delivered.
    Lifetime,
    /// Only buys that are active, even among those named.
    ActiveBuys,
    /// Only the last 30 days.
    #[serde(rename = "last_30_days")]
    Last30Days,
}

/// The names under which sellers offer polling.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PollTool {
    /// `get_task_status`.
    GetTaskStatus,
    /// `tasks/get`.
    #[serde(rename = "tasks/get")]
    TasksSlashGet,
    /// `tasks_get`.
    TasksGet,
    /// `get_task`, in the shape of Prebid's sales agent.
    GetTask,
}

/// A version of A2A.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum A2aVersion {
    /// 0.3.
    #[serde(rename = "0.3")]
    V0_3,
    /// 1.0.
    #[serde(rename = "1.0")]
    V1_0,
}

impl PollTool {
    /// All four.
    pub const ALL: [Self; 4] = [Self::GetTaskStatus, Self::TasksSlashGet, Self::TasksGet, Self::GetTask];

    /// The name on the wire.
    pub fn name(self) -> &'static str {
        ["get_task_status", "tasks/get", "tasks_get", "get_task"][self as usize]
    }
}

impl Default for SellerOptions {
    fn default() -> Self {
        Self {
            listen: LOOPBACK,
            token: DEFAULT_TOKEN.into(),
            auth_header: AuthHeader::Authorization,
            oauth: None,
            dialect: Dialect::Standard,
            releases: Release::ALL.into(),
            behaviour: Behaviour::Sync,
            delay_ms: 100,
            replay: Replay::Declared,
            replay_ttl_seconds: 86_400,
            poll_tool: PollTool::GetTaskStatus,
            disabled_tools: Vec::new(),
            page_size: 100,
            readback_context: true,
            list_lag_ms: 0,
            sparse_listing: false,
            replay_changes: true,
            check_revisions: true,
            currency: CURRENCY.into(),
            retry_after_seconds: 1,
            delivery_default: DeliveryDefault::Lifetime,
            package_finality: false,
            sessions: true,
            event_stream: false,
            a2a_versions: vec![A2aVersion::V0_3, A2aVersion::V1_0],
            a2a_extension: false,
            native_push: false,
            task_revisions: true,
            signed_callbacks: true,
            callback_attempts: 30,
            callback_retry_ms: 1000,
            allow_remote_callbacks: false,
            capabilities: Map::new(),
        }
    }
}

impl SellerOptions {
    pub(super) fn delay(&self) -> Duration {
        Duration::from_millis(self.delay_ms)
    }

    pub(super) fn check(&self) -> Result<(), SellerError> {
        let problem = if self.token.is_empty() {
            "`token` is empty"
        } else if self.token == DEFAULT_TOKEN && !self.listen.ip().is_loopback() {
            "listening beyond loopback needs a `token` of your own"
        } else if self.releases.is_empty() {
            "`releases` is empty"
        } else if self.currency.len() != 3 || !self.currency.bytes().all(|letter| letter.is_ascii_uppercase())
        {
            "`currency` is three capital letters, such as EUR"
        } else if self.page_size == 0 {
            "`page_size` is 0"
        } else if self.delay_ms.max(self.callback_retry_ms) > 86_400_000 {
            "`delay_ms` and `callback_retry_ms` are at most a day"
        } else {
            return Ok(());
        };
        Err(SellerError::Invalid(problem.into()))
    }
}
