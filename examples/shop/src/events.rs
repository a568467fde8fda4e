//! The channels, and what they carry.

use clove_runtime::Channel;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const ORDER_CREATED: Channel<Order> = Channel::new("orders.created");
pub const INVOICE_CREATED: Channel<Invoice> = Channel::new("invoices.created");
pub const CUSTOMER_SEEN: Channel<CustomerSeen> = Channel::new("customers.seen");

pub const MAX_CENTS: i64 = 100_000_000_000;

/// An order that a customer has placed.
#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Order {
    /// Chosen by the client, so that a repeated request places one order.
    #[schemars(length(min = 1, max = 100))]
    pub id: String,
    #[schemars(length(min = 1, max = 100))]
    pub customer: String,
    #[schemars(range(min = 1, max = MAX_CENTS))]
    pub total_cents: i64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Invoice {
    pub order_id: String,
    pub total_cents: i64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CustomerSeen {
    pub customer: String,
}
