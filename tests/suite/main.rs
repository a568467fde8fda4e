//! The integration tests, as one binary. Those that need a broker or a compiler are ignored by plain
//! `cargo test`; `tests/run` runs them all.

mod asyncapi;
mod batches;
mod boot;
mod cli;
mod compiler;
mod conformance;
mod context;
mod dead_letters;
mod docs;
mod faults;
mod harness;
mod http;
mod install;
mod memory;
mod nats;
mod outcomes;
mod payloads;
mod rabbit;
mod redis;
mod shutdown;
mod telemetry;
mod upgrade;
