//! Everything that moves an operation. Each file ends in `commit`, the one path by which anything changes.
//!
//! A `PUT` goes down through `stage`, `dispatch` and `permit`. A callback goes through `callbacks`.
//! A worker comes in at `work`, which hands on to `dispatch`, `poll`, `readback` or `stop`.

pub(crate) mod actions;
pub(crate) mod callbacks;
pub(crate) mod commit;
pub(crate) mod dispatch;
pub(crate) mod freezes;
pub(crate) mod layout;
mod limits;
mod notice;
pub(crate) mod pauses;
pub(crate) mod permit;
pub(crate) mod poll;
pub(crate) mod readback;
pub(crate) mod relay;
pub(crate) mod scan;
pub(crate) mod stage;
pub(crate) mod stop;
pub(crate) mod waiting;
pub(crate) mod work;
