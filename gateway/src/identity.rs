//! The key that signs agents' callbacks, and where agents find it.

use std::sync::Arc;

use adcp_ledger_protocol::signing::SigningKey;
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::get,
};
use serde_json::{Value, json};

use crate::Gateway;

const KEYS: &str = "/.well-known/jwks.json";

/// Neither needs a token. Any seller's name is answered for, so that strangers learn of none.
pub(crate) fn routes() -> Router<Arc<Gateway>> {
    let keys = async |State(gateway): State<Arc<Gateway>>| {
        Json(json!({"keys": [gateway.signing_key().public_jwk()]}))
    };
    Router::new().route(KEYS, get(keys)).route("/mcp/{seller}/brand.json", get(brand))
}

async fn brand(
    State(gateway): State<Arc<Gateway>>,
    Path(seller): Path<String>,
) -> Result<Json<Value>, StatusCode> {
    let base = gateway.base_url().ok_or(StatusCode::NOT_FOUND)?;
    let (url, keys) = (format!("{base}/mcp/{seller}"), format!("{base}{KEYS}"));
    Ok(Json(json!({"agents": [{"type": "sales", "id": "gateway", "url": url, "jwks_uri": keys}]})))
}

impl Gateway {
    /// It comes from the ledger key, so every replica has the same with no setting.
    pub(crate) fn signing_key(&self) -> SigningKey {
        SigningKey::from_seed(&self.ledger.keyed_digest(&["the gateway's callbacks"]))
    }

    /// The `identity` of the capabilities. AdCP admits only HTTPS there.
    pub(crate) fn identity(&self, seller: &str) -> Option<Value> {
        let public = self.public_url.as_ref().filter(|url| url.scheme() == "https")?;
        Some(json!({
            "brand_json_url": format!("{}/mcp/{seller}/brand.json", self.base_url()?),
            "key_origins": {"webhook_signing": public.origin().ascii_serialization()},
        }))
    }

    fn base_url(&self) -> Option<&str> {
        Some(self.public_url.as_ref()?.as_str().trim_end_matches('/'))
    }
}
