//! Each suite prints one or more tables.

pub mod generated;
pub mod http;
pub mod memory;
pub mod nats;
pub mod order;
pub mod rabbit;
pub mod redis;
pub mod wide;
