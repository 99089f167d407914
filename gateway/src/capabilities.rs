//! The seller's capabilities, amended to what is true of the gateway.

use adcp_ledger_protocol::Release;
use serde_json::{Value, json};

use crate::gateway::Agent;

const DAY: u32 = 86_400;
/// The longest window that AdCP lets a seller declare. The ledger's own never closes.
const WEEK: u32 = 7 * DAY;

impl Agent<'_> {
    /// `capabilities` has an `adcp` object.
    pub(crate) fn amend_capabilities(&self, capabilities: &mut Value) {
        let adcp = &mut capabilities["adcp"];
        let is_opaque = adcp["idempotency"]["account_id_is_opaque"] == true;
        adcp["idempotency"] = json!({"supported": true, "replay_ttl_seconds": WEEK});
        if is_opaque {
            adcp["idempotency"]["account_id_is_opaque"] = true.into();
        }
        let newest = self.relay.seller().endpoint.release;
        let is_served = |version: &Value| {
            let release = version.as_str().and_then(|it| it.split('-').next()?.parse::<Release>().ok());
            release.is_some_and(|release| release <= newest)
        };
        if let Some(Value::Array(versions)) = adcp.get_mut("supported_versions")
            && versions.iter().any(is_served)
        {
            versions.retain(is_served);
        }

        // These say how the ledger and the seller know each other, which is no business of the agent's.
        let has_controller = self.relay.tools().any(|tool| tool == "comply_test_controller");
        if let Some(members) = capabilities.as_object_mut() {
            members.retain(|name, _| match name.as_str() {
                "oauth" | "request_signing" | "identity" => false,
                "compliance_testing" => has_controller,
                _ => true,
            });
        }
        capabilities["webhook_signing"] = json!({
            "supported": true,
            "profile": "adcp/webhook-signing/v1",
            "algorithms": ["ed25519"],
            "legacy_hmac_fallback": true,
            "delivery_retry_horizon_seconds": DAY,
        });
        if let Some(identity) = self.gateway.identity(&self.relay.seller().id) {
            capabilities["identity"] = identity;
        }
    }
}
