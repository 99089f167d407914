//! Members of the dictionary headers that carry a signature.
//!
//! A structured-field parser cannot read these headers whole: AdCP writes byte sequences in base64url,
//! and a signature covers its member's text as it was sent.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use http::HeaderMap;

/// The most that is read of one header, over all its lines.
const MAX_HEADER_BYTES: usize = 8192;

/// The text of the member called `label`, if the header holds exactly one.
pub(super) fn member<'a>(headers: &'a HeaderMap, header: &'static str, label: &str) -> Option<&'a str> {
    let (mut found, mut budget) = (None, MAX_HEADER_BYTES);
    for line in headers.get_all(header) {
        budget = budget.checked_sub(line.len())?;
        for member in split_members(line.to_str().ok()?) {
            let value = member.trim_ascii().strip_prefix(label).and_then(|rest| rest.strip_prefix('='));
            if value.is_some_and(|value| found.replace(value).is_some()) {
                return None;
            }
        }
    }
    found
}

/// A member that is a byte sequence, wholly in unpadded base64url or wholly in padded standard base64.
pub(super) fn bytes_member(headers: &HeaderMap, header: &'static str, label: &str) -> Option<Vec<u8>> {
    let text = member(headers, header, label)?.strip_prefix(':')?.strip_suffix(':')?;
    URL_SAFE_NO_PAD.decode(text).or_else(|_| STANDARD.decode(text)).ok()
}

/// Splits at the commas that are outside strings.
fn split_members(line: &str) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    line.split(move |character| {
        match character {
            _ if escaped => escaped = false,
            '\\' => escaped = quoted,
            '"' => quoted = !quoted,
            _ => return character == ',' && !quoted,
        }
        false
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(lines: &[&str]) -> HeaderMap {
        lines.iter().map(|line| ("x".parse().unwrap(), line.parse().unwrap())).collect()
    }

    #[test]
    fn a_label_inside_a_string_is_not_a_member() {
        let headers = header(&[r#"other="\", sig1=hidden\\", sig10=longer"#, "sig1=real , last=1"]);
        assert_eq!(member(&headers, "x", "sig1"), Some("real"));
    }

    #[test]
    fn a_repeated_label_or_an_oversized_header_yields_nothing() {
        assert_eq!(member(&header(&["sig1=a", "sig1=b"]), "x", "sig1"), None);
        assert_eq!(member(&header(&["sig1=a", &"b".repeat(MAX_HEADER_BYTES)]), "x", "sig1"), None);
    }

    #[test]
    fn either_alphabet_is_read_but_not_a_mixture() {
        let read = |line| bytes_member(&header(&[line]), "x", "a");
        assert_eq!(read("a=:-_8:"), Some(vec![0xfb, 0xff]));
        assert_eq!(read("a=:+/8=:"), Some(vec![0xfb, 0xff]));
        assert_eq!(read("a=:-/8=:"), None);
        assert_eq!(read("a=:-_8=:"), None);
    }
}
