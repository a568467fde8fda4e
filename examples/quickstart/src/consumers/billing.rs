use clove_runtime::prelude::*;

use crate::{Ctx, Order};

#[consumer(bus = "events", channel = "orders.created", subscription = "billing")]
async fn handle(order: Order, ctx: &Ctx) -> Result<()> {
    if order.total < 0.0 {
        ctx.progress
            .done(format!("billing:   {} goes to the dead letters", order.id));
        return Err(reject("negative total"));
    }
    ctx.progress.done(format!(
        "billing:   invoiced {} for {:.2}",
        order.id, order.total
    ));
    Ok(())
}
