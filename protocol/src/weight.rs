//! What a JSON document takes in memory once it is parsed, told from its text.
//!
//! Length says little: ten megabytes of one string take ten, and ten of `{"a":1}` take eight hundred.

use memchr::memchr2;
use serde_json::Value;

/// A map keeps its members in nodes of eleven, which are half full once there are several.
const NODE: usize = 640;
const NODE_MEMBERS: usize = 11;
const ITEM: usize = size_of::<Value>();
const SMALLEST_LIST: usize = 4;
const ALLOCATION: usize = 16;
/// Deeper than any document that is accepted.
const MAX_OPEN: usize = 128;

/// About how many bytes the parsed document takes. For text that is not JSON, it covers what a parser would
/// build before it found the fault.
pub fn weight(text: &[u8]) -> usize {
    let (mut total, mut at) = (0, 0);
    // How many commas each open list or object has had.
    let (mut commas, mut open) = (0, Vec::new());
    while let Some(byte) = text.get(at) {
        at += 1;
        match byte {
            b'"' => {
                let string = string(&text[at..]);
                at += string.len() + 1;
                total += string.len().next_multiple_of(ALLOCATION) + embedded(string);
            }
            b'{' | b'[' if open.len() < MAX_OPEN => {
                open.push((*byte, std::mem::take(&mut commas)));
                let is_empty = matches!(text.get(at), Some(b'}' | b']'));
                total += usize::from(!is_empty) * if *byte == b'{' { NODE } else { SMALLEST_LIST * ITEM };
            }
            b'}' | b']' => commas = open.pop().map_or(0, |(_, outer)| outer),
            b',' => {
                commas += 1;
                total += match open.last() {
                    Some((b'{', _)) if commas == NODE_MEMBERS => 2 * NODE,
                    Some((b'{', _)) if commas > NODE_MEMBERS => NODE / (NODE_MEMBERS / 2),
                    // A list doubles when it is full.
                    Some((b'[', _)) if commas >= SMALLEST_LIST && commas.is_power_of_two() => commas * ITEM,
                    _ => 0,
                };
            }
            _ => {}
        }
    }
    total
}

/// The text up to the quote that ends a string.
fn string(text: &[u8]) -> &[u8] {
    let mut end = 0;
    while let Some(found) = text.get(end..).and_then(|rest| memchr2(b'"', b'\\', rest)) {
        if text[end + found] == b'"' {
            return &text[..end + found];
        }
        end += found + 2;
    }
    text
}

/// A string that holds an object, as MCP's text content does, is parsed too.
fn embedded(string: &[u8]) -> usize {
    let cost = |byte: &u8| match byte {
        b'{' => NODE,
        b'[' => SMALLEST_LIST * ITEM,
        b',' => 2 * ITEM,
        _ => 1,
    };
    if string.starts_with(b"{") { string.iter().map(cost).sum() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_objects_weigh_far_more_than_text_of_their_length() {
        let objects = format!("[{}0]", r#"{"a":1},"#.repeat(1023));
        assert_eq!(weight(objects.as_bytes()), 1023 * (NODE + ALLOCATION) + 1024 * ITEM);
        let prose = serde_json::to_vec(&objects).unwrap();
        assert!(weight(&prose) < prose.len() + ALLOCATION);
        let embedded = serde_json::to_vec(&format!(r#"{{"list":{objects}}}"#)).unwrap();
        assert!(weight(&embedded) > 1023 * NODE);
    }

    #[test]
    fn text_that_breaks_off_is_weighed_as_far_as_it_goes() {
        assert!(weight(format!("[{}", "0,".repeat(1024)).as_bytes()) >= 1024 * ITEM);
        assert_eq!([weight(b"]},"), weight(b"\"\\")], [0, ALLOCATION]);
    }
}
