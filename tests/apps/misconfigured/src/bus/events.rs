use clove_runtime::prelude::*;
use clove_runtime::{Capabilities, Retries};

#[bus]
fn events() -> impl Bus {
    MemoryBus::new().with_capabilities(Capabilities {
        retries: Retries::Immediate,
        patterns: true,
    })
}
