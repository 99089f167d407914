//! Who may call which seller, and the one gate that every call passes.

pub(crate) mod access;
pub(crate) mod directory;
pub(crate) mod gate;
pub(crate) mod peers;
pub(crate) mod scans;
