use std::sync::Arc;

use clove_runtime::prelude::*;

use crate::services::log::Log;

#[di(lifetime = "session")]
fn cart(log: Arc<Log>, hooks: &Hooks) -> Result<Vec<u32>> {
    log.track("cart", hooks)?;
    Ok(vec![1])
}
