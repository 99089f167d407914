//! Reads that the ledger makes for a caller. They are authorized as writes are, and nothing is recorded.

use std::sync::Arc;

use adcp_ledger_protocol::{Failure, Release, Reply, client::Client};
use bytes::Bytes;
use serde_json::Value;

use crate::{
    Error,
    ledger::Ledger,
    rules::{
        parties::{Caller, Role, Seller},
        redact,
    },
    sellers::{
        access::AccessError,
        gate::{Call, Closed, Visit},
    },
};

/// AdCP's reads that can name an account. The catalog reads are here though they may start a task.
const READS_OF_AN_ACCOUNT: [&str; 22] = [
    "get_account_financials",
    "get_collection_list",
    "get_creative_delivery",
    "get_creative_features",
    "get_media_buy_artifacts",
    "get_media_buy_delivery",
    "get_media_buys",
    "get_products",
    "get_property_list",
    "get_reporting_status",
    "get_signals",
    "get_task_status",
    "list_account_changes",
    "list_accounts",
    "list_collection_lists",
    "list_creative_formats",
    "list_creatives",
    "list_products",
    "list_property_lists",
    "list_transformers",
    "validate_input",
    "validate_property_delivery",
];

/// AdCP's reads that name none.
const OTHER_READS: [&str; 12] = [
    "check_governance",
    "get_adcp_capabilities",
    "get_brand_identity",
    "get_content_standards",
    "get_plan_audit_logs",
    "get_principal",
    "get_rights",
    "list_content_standards",
    "preview_creative",
    "search_brands",
    "si_get_offering",
    "validate_content_delivery",
];

/// One caller's way to read from one seller. Each call gives the ledger's refusal, or else what the seller did.
pub struct Relay<'a> {
    ledger: &'a Ledger,
    caller: &'a Caller,
    seller: Arc<Seller>,
}

type Relayed<T> = Result<Result<T, Failure>, Error>;

impl Ledger {
    /// Opens the way, if the caller may write to this seller. An entry that tenants share is refused,
    /// since one tenant's reads would show another's buys.
    pub async fn relay<'a>(&'a self, caller: &'a Caller, seller: &str) -> Result<Relay<'a>, Error> {
        caller.require(Role::Buyer)?;
        let peer = self.gate.authorize(visit(caller, seller, &[])).await.map_err(|error| match error {
            AccessError::UnknownSeller => Error::NotFound,
            error => error.into(),
        })?;
        if peer.seller.is_shared {
            let why =
                "the gateway does not serve a seller's entry that tenants share: give this tenant its own";
            return Err(Error::Forbidden(why.into()));
        }
        Ok(Relay { ledger: self, caller, seller: peer.seller })
    }
}

impl Relay<'_> {
    /// The seller, as it is configured.
    pub fn seller(&self) -> &Seller {
        &self.seller
    }

    /// The tools that [`read`](Self::read) calls: AdCP's reads, and the seller's `pass_through`, but never a keyed write.
    pub fn tools(&self) -> impl Iterator<Item = &str> {
        let configured = self.seller.pass_through.iter().map(String::as_str);
        let configured =
            configured.filter(|tool| Release::ALL.iter().all(|release| release.tool(tool).is_none()));
        READS_OF_AN_ACCOUNT.into_iter().chain(OTHER_READS).map(|tool| -> &str { tool }).chain(configured)
    }

    /// Calls a read tool with exactly this request.
    pub async fn read(&self, tool: &str, request: Value) -> Relayed<Reply> {
        if !self.tools().any(|known| known == tool) {
            return Err(Error::Forbidden("this tool is not a read".into()));
        }
        let arguments = request.to_string();
        self.call(account(tool, request), async |client| client.relay(tool, arguments.as_bytes()).await).await
    }

    /// Polls a task of the seller's, under whichever name the seller gives that tool.
    pub async fn poll(&self, task_id: &str, request: Value) -> Relayed<Reply> {
        let account = account("get_task_status", request);
        let named = account.clone().filter(|account| !account.is_null());
        self.call(account, async |client| client.poll(task_id, named.as_ref()).await).await
    }

    /// The seller's tools, as MCP lists them. It is empty if the seller publishes no list.
    pub async fn listing(&self) -> Relayed<Vec<Value>> {
        self.call(None, async |client| client.tools().await).await
    }

    /// `text` without the seller's credential, should the seller have echoed it.
    pub fn conceal(&self, text: Bytes) -> Bytes {
        redact::evidence(text, &self.seller)
    }

    async fn call<T>(
        &self,
        account: Option<Value>,
        call: impl AsyncFnOnce(&Client) -> Result<T, Failure>,
    ) -> Relayed<T> {
        match self.ledger.gate.enter(visit(self.caller, &self.seller.id, account.as_slice())).await {
            Ok(pass) => Ok(pass.read(call(&pass.peer.connection.client)).await),
            Err(Closed::Denied(denial)) => Err(denial.into()),
            Err(Closed::Unavailable(error)) => Err(error),
            Err(Closed::Backoff(until) | Closed::Down(_, until)) => {
                let retry_after = until.duration_since(self.ledger.store.db.now().await?).try_into().ok();
                Ok(Err(Failure::TurnedAway {
                    detail: "it has asked for quiet on this account".into(),
                    retry_after,
                }))
            }
        }
    }
}

fn visit<'a>(
    Caller { tenant, principal, .. }: &'a Caller,
    seller: &'a str,
    accounts: &'a [Value],
) -> Visit<'a> {
    let account = accounts.first().filter(|account| !account.is_null());
    Visit { tenant, principal, seller, accounts, account, call: Call::Relay }
}

/// A request that could name an account and does not is about the seller's default, which may be all of them.
fn account(tool: &str, mut request: Value) -> Option<Value> {
    request.get_mut("account").map(Value::take).or((!OTHER_READS.contains(&tool)).then_some(Value::Null))
}
