use clove_runtime::prelude::*;

/// Each suite puts its own bus here.
#[bus]
fn events() -> impl Bus {
    MemoryBus::new()
}
