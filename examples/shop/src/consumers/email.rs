use clove_runtime::prelude::*;

use crate::events::{INVOICE_CREATED, Invoice};

/// Sends the customer their invoice. Here that is a log line.
///
/// Mail cannot join a transaction, so a real provider would get the message's id as its idempotency key.
#[consumer(bus = "events", channel = INVOICE_CREATED, subscription = "email", retry(within = "24h"), breaker)]
async fn handle(invoice: Invoice, message: &Message) -> Result<()> {
    tracing::info!(
        order = invoice.order_id,
        idempotency_key = message.id(),
        "emailed the invoice"
    );
    Ok(())
}
