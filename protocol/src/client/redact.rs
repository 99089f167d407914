//! Outside text made fit for an error message.

use std::sync::Arc;

use url::{Position, Url};

use crate::net::FetchError;

const SCANNED_BYTES: usize = 8192;
const EXCERPT_CHARS: usize = 200;
/// Leaves room for escapes within an AdCP error's size.
const MESSAGE_CHARS: usize = 600;
/// The length of the shortest idempotency key.
const OPAQUE_CHARS: usize = 16;
const MASK: &str = "[hidden]";

/// A URL without its user, password, query and fragment.
pub(super) fn url(url: &Url) -> String {
    let rest = &url[Position::BeforeHost..Position::AfterPath];
    format!("{}://{rest}", url.scheme()).chars().take(EXCERPT_CHARS).collect()
}

/// The start of a seller's text, on one line. Sellers echo requests in their errors, so this hides
/// `secrets` and every word that looks like a key or a token.
pub(super) fn excerpt(text: impl AsRef<[u8]>, secrets: &[Arc<str>]) -> String {
    let text = text.as_ref();
    let mut text = String::from_utf8_lossy(&text[..text.len().min(SCANNED_BYTES)]);
    // A very short secret is hidden only as a whole word: its letters occur everywhere.
    for secret in secrets.iter().filter(|secret| secret.len() >= 4) {
        text = text.replace(&**secret, MASK).into();
    }
    let ends_word = |c: char| !(c.is_ascii_alphanumeric() || "_.:-+/=@%?&~".contains(c));
    let printable = |c: char| if c.is_ascii_graphic() || c.is_alphanumeric() { c } else { ' ' };
    let pieces = text.split_inclusive(ends_word).flat_map(|piece| {
        let word = piece.trim_end_matches(ends_word);
        let opaque =
            word.len() >= OPAQUE_CHARS && word.contains(|c: char| c.is_ascii_digit() || "-@=".contains(c));
        [
            if opaque || secrets.iter().any(|secret| **secret == *word) { MASK } else { word },
            &piece[word.len()..],
        ]
    });
    pieces.flat_map(str::chars).map(printable).take(EXCERPT_CHARS).collect::<String>().trim().to_owned()
}

/// The start of a text, never cut inside a word: half of an echoed secret could not be found and struck.
pub(crate) fn whole_words(text: &str) -> String {
    match text.char_indices().nth(MESSAGE_CHARS) {
        Some((end, _)) => format!("{}…", text[..end].trim_end_matches(|it: char| it.is_ascii_graphic())),
        None => text.trim().into(),
    }
}

/// The innermost cause of an HTTP error, which never names the URL.
pub(super) fn cause(error: reqwest::Error) -> String {
    FetchError::from(error).to_string().chars().filter(|c| !c.is_control()).take(EXCERPT_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excerpt_hides_keys_and_tokens_and_stays_on_one_short_line() {
        let text = "bad\r\n\u{1b}\u{202e}key 'a0f3906c-3de2-4afe' for Bearer sesame in get_adcp_capabilities";
        assert_eq!(
            excerpt(text, &["sesame".into()]),
            "bad    key '[hidden]' for Bearer [hidden] in get_adcp_capabilities"
        );
        assert_eq!(excerpt("é".repeat(100_000), &[]).chars().count(), EXCERPT_CHARS);
    }
}
