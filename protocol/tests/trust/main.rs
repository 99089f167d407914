//! Signatures, callbacks, key discovery and the fetch guard, through the crate's public interface.

mod callback_vectors;
mod callbacks;
mod discovery;
mod guard;
mod pins;
mod request_signing;
mod revocation;
mod rotation;
mod site;
mod support;
