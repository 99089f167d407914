//! The background chores of adcp-ledger: resend, poll, read back, resume, publish, watch, prune.
