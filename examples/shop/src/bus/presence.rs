use clove_runtime::prelude::*;
use clove_runtime::redis::RedisPubSub;
use clove_runtime::{Capabilities, Retries};

use crate::services::config::Config;

/// For what every replica should hear, and can afford to miss.
#[bus]
async fn presence(config: &Config) -> Result<impl Bus> {
    Ok(
        match config
            .bus_url
            .as_ref()
            .filter(|url| url.starts_with("redis"))
        {
            Some(url) => RedisPubSub::connect(url).await?.boxed(),
            None => MemoryBus::new()
                .with_capabilities(Capabilities {
                    retries: Retries::None,
                    patterns: true,
                })
                .boxed(),
        },
    )
}
