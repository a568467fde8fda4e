//! The integration tests, as one binary. Those that need a broker or a compiler are ignored by plain
//! `cargo test`; `tests/run` runs them all.

mod boot;
mod compiler;
mod conformance;
mod context;
mod faults;
mod harness;
mod memory;
mod outcomes;
mod payloads;
mod redis;
mod shutdown;
