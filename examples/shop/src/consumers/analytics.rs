use std::collections::BTreeMap;

use clove_runtime::BatchError;
use clove_runtime::prelude::*;

use crate::events::{ORDER_CREATED, Order};
use crate::{Ctx, inbox, sql};

/// Adds up each customer's orders, with two statements for a whole batch.
#[consumer(
    bus = "events",
    channel = ORDER_CREATED,
    subscription = "analytics",
    validate,
    batch(size = 100, wait = "50ms"),
    timeout = "15s",
    retry(within = "24h", backoff(base = "250ms", max = "1m")),
    breaker
)]
async fn handle(orders: Vec<Order>, ctx: &Ctx, messages: &[Message]) -> Result<()> {
    let mut transaction = ctx.db.begin().await?;
    let mut sales = BTreeMap::<_, (i64, i64)>::new();
    for (order, _) in orders
        .iter()
        .zip(inbox::claim(&mut transaction, messages).await?)
        .filter(|(_, is_new)| *is_new)
    {
        let (count, total) = sales.entry(&order.customer).or_default();
        (*count, *total) = (*count + 1, *total + order.total_cents);
    }
    if !sales.is_empty() {
        let upsert = "INSERT INTO sales (customer, orders, total_cents) VALUES ? ON CONFLICT (customer) DO UPDATE \
                      SET orders = sales.orders + excluded.orders, total_cents = sales.total_cents + excluded.total_cents";
        let upsert = sqlx::query(sql::with_rows(upsert, sales.len(), 3));
        let upsert = sales
            .into_iter()
            .fold(upsert, |upsert, (customer, (count, total))| {
                upsert.bind(customer).bind(count).bind(total)
            });
        upsert.execute(&mut *transaction).await?;
    }
    transaction.commit().await?;

    let mut failed = BatchError::default();
    for (index, message) in messages.iter().enumerate() {
        inbox::require_id(message).unwrap_or_else(|error| failed.add(index, error));
    }
    failed.into_result()
}
