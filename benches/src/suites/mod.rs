//! Each suite prints one or more tables.

pub mod memory;
pub mod redis;
pub mod wide;
