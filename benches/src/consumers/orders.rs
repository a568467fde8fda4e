use clove_runtime::prelude::*;

use crate::work::{self, Order};

#[consumer(bus = "events", channel = "orders", subscription = "plain")]
async fn plain(order: Order) -> Result<()> {
    work::handle(&order);
    Ok(())
}

#[consumer(
    bus = "events",
    channel = "orders",
    subscription = "validated",
    validate
)]
async fn validated(order: Order) -> Result<()> {
    work::handle(&order);
    Ok(())
}

#[consumer(bus = "events", channel = "orders", subscription = "timed")]
async fn timed(order: Order) -> Result<()> {
    work::handle_timed(&order);
    Ok(())
}

#[consumer(
    bus = "events",
    channel = "orders",
    subscription = "waiting_64",
    max_in_flight = 64
)]
async fn waiting_64(order: Order) -> Result<()> {
    work::handle_slowly(&order).await;
    Ok(())
}

#[consumer(
    bus = "events",
    channel = "orders",
    subscription = "waiting_512",
    max_in_flight = 512
)]
async fn waiting_512(order: Order) -> Result<()> {
    work::handle_slowly(&order).await;
    Ok(())
}

#[consumer(
    bus = "events",
    channel = "orders",
    subscription = "retrying",
    retry(attempts = 2, backoff(base = "250ms", jitter = false))
)]
async fn retrying(order: Order, message: &Message) -> Result<()> {
    if message.attempt() == 1 {
        return Err("on purpose".into());
    }
    work::handle_timed(&order);
    Ok(())
}

#[consumer(bus = "events", channel = "orders", subscription = "rejecting")]
async fn rejecting(order: Order) -> Result<()> {
    work::handle(&order);
    Err(reject("on purpose"))
}

#[consumer(
    bus = "events",
    channel = "orders",
    subscription = "batched",
    batch(size = 100, wait = "50ms")
)]
async fn batched(orders: Vec<Order>) -> Result<()> {
    orders.iter().for_each(work::handle);
    Ok(())
}
