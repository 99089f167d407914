//! `sandbox`: the scriptable seller, until it is told to stop.

use std::net::SocketAddr;

use adcp_ledger_core::Error;
use adcp_ledger_sandbox::{Behaviour, Seller, SellerError, SellerOptions};
use serde_json::{Value, json};

use crate::{
    exit::Exit,
    output::{Cell, Output, Style, Table},
    signals::Stop,
};

/// Where the configuration that `init` writes looks for it.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8422";

#[derive(clap::Args)]
pub struct Sandbox {
    /// Where to listen; port 0 takes a free one [default: 127.0.0.1:8422]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The bearer token that it takes [default: sandbox-token]
    #[arg(long, value_name = "TOKEN", env = "ADCP_SANDBOX_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// What kind of seller to be, such as '{"delay_ms": 2000, "replay": "unsupported"}'
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true)]
    options: String,
}

impl Sandbox {
    pub async fn run(self, out: &Output) -> anyhow::Result<Exit> {
        let mut stop = Stop::catch()?;
        let options = self.options().map_err(|error| Error::Config(format!("--options: {error}")))?;
        let default_token = Some(SellerOptions::default().token).filter(|token| *token == options.token);
        let seller = Seller::start(options).await.map_err(|error| match error {
            SellerError::Invalid(why) => anyhow::Error::from(Error::Config(why)),
            other => other.into(),
        })?;
        let (url, mcp_url, jwks_url) = (seller.url(), seller.mcp_url(), seller.jwks_url());
        let audit_url = format!("{url}/_audit");
        if out.json {
            out.json(&json!({"url": url, "mcp_url": mcp_url, "jwks_url": jwks_url, "audit_url": audit_url}))?;
        } else {
            out.line("The start of a request's purchase_order_ref chooses what the seller does, as in lost_reply-42:\n")?;
            let mut table = Table::default();
            for behaviour in Behaviour::ALL {
                table.row([Cell::styled(Style::Cyan, behaviour.name()), behaviour.meaning().into()]);
            }
            table.print(out)?;
            out.line("\nThe sandbox seller is listening.")?;
            let mut table = Table::default();
            table.field("MCP", Some(mcp_url));
            table.field("A2A", Some(url));
            table.field("keys", Some(jwks_url));
            table.field("audit", Some(audit_url));
            table.field("token", default_token);
            table.print(out)?;
        }
        stop.requested().await;
        Ok(Exit::Success)
    }

    fn options(self) -> serde_json::Result<SellerOptions> {
        let mut members: serde_json::Map<String, Value> = serde_json::from_str(&self.options)?;
        members.entry("listen").or_insert(DEFAULT_ADDRESS.into());
        members.extend(self.listen.map(|address| ("listen".into(), address.to_string().into())));
        members.extend(self.token.map(|token| ("token".into(), token.into())));
        if members.get("dialect").is_some_and(|dialect| dialect == "prebid")
            && let Value::Object(mut preset) = serde_json::to_value(SellerOptions::prebid())?
        {
            preset.extend(members);
            members = preset;
        }
        serde_json::from_value(members.into())
    }
}
