//! Looking after a deployment.

pub(crate) mod doctor;
pub(crate) mod prune;
pub(crate) mod reseal;
