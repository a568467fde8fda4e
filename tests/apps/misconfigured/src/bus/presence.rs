use clove_runtime::prelude::*;
use clove_runtime::{Capabilities, Retries};

#[bus]
fn presence() -> impl Bus {
    MemoryBus::new().with_capabilities(Capabilities {
        retries: Retries::None,
        patterns: false,
    })
}
