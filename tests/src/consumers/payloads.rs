//! Consumers that differ in how they take their payload.

use clove_runtime::Raw;
use clove_runtime::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Ctx, Job};

pub const ORDER_PLACED: Channel<Order> = Channel::new("typed");

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    #[serde(alias = "id")]
    #[schemars(length(min = 2))]
    pub order_id: String,
    #[schemars(range(min = 0))]
    pub total: f64,
    #[serde(default)]
    pub lines: Vec<Line>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Line {
    #[schemars(range(min = 1))]
    pub quantity: u32,
}

/// Publishes the order as the handler got it.
#[consumer(bus = "events", channel = ORDER_PLACED, subscription = "s", retry(attempts = 3))]
async fn typed(order: Order, ctx: &Ctx) -> Result<()> {
    Ok(ctx.bus.events.publish("echo", &order).await?)
}

#[consumer(
    bus = "events",
    channel = "schema",
    subscription = "s",
    validate,
    retry(attempts = 3)
)]
async fn schema(_: Order) -> Result<()> {
    Ok(())
}

fn not_free(order: &Order) -> Result<(), &'static str> {
    if order.total == 0.0 {
        Err("total must not be zero")
    } else {
        Ok(())
    }
}

#[consumer(bus = "events", channel = "inspected", subscription = "s", validate = not_free, retry(attempts = 3))]
async fn inspected(_: Order, message: &Message) -> Result<(), String> {
    if message.channel() == "inspected" {
        Ok(())
    } else {
        Err("wrong channel".to_owned())
    }
}

fn lower_case(names: Vec<String>) -> Result<Vec<String>> {
    Ok(names.iter().map(|name| name.to_lowercase()).collect())
}

#[consumer(bus = "events", channel = "normalised", subscription = "s", validate = lower_case)]
async fn normalised(names: Vec<String>, ctx: &Ctx) -> Result<()> {
    Ok(ctx.bus.events.publish("echo", &names).await?)
}

/// Always fails, whatever the bytes.
#[consumer(
    bus = "events",
    channel = "raw",
    subscription = "raw",
    retry(attempts = 3, backoff(base = "10ms"))
)]
async fn raw(body: Raw, ctx: &Ctx, message: &Message) -> Result<()> {
    ctx.journal
        .run(Job::new(body.len() as u32).failing(u32::MAX), message)
        .await
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Refusal(#[from] clove_runtime::Reject);

/// Rejects with the payload as its reason, from under two other libraries' errors.
#[consumer(
    bus = "events",
    channel = "wrapped",
    subscription = "s",
    retry(attempts = 3)
)]
async fn wrapped(reason: String) -> anyhow::Result<()> {
    Err(anyhow::Error::new(Refusal(clove_runtime::Reject::new(reason))).context("while billing"))
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(tag = "method")]
pub enum Payment {
    Card {
        ids: Vec<u64>,
        wallet: Option<Wallet>,
    },
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(tag = "kind")]
pub enum Wallet {
    Phone,
}

#[consumer(bus = "events", channel = "payments", subscription = "s")]
async fn payments(payments: Vec<Payment>, ctx: &Ctx) -> Result<()> {
    let ids = payments.iter().map(|Payment::Card { ids, .. }| ids);
    Ok(ctx.bus.events.publish("echo", &Vec::from_iter(ids)).await?)
}

#[consumer(bus = "events", channel = "ids", subscription = "s", validate)]
async fn ids(ids: std::collections::BTreeSet<u128>, ctx: &Ctx) -> Result<()> {
    Ok(ctx.bus.events.publish("echo", &ids).await?)
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Scan {
    pub image: bytes::Bytes,
}

#[consumer(bus = "events", channel = "scans", subscription = "s")]
async fn scans(scan: clove_runtime::MsgPack<Scan>, ctx: &Ctx) -> Result<()> {
    Ok(ctx.bus.events.publish("echo", &scan).await?)
}
