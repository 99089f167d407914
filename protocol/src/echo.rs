//! Finding a secret that a seller has echoed, however its encoder spelled the punctuation.

use std::ops::Range;

use bytes::Bytes;
use memchr::memmem;

/// What stands in a secret's place.
pub const REDACTED: &str = "[redacted]";

/// A shorter secret would strike out ordinary words.
const MIN_SECRET_BYTES: usize = 8;

/// Where `secret` first occurs in `text`, as it is or with JSON or percent escapes.
pub fn find(text: &[u8], secret: &str) -> Option<Range<usize>> {
    if secret.len() < MIN_SECRET_BYTES {
        return None;
    }
    let plain = secret.bytes().take_while(u8::is_ascii_alphanumeric).count();
    let (finder, mut from) = (memmem::Finder::new(&secret[..plain]), 0);
    loop {
        let start = from + finder.find(text.get(from..)?)?;
        if let Some(rest) = secret[plain..].bytes().try_fold(&text[start + plain..], after) {
            return Some(start..text.len() - rest.len());
        }
        from = start + 1;
    }
}

/// `text` with every occurrence of `secret` replaced, if there is one.
pub fn strike(mut text: &[u8], secret: &str) -> Option<Bytes> {
    let mut struck = Vec::new();
    while let Some(found) = find(text, secret) {
        struck.extend_from_slice(&text[..found.start]);
        struck.extend_from_slice(REDACTED.as_bytes());
        text = &text[found.end..];
    }
    (!struck.is_empty()).then(|| [&struck, text].concat().into())
}

/// The rest of `text`, if it starts with a spelling of `byte`. JSON inside JSON has up to three backslashes.
fn after(text: &[u8], byte: u8) -> Option<&[u8]> {
    let escaped = &text[text.iter().take(3).take_while(|it| **it == b'\\').count()..];
    let in_hex = || {
        let digits = escaped.strip_prefix(b"u00").or(text.strip_prefix(b"%"))?;
        let (digits, rest) = digits.split_at_checked(2)?;
        (u8::from_str_radix(str::from_utf8(digits).ok()?, 16) == Ok(byte)).then_some(rest)
    };
    text.strip_prefix(&[byte]).or(escaped.strip_prefix(&[byte])).or_else(in_hex)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_struck_in_each_spelling() {
        for echo in ["ab/cd+ef=", r"ab\/cd+ef=", r"ab\\\/cd\u002Bef\\u003d", "ab%2Fcd%2bef%3D"] {
            let struck = strike(format!("ab/ {echo}, {echo}.").as_bytes(), "ab/cd+ef=");
            assert_eq!(struck.unwrap(), "ab/ [redacted], [redacted].");
        }
        assert_eq!(strike(b"x-starts-odd", "-starts-odd").unwrap(), "x[redacted]");
        assert_eq!(strike(b"ab/cd+ef", "ab/cd+ef="), None);
        assert_eq!(strike(b"short", "short"), None);
    }
}
