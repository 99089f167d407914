//! Who may call which seller, and the one gate that every call passes.

mod health;
mod traffic;

pub(crate) mod access;
pub(crate) mod directory;
pub(crate) mod gate;
pub(crate) mod peers;
pub(crate) mod scans;
