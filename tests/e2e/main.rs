//! The ledger end to end, on real PostgreSQL, sockets and processes. One binary, so that the tests share one server.

mod support;

mod a2a;
mod api;
mod bad_days;
mod cli;
mod config;
mod console;
mod crashes;
mod database_access;
mod demo;
mod events;
mod evidence_matrix;
mod examples;
mod field_cases;
mod first_format;
mod gateway;
mod kubernetes;
mod ledger_keys;
mod limits;
mod manual;
mod media_buys;
mod money;
mod official_seller;
mod outages;
mod previous_release;
mod reconcile;
mod recovery;
mod retention;
mod schemathesis;
mod secrets;
mod staging;
mod tools;
mod trust;
mod upgrades;
mod watches;
