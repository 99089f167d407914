//! Everything that moves an operation.

pub(crate) mod actions;
pub(crate) mod advance;
pub(crate) mod callbacks;
pub(crate) mod commit;
pub(crate) mod dispatch;
pub(crate) mod readback;
pub(crate) mod recent;
pub(crate) mod relay;
pub(crate) mod stage;
pub(crate) mod waiting;
