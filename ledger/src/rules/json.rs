//! Writing our own types as JSON, which cannot fail.

use std::sync::Arc;

use serde::Serialize;
use serde_json::value::RawValue;

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("our own types have only string keys")
}

pub(crate) fn raw(value: &impl Serialize) -> Arc<RawValue> {
    serde_json::value::to_raw_value(value).expect("our own types have only string keys").into()
}
