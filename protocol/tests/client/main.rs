//! The client against small sellers on loopback, and against the protocol's vectors.

mod a2a;
mod books;
mod credentials;
mod dialects;
mod failures;
mod mcp;
mod mock;
mod polling;
mod vectors;
