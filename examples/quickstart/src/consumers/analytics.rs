use clove_runtime::prelude::*;

use crate::{Ctx, Order};

#[consumer(
    bus = "events",
    channel = "orders.created",
    subscription = "analytics",
    max_in_flight = 8
)]
async fn handle(order: Order, ctx: &Ctx) -> Result<()> {
    ctx.progress
        .done(format!("analytics: counted {}", order.id));
    Ok(())
}
