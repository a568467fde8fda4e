//! Delays with no plugin.
//!
//! RabbitMQ expires only the message at the head of a queue, so each queue here has one fixed time to
//! live, twice that of the one below. A message's routing key spells its delay in binary, and it waits in
//! the queue of each digit that is set.

use std::time::Duration;

use lapin::ExchangeKind;
use lapin::options::{ExchangeBindOptions, ExchangeDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};

use super::link::Link;
use super::topology::{bind, dead_lettering_to, explain, quorum_queue, topic_exchange};
use crate::Result;
use crate::buses::shared::stable_hash;

const UNIT_MS: u64 = 32;
/// Enough for 49 days.
const LEVELS: u32 = 27;
/// Where messages leave, for their subscription's retry queue.
pub(super) const EXIT: &str = "clove.delay.exit";
/// Takes retries whose queue was deleted, which would otherwise hold up a level for everyone.
pub(super) const PARKED: &str = "clove.delay.parked";

/// The name of both the exchange and the queue of a level.
fn level_name(level: u32) -> String {
    format!("clove.delay.{level:02}")
}

/// A queue that is nearly always empty, and whose messages come to no harm by being taken and returned.
pub(super) fn quietest_queue() -> String {
    level_name(LEVELS - 1)
}

/// The last word of a routing key. A queue's own name may have dots and wildcards.
pub(super) fn address(queue: &str) -> String {
    format!("{:016x}", stable_hash(queue))
}

/// The exchange and the routing key that lead to `queue` after `delay`, rounded up.
pub(super) fn route(delay: Duration, queue: &str) -> (String, String) {
    let units =
        delay.as_nanos().div_ceil(u128::from(UNIT_MS) * 1_000_000).clamp(1, (1 << LEVELS) - 1);
    let digits = (0..LEVELS).rev().map(|level| if units >> level & 1 == 1 { "1." } else { "0." });
    (level_name(units.ilog2()), digits.collect::<String>() + &address(queue))
}

pub(super) async fn declare(link: &Link, declare: bool) -> Result<()> {
    let (channel, mut below) = (link.channel().await?, EXIT.to_owned());
    let exchange = async |name: &str| {
        topic_exchange(&channel, name, declare).await.map_err(|it| explain("exchange", name, &it))
    };
    link.ask(exchange(PARKED)).await?;
    link.ask(quorum_queue(&channel, PARKED, declare.then(FieldTable::default))).await?;
    let mut exit = FieldTable::default();
    exit.insert("alternate-exchange".into(), AMQPValue::LongString(PARKED.into()));
    let options = ExchangeDeclareOptions { durable: true, passive: !declare, ..Default::default() };
    link.ask(channel.exchange_declare(EXIT.into(), ExchangeKind::Topic, options, exit)).await?;
    if declare {
        link.ask(bind(&channel, PARKED, PARKED, "#")).await?;
    }
    for level in 0..LEVELS {
        let name = level_name(level);
        link.ask(exchange(&name)).await?;
        link.ask(quorum_queue(&channel, &name, declare.then(|| arguments(level, &below)))).await?;
        if declare {
            let higher = "*.".repeat((LEVELS - 1 - level) as usize);
            link.ask(bind(&channel, &name, &name, &format!("{higher}1.#"))).await?;
            let (to, from, skip) =
                (below.as_str().into(), name.as_str().into(), format!("{higher}0.#").into());
            link.ask(channel.exchange_bind(
                to,
                from,
                skip,
                ExchangeBindOptions::default(),
                FieldTable::default(),
            ))
            .await?;
        }
        below = name;
    }
    Ok(())
}

fn arguments(level: u32, below: &str) -> FieldTable {
    let mut arguments = dead_lettering_to(below);
    arguments.insert("x-message-ttl".into(), AMQPValue::LongLongInt((UNIT_MS << level) as i64));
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
}
