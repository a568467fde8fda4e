//! The stored format: how a message becomes an entry's fields, and back.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use redis::{Cmd, Value};

use super::id::EntryId;
use super::keys::Lane;
use crate::adapter::{Delivery, Outgoing, Subscription};
use crate::buses::redis::headers;
use crate::{Headers, Message};

const HEADERS: &str = "h";
const KEY: &str = "k";
const ID: &str = "i";
/// On a retry, the entry that it is a copy of.
const SOURCE: &str = "s";
/// On a retry or a dead letter, the entry on the channel that it began as.
const ORIGIN: &str = "clove-origin";
/// The fields of a copy that had too many, as one array in the Redis protocol.
const OVERFLOW: &str = "clove-overflow";
/// A foreign `h` that was not a JSON object, moved aside for a retry's counter.
const FOREIGN_HEADERS: &str = "clove-h";
/// How many milliseconds after it was added the entry is due.
const DELAY: &str = "clove-delay";
pub(super) const FIELDS: [&str; 8] = [
    HEADERS,
    KEY,
    ID,
    SOURCE,
    ORIGIN,
    OVERFLOW,
    FOREIGN_HEADERS,
    DELAY,
];

/// No publish has a longer delay, so anything above it is garbage.
const MAX_DELAY: Duration = Duration::from_secs(366 * 24 * 3600);

/// The fields that end a dead letter.
const VERDICT: [&str; 4] = ["reason", "failures", "channel", "subscription"];

/// Lua can pass on fewer than 8,000 values.
const MAX_FOREIGN_FIELDS: usize = 1000;

/// Names and values in stored order. A name may repeat.
pub(super) type Fields = Vec<(Bytes, Bytes)>;

#[derive(Clone, Debug)]
pub(super) struct Receipt {
    pub(super) lane: Lane,
    pub(super) id: EntryId,
    /// The entry's delivery count in Redis, this delivery included.
    pub(super) deliveries: u32,
    /// `None` when the body is the only field, which is the common case.
    fields: Option<Arc<Fields>>,
}

impl Receipt {
    pub(super) fn new(lane: Lane, id: EntryId, deliveries: u32) -> Self {
        Self {
            lane,
            id,
            deliveries,
            fields: None,
        }
    }

    /// The delay that it was published with. A copy has none, even if it has kept the field.
    pub(super) fn delay(&self) -> Option<Duration> {
        let fields = self
            .fields
            .as_ref()
            .filter(|_| self.lane == Lane::Channel)?;
        let text = str::from_utf8(find(fields, DELAY)?).ok()?;
        let delay = Duration::from_millis(text.parse().ok()?);
        (delay <= MAX_DELAY && find(fields, ORIGIN).is_none()).then_some(delay)
    }
}

/// Rounded up, so that nothing is early.
pub(super) fn milliseconds(delay: Duration) -> u128 {
    delay.as_nanos().div_ceil(1_000_000)
}

/// Its reply is nil, and nothing is added, if the stream does not exist.
pub(super) fn add_command(stream: &str, body_field: &str, message: &Outgoing) -> Cmd {
    let mut command = Cmd::with_capacity(
        6,
        80 + stream.len() + message.body().len() + message.metadata_len(),
    );
    command.arg("XADD").arg(stream).arg("NOMKSTREAM").arg("*");
    command.arg(body_field).arg(&message.body()[..]);
    if !message.headers().is_empty() {
        command.arg(HEADERS).arg(headers::encode(message.headers()));
    }
    for (name, value) in [(KEY, message.key()), (ID, message.id())] {
        if let Some(value) = value {
            command.arg(name).arg(value);
        }
    }
    if let Some(delay) = message.delay() {
        command.arg(DELAY).arg(milliseconds(delay));
    }
    command
}

/// Reads and writes one subscription's entries.
pub(super) struct Layout {
    pub(super) subscription: Subscription,
    body_field: String,
}

impl Layout {
    pub(super) fn new(subscription: &Subscription, body_field: &str) -> Self {
        Self {
            subscription: *subscription,
            body_field: body_field.to_owned(),
        }
    }

    /// `entry` is `[id, [name, value, ..]]`. `None` if it has another shape.
    pub(super) fn read(
        &self,
        lane: Lane,
        entry: Value,
        deliveries: u32,
    ) -> Option<Delivery<Receipt>> {
        let mut parts = entry.into_sequence().ok()?.into_iter();
        let (Value::BulkString(id_text), Value::Array(mut values)) = (parts.next()?, parts.next()?)
        else {
            return None;
        };
        let id_text = str::from_utf8(&id_text).ok()?;
        let mut receipt = Receipt::new(lane, EntryId::parse(id_text)?, deliveries);
        let message = match &mut values[..] {
            [Value::BulkString(name), Value::BulkString(body)]
                if name == self.body_field.as_bytes() =>
            {
                let message = Message::new(&self.subscription, std::mem::take(body));
                message
                    .with_id(Some(id_text))
                    .with_timestamp(receipt.id.time())
            }
            _ => {
                let fields = receipt.fields.insert(Arc::new(pairs(values)));
                let message = self.message(fields, id_text, lane.has_copies());
                let extra = fields
                    .iter()
                    .map(|(name, value)| name.len() + value.len())
                    .sum::<usize>()
                    - message.body().len();
                message.with_extra_size(extra)
            }
        };
        Some(Delivery {
            message: message.with_delivery_count(deliveries),
            receipt,
        })
    }

    /// Only in a copy do `s` and the origin mean what Clove means by them.
    pub(super) fn message(&self, fields: &Fields, entry_id: &str, is_copy: bool) -> Message {
        let text = |name| find(fields, name).map(|value| String::from_utf8_lossy(value));
        let origin = if is_copy {
            text(ORIGIN).or_else(|| text(SOURCE))
        } else {
            None
        };
        let origin = origin.as_deref().unwrap_or(entry_id);
        let message = Message::new(
            &self.subscription,
            find(fields, &self.body_field).cloned().unwrap_or_default(),
        )
        .with_id(Some(text(ID).as_deref().unwrap_or(origin)))
        .with_key(text(KEY).as_deref())
        .with_timestamp(EntryId::parse(origin).and_then(EntryId::time));
        match find(fields, HEADERS).and_then(|json| headers::parse(json)) {
            Some(headers) => message.with_headers(headers),
            None => message,
        }
    }

    pub(super) fn has_body(&self, receipt: &Receipt) -> bool {
        receipt
            .fields
            .as_ref()
            .is_none_or(|fields| find(fields, &self.body_field).is_some())
    }

    pub(super) fn explain_missing_body(&self, receipt: &Receipt) -> String {
        let names: Vec<_> = receipt
            .fields
            .iter()
            .flat_map(|fields| fields.iter())
            .take(20)
            .map(|(name, _)| format!("{:.40}", String::from_utf8_lossy(name)))
            .collect();
        format!(
            "Payload failed to decode: the message body is empty: the entry has no field {:?}, only {names:?}. \
             Set `body_field` on the bus to the one that holds the payload",
            self.body_field
        )
    }

    /// For a retry, or a message in the quarantine.
    pub(super) fn copy_fields(
        &self,
        delivery: &Delivery<Receipt>,
        new_headers: &Headers,
    ) -> Fields {
        let mut fields = self.own_fields(delivery);
        if let Some(foreign) = find(&fields, HEADERS)
            .filter(|json| headers::parse(json).is_none())
            .cloned()
        {
            set(&mut fields, FOREIGN_HEADERS, foreign);
        }
        set(&mut fields, HEADERS, headers::encode(new_headers));
        let origin = origin_of(&fields, &delivery.receipt);
        set(&mut fields, SOURCE, delivery.receipt.id.to_string());
        set(&mut fields, ORIGIN, origin);
        fields
    }

    pub(super) fn dead_fields(
        &self,
        delivery: &Delivery<Receipt>,
        reason: &str,
        failures: u32,
    ) -> Fields {
        let mut fields = self.own_fields(delivery);
        let origin = origin_of(&fields, &delivery.receipt);
        set(&mut fields, ORIGIN, origin);
        let Subscription { channel, name, .. } = self.subscription;
        let verdict = VERDICT.into_iter().zip([
            reason.to_owned(),
            failures.to_string(),
            channel.into(),
            name.into(),
        ]);
        fields.extend(verdict.map(|(name, value)| (name.into(), value.into())));
        fields
    }

    /// A dead letter's own fields, as a first delivery on the retry stream.
    pub(super) fn redrive_fields(&self, fields: &Fields, letter: EntryId) -> Fields {
        let mut fields = fields.clone();
        // A message hides the reserved headers, which have the counts of failures and deliveries.
        if let Some(stored) = find(&fields, HEADERS).and_then(|json| headers::parse(json)) {
            let count = stored.len();
            let message = Message::new(&self.subscription, "").with_headers(stored);
            if message.headers().len() < count {
                set(&mut fields, HEADERS, headers::encode(message.headers()));
            }
        }
        let origin = origin_of(&fields, &Receipt::new(Lane::Retry, letter, 0));
        set(&mut fields, ORIGIN, origin);
        self.fold(&fields)
    }

    fn own_fields(&self, delivery: &Delivery<Receipt>) -> Fields {
        match &delivery.receipt.fields {
            Some(fields) => self.fold(fields),
            None => vec![(
                self.body_field.clone().into(),
                delivery.message.body().clone(),
            )],
        }
    }

    /// Keeps the number of fields within what a script can write.
    fn fold(&self, fields: &Fields) -> Fields {
        if fields.len() <= MAX_FOREIGN_FIELDS {
            return fields.to_vec();
        }
        let names = FIELDS.into_iter().chain([self.body_field.as_str()]);
        let mut kept: Fields = names
            .filter_map(|name| Some((name.to_owned().into(), find(fields, name)?.clone())))
            .collect();
        set(
            &mut kept,
            OVERFLOW,
            Cmd::new().arg(as_arguments(fields)).get_packed_command(),
        );
        kept
    }
}

pub(super) fn as_arguments(fields: &Fields) -> Vec<(&[u8], &[u8])> {
    fields
        .iter()
        .map(|(name, value)| (&name[..], &value[..]))
        .collect()
}

/// Removes the last four fields, if they are a dead letter's. The original may have had the same names.
pub(super) fn take_verdict(fields: &mut Fields) -> Option<[String; 4]> {
    let verdict: [_; 4] = fields
        .split_off(fields.len().checked_sub(4)?)
        .try_into()
        .ok()?;
    let is_verdict = verdict.iter().map(|(name, _)| name).eq(&VERDICT);
    is_verdict.then(|| verdict.map(|(_, value)| String::from_utf8_lossy(&value).into_owned()))
}

fn origin_of(fields: &Fields, receipt: &Receipt) -> Bytes {
    let carried = find(fields, ORIGIN)
        .or_else(|| find(fields, SOURCE))
        .filter(|_| receipt.lane.has_copies());
    carried
        .cloned()
        .unwrap_or_else(|| receipt.id.to_string().into())
}

pub(super) fn pairs(values: Vec<Value>) -> Fields {
    let mut values = values.into_iter().map(|value| match value {
        Value::BulkString(bytes) => Bytes::from(bytes),
        _ => Bytes::new(),
    });
    std::iter::from_fn(|| values.next().zip(values.next())).collect()
}

fn find<'a>(fields: &'a Fields, name: &str) -> Option<&'a Bytes> {
    fields
        .iter()
        .find(|(found, _)| found == name)
        .map(|(_, value)| value)
}

fn set(fields: &mut Fields, name: &'static str, value: impl Into<Bytes>) {
    match fields.iter_mut().find(|(found, _)| found == name) {
        Some((_, old)) => *old = value.into(),
        None => fields.push((name.into(), value.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::ATTEMPT_HEADER;

    fn stored(id: &str, fields: &Fields) -> Value {
        let values = fields
            .iter()
            .flat_map(|(name, value)| [name, value])
            .map(|it| Value::BulkString(it.to_vec()));
        Value::Array(vec![
            Value::BulkString(id.into()),
            Value::Array(values.collect()),
        ])
    }

    #[test]
    fn any_entry_is_the_same_message_after_two_retries() {
        let layout = Layout {
            subscription: Subscription::new("c", "s"),
            body_field: "d".into(),
        };
        let names = ["d", "h", "k", "i", "s", ORIGIN, "reason", ""];
        let values: [&'static [u8]; 6] = [
            b"",
            b"\xff\0",
            b"{\"a\":\"b\"}",
            b"{\"x-clove-attempt\":9}",
            b"7-7",
            b"[]",
        ];
        let mut rng = fastrand::Rng::with_seed(14);
        for round in 0..2000 {
            let count = if round % 500 == 0 {
                5000
            } else {
                rng.usize(1..6)
            };
            let fields = (0..count).map(|_| {
                (
                    rng.choice(names).unwrap().into(),
                    rng.choice(values).unwrap().into(),
                )
            });
            let first = layout
                .read(Lane::Channel, stored("1000-1", &fields.collect()), 1)
                .unwrap();
            let mut latest = Delivery {
                message: first.message.clone(),
                receipt: first.receipt.clone(),
            };
            for attempt in [2, 3] {
                let mut headers = latest.message.headers().clone();
                headers.insert(ATTEMPT_HEADER.into(), attempt.to_string());
                let copy = layout.copy_fields(&latest, &headers);
                assert!(copy.len() < 3000);
                latest = layout
                    .read(Lane::Retry, stored(&format!("{attempt}000-0"), &copy), 1)
                    .unwrap();
                let (was, is) = (&first.message, &latest.message);
                assert_eq!(
                    (is.body(), is.id(), is.key()),
                    (was.body(), was.id(), was.key())
                );
                assert_eq!(
                    (is.timestamp(), is.headers(), is.attempt()),
                    (was.timestamp(), was.headers(), attempt)
                );
            }
        }
    }
}
