//! What tests use to drive an application and to look inside it.

use std::future::IntoFuture;
use std::time::SystemTime;
use std::{error, fmt};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{App, Member, Shared};
use crate::adapter::Subscription;
use crate::buses::memory::Published;
use crate::codec::{Encode, Format};
use crate::{ChannelFor, DeadLetter, Headers, MemoryBus, Message, Outcome};

type EncodeBody<'a> = Box<dyn FnOnce(&Format) -> Result<Bytes, String> + Send + 'a>;

impl<C> App<C> {
    /// Runs one message through the consumer of `channel`, with no bus and no retry, and returns the
    /// verdict.
    pub fn dispatch<'a, T>(&'a self, channel: impl ChannelFor<T>, payload: &'a T) -> Dispatch<'a>
    where
        T: Encode + Sync + ?Sized,
    {
        Dispatch::new(
            &self.shared,
            channel.name(),
            Box::new(|format| format.encode(payload)),
        )
    }

    /// Like [`dispatch`](Self::dispatch), for a body as another producer might write it.
    pub fn dispatch_raw(&self, channel: &str, body: impl Into<Bytes>) -> Dispatch<'_> {
        let body = body.into();
        Dispatch::new(&self.shared, channel, Box::new(|_| Ok(body)))
    }

    /// What was published on a [`MemoryBus`], oldest first.
    pub fn published(&self, bus: &str) -> Result<Vec<Published>, HarnessError> {
        let (memory, format) = self.memory(bus)?;
        Ok(memory.published(|body| format.view(body)))
    }

    /// What was dead-lettered on a [`MemoryBus`], oldest first. It keeps the latest 100,000, up to
    /// 64 MiB.
    pub fn dead(&self, bus: &str) -> Result<Vec<DeadLetter>, HarnessError> {
        let (memory, format) = self.memory(bus)?;
        let named = |(subscription, letter): (Subscription, DeadLetter)| {
            let mut consumers = self
                .shared
                .members
                .iter()
                .map(|member| member.consumer.labels);
            let consumer =
                consumers.find(|it| it.bus == bus && it.subscription.is_same(&subscription));
            DeadLetter {
                bus: bus.to_owned(),
                consumer: consumer.map_or("", |consumer| consumer.name).to_owned(),
                payload: format.view(&letter.body),
                ..letter
            }
        };
        Ok(memory.dead().into_iter().map(named).collect())
    }

    fn memory(&self, name: &str) -> Result<(&MemoryBus, &Format), HarnessError> {
        let connected = self
            .shared
            .boot
            .connected(name)
            .ok_or_else(|| HarnessError(self.shared.no_such_bus(name)))?;
        let memory = connected.bus.downcast().ok_or_else(|| {
            HarnessError(format!(
                "the bus `{name}` ({}) is not a MemoryBus, and a broker keeps no such record: replace it with \
                 `.overrides(|with| with.bus.{name}.set(MemoryBus::new()))`",
                connected.location
            ))
        })?;
        Ok((memory, &connected.bus.format))
    }
}

/// A message for one consumer. Awaiting it runs the delivery.
#[must_use = "nothing is dispatched until this is awaited"]
pub struct Dispatch<'a> {
    app: &'a Shared,
    channel: String,
    encode: EncodeBody<'a>,
    bus: Option<String>,
    subscription: Option<String>,
    id: Option<String>,
    key: Option<String>,
    headers: Headers,
    failures: Option<u32>,
}

impl<'a> Dispatch<'a> {
    fn new(app: &'a Shared, channel: &str, encode: EncodeBody<'a>) -> Self {
        let (channel, headers) = (channel.to_owned(), Headers::new());
        Self {
            app,
            channel,
            encode,
            headers,
            bus: None,
            subscription: None,
            id: None,
            key: None,
            failures: None,
        }
    }

    /// Chooses among consumers of the channel by their bus.
    pub fn bus(mut self, bus: impl Into<String>) -> Self {
        self.bus = Some(bus.into());
        self
    }

    /// Chooses among consumers of the channel by their subscription.
    pub fn subscription(mut self, subscription: impl Into<String>) -> Self {
        self.subscription = Some(subscription.into());
        self
    }

    /// Makes this the delivery that follows `failures` failed ones.
    pub fn failures(mut self, failures: u32) -> Self {
        self.failures = Some(failures);
        self
    }

    /// Sets the message's id.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Sets the message's key.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Sets a header, as a broker would deliver it.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    fn reaches(&self, member: &Member) -> bool {
        let consumer = &member.consumer;
        self.bus
            .as_ref()
            .is_none_or(|name| name == consumer.labels.bus)
            && self
                .subscription
                .as_ref()
                .is_none_or(|name| name == consumer.labels.subscription.name)
            && member.reads(&self.channel)
    }

    fn target(&self) -> Result<&'a Member, HarnessError> {
        let matching: Vec<_> = self
            .app
            .members
            .iter()
            .filter(|member| self.reaches(member))
            .collect();
        let (problem, listed) = match matching[..] {
            [only] => return Ok(only),
            [] => (
                "no consumer matches; these exist",
                self.app.members.iter().collect(),
            ),
            _ => (
                "several consumers match; choose one with `.subscription(..)` or `.bus(..)`",
                matching,
            ),
        };
        let lines = listed.iter().map(
            |Member {
                 consumer,
                 files: [file, _],
                 ..
             }| {
                let (bus, channel, name) = (
                    consumer.labels.bus,
                    consumer.labels.subscription.channel,
                    consumer.labels.subscription.name,
                );
                format!("\n  {file}: bus `{bus}`, channel {channel:?}, subscription {name:?}")
            },
        );
        Err(HarnessError(format!(
            "cannot dispatch to {:?}: {problem}:{}",
            self.channel,
            lines.collect::<String>()
        )))
    }
}

impl<'a> IntoFuture for Dispatch<'a> {
    type Output = Result<Outcome, HarnessError>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Member { consumer, bus, .. } = self.target()?;
            let body = (self.encode)(&bus.format).map_err(HarnessError)?;
            let message = Message::new(&consumer.labels.subscription, body)
                .with_channel(&self.channel)
                .with_id(self.id.as_deref())
                .with_key(self.key.as_deref())
                .with_timestamp(Some(SystemTime::now()))
                .with_headers(self.headers);
            let failures = self.failures.unwrap_or(message.failures());
            let message = message.with_failures(failures);
            Ok(match consumer.batch {
                None => consumer.deliver(&message, |_| false).await,
                Some(_) => consumer
                    .deliver_batch(&[message], |_| false)
                    .await
                    .remove(0),
            })
        })
    }
}

/// A test asked for something that the application does not have.
pub struct HarnessError(String);

impl fmt::Display for HarnessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for HarnessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for HarnessError {}
