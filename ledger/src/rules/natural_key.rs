//! Natural keys: which spellings are one key, and which purchase holds it.

use icu_properties::{CodePointSetData, props::DefaultIgnorableCodePoint};
use unicode_normalization::UnicodeNormalization;

/// A key as it is stored and shown.
pub fn normal(natural_key: &str) -> String {
    natural_key.trim().nfc().collect()
}

/// A key as it is compared. Spellings that a person could take for one another must not buy twice, so
/// letter case, invisible characters and the width of a gap make no difference.
pub fn fold(text: &str) -> String {
    let invisible = CodePointSetData::new::<DefaultIgnorableCodePoint>();
    let visible: String = text.chars().filter(|letter| !invisible.contains(*letter)).nfd().collect();
    visible.split_whitespace().collect::<Vec<_>>().join(" ").to_uppercase().to_lowercase().nfc().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_that_look_alike_are_one_key() {
        for other in
            ["\u{feff}order-1", "order\u{200b}-1", "order-1\u{200e}", "Order-1", "\u{200b} or\u{ad}der-1"]
        {
            assert_eq!(fold(other), "order-1", "{other:?}");
        }
        assert_eq!(fold("Stra\u{df}e\u{a0} e\u{200d}\u{301}"), fold("STRASSE \u{c9}"));
        assert_ne!(fold("order 1"), fold("order1"));
    }
}
