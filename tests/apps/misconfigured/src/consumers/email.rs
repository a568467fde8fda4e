use clove_runtime::prelude::*;

#[consumer(
    bus = "events",
    channel = "orders.created",
    subscription = "billing",
    retry(attempts = 2, backoff(base = "1s"))
)]
async fn handle(_: ()) -> Result<()> {
    Ok(())
}
