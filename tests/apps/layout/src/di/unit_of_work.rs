use std::sync::Arc;

use clove_runtime::prelude::*;

use crate::services::log::Log;

pub struct UnitOfWork(pub Arc<Trigger>);

#[di(lifetime = "request")]
async fn unit_of_work(log: Arc<Log>, tracer: Arc<Trigger>, hooks: &Hooks) -> Result<UnitOfWork> {
    log.track("work", hooks)?;
    Ok(UnitOfWork(tracer))
}
