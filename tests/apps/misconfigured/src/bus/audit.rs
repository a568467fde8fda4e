use clove_runtime::prelude::*;

#[bus]
fn audit() -> Result<MemoryBus> {
    Err("amqp://audit:hunter2@rabbit:5672 refused the connection".into())
}
