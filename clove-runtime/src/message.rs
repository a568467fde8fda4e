//! A delivered message and its headers.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use smol_str::SmolStr;

use crate::clock::WallTime;
use crate::subscription::Subscription;

/// Header names and values, in the order that they were set.
pub type Headers = indexmap::IndexMap<String, String>;

/// The header that carries the number of the coming attempt: 2 on the first retry.
pub const ATTEMPT_HEADER: &str = "x-clove-attempt";

/// On a copy: how many deliveries the message had without a verdict before it was copied.
const DELIVERIES_HEADER: &str = "x-clove-deliveries";

/// On a retry: when the handler first failed on the message, in milliseconds since 1970.
const FIRST_FAILURE_HEADER: &str = "x-clove-first-failure";

/// On a copy of an ordered message that waits for a retry: when that is due, in the same unit.
const DUE_HEADER: &str = "x-clove-retry-at";

const RESERVED_PREFIX: &str = "x-clove-";

pub(crate) fn is_reserved(header: &str) -> bool {
    header
        .get(..RESERVED_PREFIX.len())
        .is_some_and(|it| it.eq_ignore_ascii_case(RESERVED_PREFIX))
}

pub(crate) fn no_headers() -> &'static Headers {
    static NONE: LazyLock<Headers> = LazyLock::new(Headers::new);
    &NONE
}

/// One delivery's envelope: a handler's third parameter.
#[derive(Clone, Debug)]
pub struct Message {
    channel: SmolStr,
    subscription: &'static str,
    body: Bytes,
    id: Option<SmolStr>,
    key: Option<SmolStr>,
    headers: Option<Arc<Headers>>,
    timestamp: Option<SystemTime>,
    failures: u32,
    /// What [`FIRST_FAILURE_HEADER`] said.
    first_failure: Option<WallTime>,
    /// What [`DUE_HEADER`] said.
    due: Option<WallTime>,
    /// The broker's count, from 1.
    delivery_count: u32,
    /// What [`DELIVERIES_HEADER`] said.
    earlier_deliveries: Option<u16>,
    is_quarantined: bool,
    extra_size: u32,
}

impl Message {
    /// The channel that the producer published to, never a pattern.
    pub fn channel(&self) -> &str {
        &self.channel
    }

    /// The subscription that the message is delivered to.
    pub fn subscription(&self) -> &str {
        self.subscription
    }

    /// Which run of the handler this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.failures.saturating_add(1)
    }

    /// How many runs of the handler have failed on this message.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// The producer's headers, without the reserved `x-clove-` ones.
    pub fn headers(&self) -> &Headers {
        self.headers.as_deref().unwrap_or_else(|| no_headers())
    }

    /// The producer's id, or else the one that the broker first gave it. Retries keep it.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// The producer's partition key.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// When the message was first published, if the broker tells. Retries keep it.
    pub fn timestamp(&self) -> Option<SystemTime> {
        self.timestamp
    }

    /// The payload, undecoded.
    pub fn body(&self) -> &Bytes {
        &self.body
    }
}

/// For adapters, which build a message from what the broker sent.
impl Message {
    /// A first delivery of `body` on the subscription's own channel.
    pub fn new(subscription: &Subscription, body: impl Into<Bytes>) -> Self {
        Self {
            channel: SmolStr::new_static(subscription.channel),
            subscription: subscription.name,
            body: body.into(),
            id: None,
            key: None,
            headers: None,
            timestamp: None,
            failures: 0,
            first_failure: None,
            due: None,
            delivery_count: 1,
            earlier_deliveries: None,
            is_quarantined: false,
            extra_size: 0,
        }
    }

    /// Sets the concrete channel, which a subscription to a pattern must do.
    pub fn with_channel(mut self, channel: &str) -> Self {
        if self.channel != channel {
            self.channel = channel.into();
        }
        self
    }

    /// Sets the id.
    pub fn with_id(mut self, id: Option<&str>) -> Self {
        self.id = id.map(SmolStr::new);
        self
    }

    /// Sets the partition key.
    pub fn with_key(mut self, key: Option<&str>) -> Self {
        self.key = key.map(SmolStr::new);
        self
    }

    /// Sets the time of the first publish.
    pub fn with_timestamp(mut self, timestamp: Option<SystemTime>) -> Self {
        self.timestamp = timestamp;
        self
    }

    /// Takes the headers as the broker carried them: reads the failure counter, and hides the
    /// reserved names. A counter that makes no sense means a first delivery.
    pub fn with_headers(mut self, mut headers: Headers) -> Self {
        let attempt = headers
            .get(ATTEMPT_HEADER)
            .and_then(|it| it.parse::<u32>().ok());
        self.failures = attempt.map_or(0, |attempt| attempt.saturating_sub(1));
        self.earlier_deliveries = headers
            .get(DELIVERIES_HEADER)
            .and_then(|it| it.parse().ok());
        let time = |name| WallTime::from_header(headers.get(name)?);
        self.first_failure = time(FIRST_FAILURE_HEADER);
        self.due = time(DUE_HEADER);
        headers.retain(|name, _| !is_reserved(name));
        self.headers = (!headers.is_empty()).then(|| Arc::new(headers));
        self
    }

    /// Sets how often the broker has delivered this stored message, this time included.
    pub fn with_delivery_count(mut self, count: u32) -> Self {
        self.delivery_count = count.max(1);
        self
    }

    /// Counts bytes that the receipt keeps, beside the message's own, against the limits on memory.
    pub fn with_extra_size(mut self, bytes: usize) -> Self {
        self.extra_size = bytes.try_into().unwrap_or(u32::MAX);
        self
    }

    /// The message with no failures, as a redrive delivers it.
    pub fn redriven(mut self) -> Self {
        self.first_failure = None;
        self.with_failures(0)
    }

    /// About how many bytes the message holds.
    #[inline]
    pub fn size(&self) -> usize {
        let length = |text: &Option<SmolStr>| text.as_ref().map_or(0, SmolStr::len);
        let headers = self.headers.as_ref().map_or(0, |headers| {
            headers
                .iter()
                .map(|(name, value)| name.len() + value.len())
                .sum()
        });
        self.body.len() + length(&self.id) + length(&self.key) + headers + self.extra_size as usize
    }
}

/// For the engine.
impl Message {
    pub(crate) fn subscription_name(&self) -> &'static str {
        self.subscription
    }

    pub(crate) fn shared_id(&self) -> Option<SmolStr> {
        self.id.clone()
    }

    /// Messages with no key share the empty one.
    pub(crate) fn order_key(&self) -> SmolStr {
        self.key.clone().unwrap_or_default()
    }

    pub(crate) fn with_failures(mut self, failures: u32) -> Self {
        self.failures = failures;
        self
    }

    pub(crate) fn first_failure(&self) -> Option<WallTime> {
        self.first_failure
    }

    pub(crate) fn stamp_first_failure(headers: &mut Headers, time: WallTime) {
        headers.insert(FIRST_FAILURE_HEADER.to_owned(), time.to_header());
    }

    /// The message as its copy with `headers` would arrive after `delay`.
    pub(crate) fn retried_in_place(self, delay: Duration, headers: Headers) -> Self {
        Self {
            due: Some(WallTime::after(delay)),
            ..self.with_headers(headers).with_delivery_count(1)
        }
    }

    /// Whether it has been [retried in place](Self::retried_in_place), here or by another replica.
    pub(crate) fn is_retried_in_place(&self) -> bool {
        self.due.is_some()
    }

    /// How long it is until that retry is due.
    pub(crate) fn remaining_wait(&self) -> Option<Duration> {
        Some(self.due?.since(WallTime::now())).filter(|wait| !wait.is_zero())
    }

    /// Deliveries since the last verdict, this one included, across the copies made meanwhile.
    pub(crate) fn deliveries(&self) -> u32 {
        self.delivery_count
            .saturating_add(self.earlier_deliveries.unwrap_or(0).into())
    }

    /// It was read from the quarantine. If it does not say how many deliveries came before, they
    /// were `earlier_deliveries`.
    pub(crate) fn mark_quarantined(&mut self, earlier_deliveries: u32) {
        self.is_quarantined = true;
        // It cannot have run yet, so whatever has crashed meanwhile was another message.
        if self.remaining_wait().is_some() {
            self.delivery_count = 1;
        }
        self.earlier_deliveries
            .get_or_insert(earlier_deliveries.try_into().unwrap_or(u16::MAX));
    }

    pub(crate) fn is_quarantined(&self) -> bool {
        self.is_quarantined
    }

    /// The producer's headers, and the reserved ones that [`with_headers`](Self::with_headers) reads.
    /// `deliveries` is for a message that is moved without a verdict.
    pub(crate) fn headers_for_copy(&self, failures: u32, deliveries: Option<u32>) -> Headers {
        let mut headers = self.headers().clone();
        if failures > 0 {
            headers.insert(
                ATTEMPT_HEADER.to_owned(),
                failures.saturating_add(1).to_string(),
            );
        }
        if let Some(time) = self.first_failure() {
            Self::stamp_first_failure(&mut headers, time);
        }
        if let Some(deliveries) = deliveries {
            headers.insert(DELIVERIES_HEADER.to_owned(), deliveries.to_string());
            headers.extend(self.due.map(|due| (DUE_HEADER.to_owned(), due.to_header())));
        }
        headers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Message {
        let headers = Headers::from([(name.to_owned(), value.to_owned())]);
        Message::new(&Subscription::new("c", "s"), "").with_headers(headers)
    }

    #[test]
    fn a_corrupt_counter_is_a_first_delivery() {
        for garbage in [
            "",
            "0",
            "-3",
            "2.5",
            "1e3",
            "two",
            "4294967296",
            "99999999999999999999999",
        ] {
            assert_eq!(read(ATTEMPT_HEADER, garbage).attempt(), 1, "{garbage}");
        }
    }

    #[test]
    fn any_counter_reads_back() {
        let mut rng = fastrand::Rng::with_seed(2);
        for attempt in (0..1000).map(|_| rng.u32(1..)).chain([1, u32::MAX]) {
            let message = read(ATTEMPT_HEADER, &attempt.to_string());
            assert_eq!(
                (message.attempt(), message.failures()),
                (attempt, attempt - 1)
            );
        }
    }

    #[test]
    fn reserved_headers_are_hidden_in_any_letter_case() {
        let message = read("X-Clove-Attempt", "7");
        assert!(message.headers().is_empty());
        assert_eq!(message.attempt(), 1);
        assert_eq!(read("x-clovéé", "kept").headers().len(), 1);
    }
}
