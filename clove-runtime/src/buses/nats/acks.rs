//! A delivery's ack subject: what it says, and what can be sent to it.

use std::time::Duration;

use async_nats::{Request, Subject};
use bytes::Bytes;
use serde::de::IgnoredAny;

use super::api::Api;
use super::error;
use crate::buses::shared::with_timeout;
use crate::{BrokerErrorKind, Result};

pub(super) const ACK: Bytes = Bytes::from_static(b"+ACK");
pub(super) const NAK: Bytes = Bytes::from_static(b"-NAK");
pub(super) const IN_PROGRESS: Bytes = Bytes::from_static(b"+WPI");

pub(super) fn delayed_nak(delay: Duration) -> Bytes {
    format!("-NAK {{\"delay\":{}}}", delay.as_nanos()).into()
}

/// Sends the same kind of ack for each of one consumer's deliveries.
pub(super) async fn send_all(api: &Api, subjects: Vec<Subject>, kind: Bytes) -> Result<()> {
    send(
        api,
        subjects
            .into_iter()
            .map(move |subject| (subject, kind.clone())),
    )
    .await
}

/// A consumer takes its acks in order, so its answer to the last confirms all.
pub(super) async fn send(
    api: &Api,
    mut acks: impl DoubleEndedIterator<Item = (Subject, Bytes)>,
) -> Result<()> {
    let Some((last_subject, last)) = acks.next_back() else {
        return Ok(());
    };
    let deadline = api.deadline();
    let connections = api.connections();
    let sending = async {
        for (subject, ack) in acks {
            api.client()
                .publish(subject, ack)
                .await
                .map_err(error::client_closed)?;
        }
        Result::<_>::Ok(())
    };
    with_timeout(api.timeout(), sending).await?;
    let answer = api
        .request(last_subject.clone(), Request::new().payload(last), deadline)
        .await;
    api.check_same_connection(connections)?;
    match answer {
        // A consumer that is gone waits for no ack. One that is electing a leader must be told again.
        Err(error) if error::kind(&error) == BrokerErrorKind::NotSent => {
            let consumer = tokens(&last_subject).take(2).collect::<Vec<_>>().join(".");
            let info = api
                .find::<IgnoredAny>(&format!("CONSUMER.INFO.{consumer}"), None)
                .await?;
            if info.is_some() { Err(error) } else { Ok(()) }
        }
        answer => answer.map(drop),
    }
}

/// What a delivery's ack subject says about it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Metadata {
    pub(super) deliveries: u32,
    /// In the stream.
    pub(super) sequence: u64,
    /// Counts all of the consumer's deliveries.
    pub(super) consumer_sequence: u64,
    /// On the server's clock, since 1970.
    pub(super) stored: Duration,
}

impl Metadata {
    /// `$JS.ACK.[<domain>.<account>.]<stream>.<consumer>.<deliveries>.<sequence>.<consumer sequence>.<nanoseconds>.<_>[..]`
    pub(super) fn parse(subject: &str) -> Option<Self> {
        let mut numbers = tokens(subject).skip(2).map(str::parse::<u64>);
        Some(Self {
            deliveries: numbers.next()?.ok()?.try_into().unwrap_or(u32::MAX),
            sequence: numbers.next()?.ok()?,
            consumer_sequence: numbers.next()?.ok()?,
            stored: Duration::from_nanos(numbers.next()?.ok()?),
        })
    }
}

/// An ack subject's tokens, from the stream's name on.
fn tokens(subject: &str) -> impl Iterator<Item = &str> {
    let tokens = subject
        .strip_prefix("$JS.ACK.")
        .unwrap_or_default()
        .split('.');
    let skipped = if tokens.clone().count() == 7 { 0 } else { 2 };
    tokens.skip(skipped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_forms_of_ack_subject() {
        let expected = Metadata {
            deliveries: 2,
            sequence: 7,
            consumer_sequence: 5,
            stored: Duration::from_nanos(99),
        };
        assert_eq!(Metadata::parse("$JS.ACK.s.c.2.7.5.99.0"), Some(expected));
        assert_eq!(
            Metadata::parse("$JS.ACK._.hash.s.c.2.7.5.99.0.token"),
            Some(expected)
        );
        assert_eq!(Metadata::parse("$JS.ACK.s.c.2"), None);
    }
}
