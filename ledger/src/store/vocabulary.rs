//! The dictionary that payloads are compressed with: the member names of AdCP's writes and of our events.

/// Stored values refer to these bytes by position, so they never change.
pub(super) const VOCABULARY: &str = concat!(
    r#"{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"}],"isError":false,"#,
    r#""structuredContent":{"status":"submitted","task_id":""#,
    "\n",
    r#""artifacts":[{"artifactId":"parts":[{"kind":"data","#,
    r#""data":{"contextId":"status":{"state":"timestamp":"20"#,
    "\n",
    r#""adcp_error":{"code":"message":"recovery":"creatives":[{"creative_id":"format_id":{"agent_url":"http"#,
    r#"s://"#,
    "\n",
    r#""packages":[{"package_id":"impressions":"bid_price":"paused":false,"reporting_webhook":{"operator":""#,
    "\n",
    r#"{"account":{"account_id":"},"adcp_major_version":3,"adcp_version":"3.2","brand":{"domain":""#,
    "\n",
    r#""},"context":{"adcp_ledger":{"natural_key":"","operation":""}},"end_time":"T23:59:59Z","#,
    r#""feed_version":"","idempotency_key":""#,
    "\n",
    r#"","pricing_version":"}}],"push_notification_config":{"operation_id":"cb_","#,
    r#""url":"https:///adcp/webhook/buy_products/"#,
    "\n",
    r#"","task_type":"create_media_buy","status":"completed","result":"#,
    "\n",
    r#"{"specversion":"1.0","id":"","source":"/adcp-ledger/","type":"adcp.operation.settled","subject":"","#,
    r#""time":"20"#,
    "\n",
    r#"Z","datacontenttype":"application/json","tenant":"","sequence":"000000000","traceparent":"00-","#,
    r#""data":{"id":"","principal":"","seller":""#,
    "\n",
    r#"","account":{"account_id":""},"tool":"buy_products","natural_key":"","purchase_order_ref":""#,
    "\n",
    r#"","state":"completed","reason":null,"reason_code":null,"settled":true,"disputed":false,"attempts":1,"#,
    r#""next_due_at":null,"seller_task_id":""#,
    "\n",
    r#"","media_buy_id":"","pause":null,"result":{"accepted_proposal":{"accepted_at":"20Z","#,
    r#""commercial_terms":{"brand":{"domain":""},"end_time":"20"#,
    "\n",
    r#"","purchases":[{"budget":,"end_time":"20Z","pacing":"even","pricing":{"currency":"USD","#,
    r#""fixed_price":,"pricing_model":"cpm","pricing_option_id":""#,
    "\n",
    r#""},"pricing_option_id":"","product_id":"","start_time":"T00:00:00Z","#,
    r#""targeting_overlay":{"geo_countries":[""#,
    "\n",
    r#"}}],"source_feed_version":"","source_pricing_version":"","total_budget":{"amount":,"#,
    r#""currency":"USD"}},"media_buy_id":"","name":""#,
    "\n",
    r#"","proposal_id":"","proposal_kind":"new_media_buy","proposal_status":"accepted","#,
    r#""terms_digest":"sha256:"#,
    "\n",
    r#""},"available_actions":[{"action":"pause","mode":"self_serve","task":"control_media_buy"},"#,
    r#"{"action":"cancel","confirmed_at":"20"#,
    "\n",
    r#"","media_buy_status":"pending_creatives","purchase_bindings":[{"package_id":"","purchase_index":0},"#,
    r#"{"package_id":"}],"revision":1,"status":"completed"}"#,
    "\n",
    r#","error":null,"source":"callback","fingerprint":"","send_before":"20Z","created_at":"20Z","#,
    r#""settled_at":"20"#,
    "\n",
);

/// The same for history entries.
pub(super) const PHRASES: &str = concat!(
    r#"{"source":"caller","state":"staged","notes":[["staged","Staged."]],"actor":""#,
    r#"{"source":"caller","state":"dispatching","#,
    r#""notes":[["staged","Staged."],["attempt","Attempt 1 began."]],"actor":""#,
    r#"{"source":"ledger","state":"dispatching","notes":[["attempt","Attempt 1 began."]]}"#,
    r#"{"source":"direct","state":"submitted","notes":[["observation","The seller has it."]]}"#,
    r#"{"source":"poll","state":"working","notes":[["action","Staged and held."]],"detail":""#,
    r#"{"source":"direct","state":"completed","#,
    r#""notes":[["settlement","Settled as completed."]],"label":"completed"}"#,
    r#"{"source":"callback","state":"completed","#,
    r#""notes":[["settlement","Settled as completed."]],"actor":"key "#,
);

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    #[test]
    fn the_dictionaries_are_those_that_stored_values_were_compressed_with() {
        let digest = hex::encode(Sha256::digest(super::PHRASES));
        assert_eq!(digest, "933f8e08f801322fda2367a0c0657f23512203f8c3ab8d516f495c265a0619da");
        let digest = hex::encode(Sha256::digest(super::VOCABULARY));
        assert_eq!(digest, "9b32eb0be75e140e81b9efed340cf68d413ad7029b85960d7f174a72aa26ebdb");
    }
}
