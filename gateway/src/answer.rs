//! An AdCP response as the result of an MCP tool call.

use bytes::Bytes;

/// The response goes out twice, since older clients and most language models read only the text.
pub(crate) fn tool_result(response: &str, is_error: bool) -> Bytes {
    let mut out = Vec::with_capacity(response.len() * 9 / 4 + 128);
    out.extend_from_slice(br#"{"content":[{"type":"text","text":"#);
    serde_json::to_writer(&mut out, response).expect("a string always serializes into a vector");
    out.extend_from_slice(br#"}],"structuredContent":"#);
    out.extend_from_slice(response.as_bytes());
    out.extend_from_slice(if is_error { br#","isError":true}"# } else { br#","isError":false}"# });
    out.into()
}
