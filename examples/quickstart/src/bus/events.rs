use clove_runtime::prelude::*;
use clove_runtime::redis::RedisStreams;

/// This file's name makes it `ctx.bus.events`.
#[bus]
async fn events() -> Result<impl Bus> {
    let url = std::env::var("BUS_URL").unwrap_or_default();
    Ok(match url.split(':').next() {
        None | Some("") => MemoryBus::new().boxed(),
        _ => RedisStreams::connect(&url).await?.boxed(),
    })
}
