//! One bus's view of RabbitMQ: its connections, and what it declares there.

use std::time::Duration;

use lapin::ExchangeKind;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::builder::Options;
use super::declare::Declarer;
use super::delay;
use super::dial::Dialer;
use super::error::Refusal;
use super::link::Link;
use super::topology::{self, Format, LANES, Lane, Queues};
use crate::Result;
use crate::adapter::{IoThread, Subscription};
use crate::buses::shared::PendingSetup;

const LONGEST_WATCH_INTERVAL: Duration = Duration::from_millis(2500);

pub(super) struct Broker {
    pub(super) options: Options,
    /// Two connections, because a broker that is short of room stops reading from any that
    /// publishes, and acks must still get through.
    pub(super) publishing: Link,
    pub(super) consuming: Link,
    /// Cancelled when the bus closes.
    pub(super) stop: CancellationToken,
    delay_setup: PendingSetup,
    fallback_setup: PendingSetup,
    has_seen_format_1: OnceCell<bool>,
    io: IoThread,
}

impl Broker {
    pub(super) fn new(options: Options, dialer: Dialer) -> Result<Self> {
        let io = IoThread::start()?;
        let publishing = Link::new(dialer, options.timeout, io.handle().clone());
        let broker = Self {
            options,
            consuming: publishing.another(),
            publishing,
            stop: CancellationToken::new(),
            delay_setup: PendingSetup::default(),
            fallback_setup: PendingSetup::default(),
            has_seen_format_1: OnceCell::new(),
            io,
        };
        broker.delays_are_missing();
        broker.fallback_is_missing();
        Ok(broker)
    }

    pub(super) fn io(&self) -> &IoThread {
        &self.io
    }

    pub(super) fn runtime(&self) -> &Handle {
        self.io.handle()
    }

    pub(super) fn watch_interval(&self) -> Duration {
        LONGEST_WATCH_INTERVAL.min(self.options.timeout / 2)
    }

    /// Returns `false` if the bus is closing.
    pub(super) async fn sleep(&self, duration: Duration) -> bool {
        self.stop
            .run_until_cancelled(sleep(duration))
            .await
            .is_some()
    }

    pub(super) fn queues(&self, subscription: &Subscription, format: Format) -> Queues {
        Queues::new(&self.options, subscription, format)
    }

    /// Format 2, unless Clove may not declare it and the operator has set up format 1.
    pub(super) async fn queues_to_use(&self, subscription: &Subscription) -> Result<Queues> {
        let current = self.queues(subscription, Format::Two);
        let former = self.queues(subscription, Format::One);
        let has_only_former = !self.options.declare
            && !self.consuming.has_queue(current.of(Lane::Retry)).await?
            && self.consuming.has_queue(former.of(Lane::Retry)).await?;
        Ok(if has_only_former { former } else { current })
    }

    /// Whether Clove 0.1 has consumed on this virtual host. It is asked once, because the broker logs
    /// an error for each look at a missing queue.
    pub(super) async fn has_seen_format_1(&self) -> Result<bool> {
        let look = || self.consuming.has_queue(delay::PARKED);
        self.has_seen_format_1.get_or_try_init(look).await.copied()
    }

    /// Creates all that a subscription needs but its bindings. With `declare(false)`, only checks.
    pub(super) async fn declare_all(&self, queues: &Queues) -> Result<()> {
        self.declare_delays().await?;
        self.declare_exchange(&self.consuming).await?;
        if self.options.declare {
            self.declare_fallback(&self.consuming).await?;
        }
        self.declare_queues(queues).await?;
        if !self.options.declare && queues.format == Format::Two {
            self.declarer()
                .await?
                .queue(delay::DUE, topology::quorum())
                .await?;
        }
        Ok(())
    }

    /// A topic exchange that exists is used as it is, whatever its arguments.
    pub(super) async fn declare_exchange(&self, link: &Link) -> Result<()> {
        let name = &self.options.exchange;
        // The broker owns the `amq.` exchanges.
        let create = self.options.declare && !name.starts_with("amq.");
        let existed = create && link.has_exchange(name).await?;
        let fallback = topology::fallback_exchange(&self.options.exchange);
        let was_deleted = create && !existed && link.has_exchange(&fallback).await?;

        let declarer = Declarer::open(link, create).await?;
        match declarer.exchange(name, ExchangeKind::Topic, None).await {
            Err(error) if existed && Refusal::of(&error) != Some(Refusal::WrongExchangeType) => {
                Ok(())
            }
            // This restores the bindings of every subscription, also of those that are not running.
            Ok(()) if was_deleted => declarer.bind_exchange(&fallback, name, "#").await,
            declared => declared,
        }
    }

    pub(super) fn delays_are_missing(&self) {
        self.delay_setup.set();
    }

    /// Does nothing unless they have been found missing since the last time.
    pub(super) async fn declare_delays(&self) -> Result<()> {
        self.delay_setup
            .run_if_set(|| delay::declare(&self.consuming, self.options.declare))
            .await
    }

    pub(super) fn fallback_is_missing(&self) {
        self.fallback_setup.set();
    }

    /// The fallback exchange, and the queue behind it. Does nothing unless they have been found
    /// missing since the last time.
    pub(super) async fn declare_fallback(&self, link: &Link) -> Result<()> {
        let declare = async || {
            let unrouted = &topology::unrouted_queue(&self.options);
            let fallback = &topology::fallback_exchange(&self.options.exchange);
            let declarer = Declarer::open(link, true).await?;
            declarer
                .queue(unrouted, topology::unrouted_arguments())
                .await?;
            declarer
                .exchange(unrouted, ExchangeKind::Fanout, None)
                .await?;
            declarer.bind(unrouted, unrouted, "").await?;
            declarer
                .exchange(fallback, ExchangeKind::Topic, Some(unrouted))
                .await
        };
        self.fallback_setup.run_if_set(declare).await
    }

    pub(super) async fn declare_queues(&self, queues: &Queues) -> Result<()> {
        let declarer = self.declarer().await?;
        for lane in LANES {
            declarer
                .queue(queues.of(lane), queues.arguments(lane))
                .await?;
        }
        Ok(())
    }

    /// From here on, what is published to the subscription's channel reaches it.
    pub(super) async fn bind(&self, queues: &Queues) -> Result<()> {
        let declarer = self.declarer().await?;
        for exchange in [
            &topology::fallback_exchange(&self.options.exchange),
            &self.options.exchange,
        ] {
            declarer
                .bind(queues.of(Lane::Main), exchange, queues.subscription.channel)
                .await?;
        }
        Ok(())
    }

    pub(super) async fn declarer(&self) -> Result<Declarer<'_>> {
        Declarer::open(&self.consuming, self.options.declare).await
    }
}
