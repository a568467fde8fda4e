use std::sync::Arc;

use clove_runtime::prelude::*;

use crate::services::log::Log;

#[bus]
async fn events(log: Arc<Log>, hooks: &Hooks) -> Result<impl Bus> {
    log.track("events", hooks)?;
    Ok(MemoryBus::new())
}
