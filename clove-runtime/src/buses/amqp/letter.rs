//! Reads a dead letter, whether Clove wrote it or RabbitMQ moved it aside.

use std::time::SystemTime;

use super::sweep::Item;
use super::wire;
use crate::adapter::Subscription;
use crate::buses::shared::{envelope, stable_hash};
use crate::{Headers, Message};

const LETTER_HEADER: &str = "x-clove-letter";

/// The message, and the headers of its dead letter.
pub(super) fn read(subscription: &Subscription, item: &Item) -> (Message, Headers) {
    let channel = wire::former_routing_key(&item.properties);
    let channel = channel.as_deref().unwrap_or(subscription.channel);
    let (message, headers) =
        wire::incoming(subscription, channel, item.body.clone(), &item.properties);
    let is_copy = headers.contains_key(envelope::CHANNEL);
    let message = envelope::restore(message, headers.clone(), is_copy);
    if headers.contains_key(LETTER_HEADER) {
        return (message, headers);
    }

    let cause = wire::death_reason(&item.properties).unwrap_or_else(|| "no reason given".into());
    let reason = format!("RabbitMQ set it aside: {cause}");
    let mut headers = envelope::dead_copy(&message, &reason, message.failures());
    // A listing that cannot write the letter back must show the same id as the next one.
    let sent_at = envelope::write_time(message.timestamp().unwrap_or(SystemTime::UNIX_EPOCH));
    let body = String::from_utf8_lossy(&item.body);
    let id = stable_hash(&format!(
        "{} {:?} {sent_at} {body}",
        subscription.name,
        message.id()
    ));
    headers.insert(LETTER_HEADER.to_owned(), format!("{id:016x}"));
    (message, headers)
}
