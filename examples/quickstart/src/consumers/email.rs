use clove_runtime::prelude::*;

use crate::{Ctx, Order};

#[consumer(
    bus = "events",
    channel = "orders.created",
    subscription = "email",
    retry(within = "24h", backoff(base = "200ms", max = "5m")),
    breaker
)]
async fn handle(order: Order, ctx: &Ctx, message: &Message) -> Result<()> {
    if order.id == "o2" && message.attempt() == 1 {
        println!("email:     {} failed, and will retry", order.id);
        return Err("the mail server is busy".into());
    }
    ctx.progress.done(format!(
        "email:     confirmed {} on attempt {}",
        order.id,
        message.attempt()
    ));
    Ok(())
}
