#![no_main]

use adcp_ledger_protocol::json;
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(value) = json::parse(bytes) {
        assert_eq!(value, serde_json::from_slice::<Value>(bytes).expect("strict JSON is JSON"));
        let canonical = json::canonical(&value);
        let again = json::parse(&canonical).expect("the canonical form is strict JSON");
        assert_eq!(json::canonical(&again), canonical);
    }
});
