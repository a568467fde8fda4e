use std::sync::Arc;

use clove_runtime::prelude::*;

use crate::services::log::Log;

#[di(lifetime = "request", eager)]
fn tracer(log: Arc<Log>, trigger: &Trigger, hooks: &Hooks) -> Result<Trigger> {
    log.track("tracer", hooks)?;
    Ok(trigger.clone())
}
