//! The integration tests, as one binary. Those that need a broker or a compiler are ignored by plain
//! `cargo test`; `tests/run` runs them all.

mod asyncapi;
mod batches;
mod boot;
mod breaker;
mod cli;
mod clusters;
mod compiler;
mod conformance;
mod context;
mod dead_letters;
mod delays;
mod docs;
mod engine;
mod faults;
mod harness;
mod http;
mod install;
mod memory;
mod nats;
mod order;
mod outcomes;
mod pause;
mod payloads;
mod poison;
mod rabbit;
mod rate;
mod redis;
mod shutdown;
mod structure;
mod telemetry;
mod upgrade;
