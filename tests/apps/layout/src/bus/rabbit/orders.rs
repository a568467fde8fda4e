#[clove_runtime::bus]
fn orders() -> clove_runtime::MemoryBus {
    clove_runtime::MemoryBus::new()
}
