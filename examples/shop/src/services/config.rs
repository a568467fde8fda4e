use std::env;
use std::time::Duration;

use clove_runtime::prelude::*;

pub struct Config {
    pub database_url: String,
    /// Without it, the buses are in memory.
    pub bus_url: Option<String>,
    /// How long a dead replica keeps its messages and its part of the outbox.
    pub lease: Duration,
}

#[service]
fn config() -> Config {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    Config {
        database_url: variable("DATABASE_URL")
            .unwrap_or_else(|| "sqlite://shop.db?mode=rwc".to_owned()),
        bus_url: variable("BUS_URL"),
        lease: Duration::from_secs(10),
    }
}
