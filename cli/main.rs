//! The `adcp-ledger` binary.

fn main() {}
