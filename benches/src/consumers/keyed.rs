use clove_runtime::prelude::*;

use crate::work::{self, Order};

#[consumer(
    bus = "events",
    channel = "ordered",
    subscription = "s",
    max_in_flight = 64,
    ordered
)]
async fn ordered(order: Order) -> Result<()> {
    work::handle_slowly(&order).await;
    Ok(())
}

#[consumer(
    bus = "events",
    channel = "unordered",
    subscription = "s",
    max_in_flight = 64
)]
async fn unordered(order: Order) -> Result<()> {
    work::handle_slowly(&order).await;
    Ok(())
}
