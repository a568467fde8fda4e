//! Delays with no plugin.
//!
//! RabbitMQ expires only the message at the head of a queue, so each queue here has one fixed time to
//! live, twice that of the one below. A message's routing key spells its delay in binary, and it waits in
//! the queue of each digit that is set. It ends in [`DUE`], from which `relay.rs` takes it on.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, ExchangeKind};

use super::declare::Declarer;
use super::link::Link;
use super::sender::Publish;
use super::topology::{EXPELLED, dead_lettering_to};
use super::wire;
use crate::buses::shared::{envelope, stable_hash};
use crate::{Headers, Result};

const UNIT_MS: u64 = 32;
/// Enough for 49 days. The relay sends a longer delay round again.
const LEVELS: u32 = 27;
/// Where messages leave the last level.
pub(super) const EXIT: &str = "clove.delay.exit";
pub(super) const DUE: &str = "clove.delay.due";
/// The last word of a routing key that leads to [`DUE`].
const DUE_ADDRESS: &str = "due";
/// Format 1's place for retries whose queue was deleted. Format 2 does not create it.
pub(super) const PARKED: &str = "clove.delay.parked";

const QUEUE_HEADER: &str = "x-clove-queue";
const EXCHANGE_HEADER: &str = "x-clove-exchange";
const DELAYED_AT_HEADER: &str = "x-clove-delayed-at";
const DUE_AT_HEADER: &str = "x-clove-due-at";

/// Where a delayed message is going, and when.
pub(super) struct Ticket {
    /// Empty for a retry, whose key is then the name of its queue.
    pub(super) exchange: String,
    pub(super) key: String,
    delayed_at: SystemTime,
    due_at: SystemTime,
}

impl Ticket {
    pub(super) fn new(exchange: &str, key: &str, delay: Duration) -> Self {
        let now = SystemTime::now();
        // Headers have whole milliseconds, rounded down.
        let due_at = now + delay + Duration::from_millis(1);
        Self {
            exchange: exchange.to_owned(),
            key: key.to_owned(),
            delayed_at: now,
            due_at,
        }
    }

    pub(super) fn write(&self, headers: &mut Headers) {
        headers.insert(QUEUE_HEADER.to_owned(), self.key.clone());
        if !self.exchange.is_empty() {
            headers.insert(EXCHANGE_HEADER.to_owned(), self.exchange.clone());
        }
        headers.insert(
            DELAYED_AT_HEADER.to_owned(),
            envelope::write_time(self.delayed_at),
        );
        headers.insert(DUE_AT_HEADER.to_owned(), envelope::write_time(self.due_at));
    }

    /// Removes it from the headers.
    pub(super) fn take(headers: &mut Headers) -> Option<Self> {
        let key = headers.shift_remove(QUEUE_HEADER)?;
        let exchange = headers.shift_remove(EXCHANGE_HEADER).unwrap_or_default();
        let mut time = |name| {
            let milliseconds = headers.shift_remove(name)?.parse().ok()?;
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(milliseconds))
        };
        let delayed_at = time(DELAYED_AT_HEADER).unwrap_or(SystemTime::UNIX_EPOCH);
        let due_at = time(DUE_AT_HEADER).unwrap_or(SystemTime::UNIX_EPOCH);
        Some(Self {
            exchange,
            key,
            delayed_at,
            due_at,
        })
    }

    /// What is left of a delay that a policy has cut short, or that was too long for one pass. A clock
    /// that is behind the writer's by more than the whole delay is ignored.
    pub(super) fn remaining(&self, now: SystemTime) -> Option<Duration> {
        self.due_at
            .duration_since(now)
            .ok()
            .filter(|_| self.delayed_at <= now)
    }

    pub(super) fn lateness(&self, now: SystemTime) -> Duration {
        now.duration_since(self.due_at).unwrap_or_default()
    }
}

/// The name of both the exchange and the queue of a level.
fn level_name(level: u32) -> String {
    format!("clove.delay.{level:02}")
}

/// A queue that is nearly always empty, and whose messages come to no harm by being taken and returned.
pub(super) fn quietest_queue() -> String {
    level_name(LEVELS - 1)
}

/// Reaches [`DUE`] after `delay`.
pub(super) fn to_relay(delay: Duration, body: Bytes, properties: BasicProperties) -> Publish {
    let (exchange, key) = route(delay, DUE_ADDRESS);
    Publish::new(&exchange, &key, body, properties)
}

/// Has the relay make the publish after `delay`.
pub(super) fn publish_later(publish: Publish, delay: Duration) -> Publish {
    let mut headers = wire::headers(&publish.properties);
    Ticket::new(publish.exchange.as_str(), publish.key.as_str(), delay).write(&mut headers);
    to_relay(
        delay,
        publish.body,
        wire::copy(&publish.properties, headers),
    )
}

/// Reaches a retry queue of format 1, which is bound by a hash of its name, after `delay`.
pub(super) fn to_format_1_queue(
    queue: &str,
    delay: Duration,
    body: Bytes,
    properties: BasicProperties,
) -> Publish {
    let (exchange, key) = route(delay, &format!("{:016x}", stable_hash(queue)));
    Publish::new(&exchange, &key, body, properties)
}

/// The exchange and the routing key that lead to `address` after `delay`, rounded up.
fn route(delay: Duration, address: &str) -> (String, String) {
    let units = delay
        .as_nanos()
        .div_ceil(u128::from(UNIT_MS) * 1_000_000)
        .clamp(1, (1 << LEVELS) - 1);
    let digits = (0..LEVELS)
        .rev()
        .map(|level| if units >> level & 1 == 1 { "1." } else { "0." });
    (
        level_name(units.ilog2()),
        digits.collect::<String>() + address,
    )
}

/// Both formats share the levels and the exit, so their arguments must not change.
pub(super) async fn declare(link: &Link, create: bool) -> Result<()> {
    let declarer = Declarer::open(link, create).await?;
    declarer
        .exchange(EXIT, ExchangeKind::Topic, Some(PARKED))
        .await?;
    // Without `create` it may be missing, and a subscription that needs it looks for itself.
    if create {
        declarer.queue(DUE, dead_lettering_to(EXPELLED)).await?;
        declarer
            .bind(DUE, EXIT, &format!("#.{DUE_ADDRESS}"))
            .await?;
    }
    let mut below = EXIT.to_owned();
    for level in 0..LEVELS {
        let name = level_name(level);
        let higher = "*.".repeat((LEVELS - 1 - level) as usize);
        declarer.exchange(&name, ExchangeKind::Topic, None).await?;
        declarer.queue(&name, arguments(level, &below)).await?;
        declarer.bind(&name, &name, &format!("{higher}1.#")).await?;
        declarer
            .bind_exchange(&below, &name, &format!("{higher}0.#"))
            .await?;
        below = name;
    }
    Ok(())
}

fn arguments(level: u32, below: &str) -> FieldTable {
    let mut arguments = dead_lettering_to(below);
    arguments.insert(
        "x-message-ttl".into(),
        AMQPValue::LongLongInt((UNIT_MS << level) as i64),
    );
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_is_never_early_and_at_most_a_unit_late() {
        let mut rng = fastrand::Rng::with_seed(19);
        for _ in 0..5000 {
            let most = 1 << rng.u32(1..52);
            let delay = Duration::from_nanos(rng.u64(1..most));
            let (exchange, key) = route(delay, "q");
            let levels: Vec<_> = (0..LEVELS)
                .rev()
                .zip(key.split('.'))
                .filter(|(_, digit)| *digit == "1")
                .map(|(level, _)| level)
                .collect();
            let waited = Duration::from_millis(levels.iter().map(|level| UNIT_MS << level).sum());
            assert!(delay <= waited && waited < delay + Duration::from_millis(UNIT_MS));
            assert!(exchange == level_name(levels[0]) && key.len() < 255);
        }
    }

    #[test]
    fn a_ticket_is_never_due_early_however_long_its_delay() {
        let mut rng = fastrand::Rng::with_seed(20);
        for _ in 0..1000 {
            let most = 1 << rng.u32(1..56);
            let delay = Duration::from_nanos(rng.u64(1..most));
            let written = Ticket::new("e", "q", delay);
            let mut headers = Headers::new();
            written.write(&mut headers);
            let read = Ticket::take(&mut headers).unwrap();
            assert!(headers.is_empty() && read.exchange == "e" && read.key == "q");

            let start = written.delayed_at;
            let waited = delay.mul_f64(rng.f64());
            assert!(waited + read.remaining(start + waited).unwrap() >= delay);
            assert_eq!(
                read.remaining(start + delay + Duration::from_millis(2)),
                None
            );
            assert_eq!(read.remaining(start - Duration::from_secs(1)), None);
        }
    }
}
