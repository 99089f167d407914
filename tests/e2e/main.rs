//! The ledger end to end, on real PostgreSQL, sockets and processes. One binary, so that the tests share one server.

mod support;

mod evidence_matrix;
mod field_cases;
