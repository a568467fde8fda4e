use clove_runtime::prelude::*;

use crate::events::{INVOICE_CREATED, Invoice, ORDER_CREATED, Order};
use crate::{Ctx, inbox};

/// Issues one invoice for each order, however often the order is delivered.
#[consumer(
    bus = "events",
    channel = ORDER_CREATED,
    subscription = "billing",
    validate,
    max_in_flight = 8,
    timeout = "15s",
    retry(within = "24h", backoff(base = "250ms", max = "1m")),
    breaker
)]
async fn handle(order: Order, ctx: &Ctx, message: &Message) -> Result<()> {
    inbox::require_id(message)?;
    let mut transaction = ctx.db.begin().await?;
    if inbox::claim(&mut transaction, std::slice::from_ref(message)).await? == [false] {
        return Ok(());
    }
    sqlx::query("INSERT INTO invoices (order_id, total_cents) VALUES ($1, $2)")
        .bind(&order.id)
        .bind(order.total_cents)
        .execute(&mut *transaction)
        .await?;
    let invoice = Invoice {
        order_id: order.id,
        total_cents: order.total_cents,
    };
    ctx.outbox
        .commit(transaction, INVOICE_CREATED, &invoice.order_id, &invoice)
        .await?;
    tracing::info!(order = invoice.order_id, "invoiced");
    Ok(())
}
