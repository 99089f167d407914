#![no_main]

use adcp_ledger_protocol::signing::canonical_url;

libfuzzer_sys::fuzz_target!(|url: &str| {
    if let Ok(canonical) = canonical_url(url) {
        assert!(!canonical.target_uri.contains(['\r', '\n', '#']));
        assert!(canonical.authority.is_ascii() && !canonical.authority.contains(['@', '/', '?']));
        assert_eq!(canonical_url(&canonical.target_uri).as_ref(), Ok(&canonical));
    }
});
