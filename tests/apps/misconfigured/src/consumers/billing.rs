use clove_runtime::prelude::*;

#[consumer(bus = "events", channel = "orders.created", subscription = "billing")]
async fn handle(_: ()) -> Result<()> {
    Ok(())
}

#[consumer(bus = "presence", channel = pattern("user.*"), subscription = "s", retry(attempts = 5))]
async fn online(_: ()) -> Result<()> {
    Ok(())
}
