//! The transactional outbox. An event is a row, committed with the change that it tells of, and a relay
//! publishes the rows. So there is never a change without its event, nor an event without its change.

use std::time::{Duration, SystemTime};

use clove_runtime::App;
use clove_runtime::prelude::*;
use futures_util::future::join_all;
use serde::Serialize;
use sqlx::{Any, Transaction};
use tokio::sync::Notify;

use crate::{Ctx, sql};

const BATCH: usize = 200;
/// How often to look for rows that another replica left.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Outbox {
    has_rows: Notify,
}

#[service]
fn outbox() -> Outbox {
    Outbox {
        has_rows: Notify::new(),
    }
}

impl Outbox {
    /// Commits `transaction` with an event in it. `key` must be unique on the channel.
    pub async fn commit<T: Serialize>(
        &self,
        mut transaction: Transaction<'_, Any>,
        channel: Channel<T>,
        key: &str,
        event: &T,
    ) -> Result<()> {
        sqlx::query("INSERT INTO outbox (id, channel, payload, due) VALUES ($1, $2, $3, $4)")
            .bind(format!("{}:{key}", channel.name()))
            .bind(channel.name())
            .bind(serde_json::to_string(event)?)
            .bind(unix_ms(Duration::ZERO))
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        self.has_rows.notify_one();
        Ok(())
    }
}

/// Runs on every replica.
pub async fn relay(app: App<Ctx>) -> Result<()> {
    let ctx = app.ctx();
    loop {
        let relayed = relay_once(&ctx)
            .await
            .inspect_err(|error| tracing::warn!("the outbox will be tried again: {error}"));
        let more = async {
            match relayed {
                Ok(BATCH) => {}
                Ok(_) => {
                    drop(tokio::time::timeout(POLL_INTERVAL, ctx.outbox.has_rows.notified()).await)
                }
                Err(_) => tokio::time::sleep(POLL_INTERVAL).await,
            }
        };
        tokio::select! {
            biased;
            () = app.stopping() => return Ok(()),
            () = more => {}
        }
    }
}

/// Leases the oldest rows, publishes them, and deletes those that the broker confirmed. Returns how many.
///
/// If the replica dies, the lease runs out and another publishes them, under the same ids.
pub async fn relay_once(ctx: &Ctx) -> Result<usize> {
    // The outer test of `due` is made again on a row that another replica has just leased.
    let lease = "UPDATE outbox SET due = $1 WHERE due <= $2 \
                 AND id IN (SELECT id FROM outbox WHERE due <= $2 ORDER BY due LIMIT $3) RETURNING id, channel, payload";
    let lease = sqlx::query_as(lease)
        .bind(unix_ms(ctx.config.lease))
        .bind(unix_ms(Duration::ZERO))
        .bind(BATCH as i64);
    let rows: Vec<(String, String, String)> = lease.fetch_all(&*ctx.db).await?;

    let publishes = rows.iter().map(|(id, channel, payload)| {
        ctx.bus
            .events
            .publish_raw(channel, payload.clone())
            .id(id)
            .into_future()
    });
    let results = join_all(publishes).await;
    let confirmed: Vec<_> = rows
        .iter()
        .zip(&results)
        .filter(|(_, result)| result.is_ok())
        .map(|((id, ..), _)| id)
        .collect();
    if !confirmed.is_empty() {
        let delete = sqlx::query(sql::with_rows(
            "DELETE FROM outbox WHERE id IN (?)",
            confirmed.len(),
            1,
        ));
        confirmed
            .into_iter()
            .fold(delete, |delete, id| delete.bind(id))
            .execute(&*ctx.db)
            .await?;
    }
    results.into_iter().collect::<Result<(), _>>()?;
    Ok(rows.len())
}

fn unix_ms(from_now: Duration) -> i64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + from_now).as_millis() as i64
}
