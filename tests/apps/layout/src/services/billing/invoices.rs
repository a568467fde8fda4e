use std::sync::Arc;

use clove_runtime::prelude::*;

use crate::services::log::Log;

pub struct Invoices {
    pub most: u32,
}

#[service]
async fn invoices(log: Arc<Log>, limits: &u32, hooks: &Hooks) -> Result<Invoices> {
    log.track("invoices", hooks)?;
    Ok(Invoices { most: *limits })
}
