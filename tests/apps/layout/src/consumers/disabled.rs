use clove_runtime::prelude::*;

#[consumer(bus = "events", channel = "never", subscription = "never")]
async fn handle(_: ()) -> Result<()> {
    Ok(())
}
