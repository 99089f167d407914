//! Exhaustive checks of the real rules against modelled sellers.
//!
//! [`single`] follows one purchase through every channel, and [`market`] several writes that bear on one another.
//!
//! `cargo test --workspace --test model -- --nocapture` prints the size of each scenario.
//! `ADCP_MODEL_DEPTH=deep` allows one more fault in each, and is best run with `--release`.

mod clock;
mod market;
mod search;
mod single;
