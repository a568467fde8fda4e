use clove_runtime::prelude::*;

use crate::support::Tuning;

#[bus]
async fn events() -> Result<impl Bus> {
    match std::env::var("CLOVE_TEST_BUS") {
        Ok(url) => Tuning::from_env().connect(&url).await,
        Err(_) => Ok(MemoryBus::new().boxed()),
    }
}
