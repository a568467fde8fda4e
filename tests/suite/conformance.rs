//! The conformance suite passes sound adapters, and fails each that is broken on purpose.

use std::collections::HashMap;
use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clove_runtime::adapter::{
    BoxSource, Delivery, Inbox, Outgoing, Release, Source, Subscription, Terms,
};
use clove_runtime::conformance::Suite;
use clove_runtime::{
    Bus, Capabilities, Headers, MemoryBus, Message, PublishError, Result, Retries,
};
use clove_tests::support::ms;
use tokio::time::{Instant, sleep};

#[tokio::test(start_paused = true)]
async fn the_memory_bus_passes_what_its_capabilities_choose() {
    for (retries, patterns, checks) in
        [(Retries::Delayed, true, 16), (Retries::Immediate, false, 13), (Retries::None, true, 7)]
    {
        let bus = MemoryBus::new().with_capabilities(Capabilities { retries, patterns });
        assert_eq!(Suite::new(|| ready(Ok(bus.clone()))).run().await.unwrap().len(), checks);
    }
}

#[tokio::test(start_paused = true)]
async fn each_flaw_fails_its_check() {
    let run = async |flaw| {
        let bus = Toy { flaw, ..Toy::default() };
        Suite::new(|| ready(Ok(bus.clone()))).run().await
    };
    run(None).await.unwrap();
    let expected = [
        (Flaw::RetriesToTheChannel, "a_retry_reaches_only_its_subscription"),
        (Flaw::DropsTheCounter, "a_retry_carries_the_counter_and_the_message"),
        (Flaw::AcksBeforeTheHandler, "a_dead_replicas_message_comes_back"),
        (Flaw::IgnoresTheDelay, "a_delay_is_waited_out_and_holds_up_nothing"),
        (Flaw::NeverRenews, "a_slow_handler_keeps_its_message"),
        (Flaw::NeverAcks, "messages_arrive_whole_and_in_order"),
    ];
    for (flaw, check) in expected {
        let failures = run(Some(flaw)).await.unwrap_err();
        assert!(failures.checks().contains(&check), "{flaw:?}: {failures}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    RetriesToTheChannel,
    DropsTheCounter,
    AcksBeforeTheHandler,
    IgnoresTheDelay,
    NeverRenews,
    NeverAcks,
}

const LEASE: Duration = ms(300);

/// A message that is hidden until an instant, by a lease or by a delay.
struct Stored {
    receipt: u64,
    message: Message,
    hidden_until: Instant,
}

type Queues = HashMap<(&'static str, &'static str), Vec<Stored>>;

/// A small adapter with leases, whose queues outlive its consumers. It has at most one flaw.
#[derive(Clone, Default)]
pub struct Toy {
    queues: Arc<Mutex<Queues>>,
    flaw: Option<Flaw>,
}

impl Toy {
    fn store(
        &self,
        channel: &str,
        only: Option<&str>,
        delay: Duration,
        make: impl Fn(&Subscription) -> Message,
    ) {
        let mut queues = self.queues.lock().unwrap();
        for ((channel, name), queue) in queues
            .iter_mut()
            .filter(|(key, _)| key.0 == channel && only.is_none_or(|it| it == key.1))
        {
            let message = make(&Subscription::new(channel, name));
            queue.push(Stored {
                receipt: fastrand::u64(..),
                message,
                hidden_until: Instant::now() + delay,
            });
        }
    }
}

impl Bus for Toy {
    fn capabilities(&self) -> Capabilities {
        Capabilities { retries: Retries::Delayed, patterns: true }
    }

    async fn publish(&self, sent: Outgoing) -> Result<(), PublishError> {
        let patterns: Vec<_> = self.queues.lock().unwrap().keys().map(|key| key.0).collect();
        let matching: std::collections::HashSet<_> =
            patterns.into_iter().filter(|it| self.matches(it, sent.channel())).collect();
        for pattern in matching {
            self.store(pattern, None, Duration::ZERO, |subscription| {
                let message =
                    Message::new(subscription, sent.body().clone()).with_channel(sent.channel());
                message.with_id(sent.id()).with_key(sent.key()).with_headers(sent.headers().clone())
            });
        }
        Ok(())
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        self.queues.lock().unwrap().entry((subscription.channel, subscription.name)).or_default();
        Ok(ToySource(self.clone(), *subscription).boxed())
    }
}

struct ToySource(Toy, Subscription);

impl ToySource {
    fn queue<T>(&self, work: impl FnOnce(&mut Vec<Stored>) -> T) -> T {
        work(self.0.queues.lock().unwrap().get_mut(&(self.1.channel, self.1.name)).unwrap())
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.0.flaw == Some(flaw)
    }

    fn hide(&self, receipts: &[u64], time: Duration) {
        let hide = |stored: &mut Stored| stored.hidden_until = Instant::now() + time;
        self.queue(|queue| {
            queue.iter_mut().filter(|it| receipts.contains(&it.receipt)).for_each(hide)
        });
    }
}

impl Source for ToySource {
    type Receipt = u64;

    async fn read(&self, inbox: &Inbox<u64>) -> Result<()> {
        loop {
            inbox.room(0).await;
            let visible = |it: &Stored| {
                (it.hidden_until <= Instant::now()).then(|| (it.message.clone(), it.receipt))
            };
            if let Some((message, receipt)) = self.queue(|queue| queue.iter().find_map(visible)) {
                self.hide(&[receipt], LEASE);
                if self.has(Flaw::AcksBeforeTheHandler) {
                    self.ack(&[receipt]).await?;
                }
                inbox.push([Delivery { message, receipt }]);
            }
            sleep(ms(1)).await;
        }
    }

    async fn ack(&self, receipts: &[u64]) -> Result<()> {
        self.queue(|queue| {
            queue.retain(|it| self.has(Flaw::NeverAcks) || !receipts.contains(&it.receipt))
        });
        Ok(())
    }

    async fn retry(
        &self,
        delivery: &Delivery<u64>,
        delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        let only = (!self.has(Flaw::RetriesToTheChannel)).then_some(self.1.name);
        let delay = if self.has(Flaw::IgnoresTheDelay) { Duration::ZERO } else { delay };
        let headers =
            if self.has(Flaw::DropsTheCounter) { delivery.message.headers() } else { headers };
        self.0.store(self.1.channel, only, delay, |_| {
            delivery.message.clone().with_headers(headers.clone())
        });
        self.ack(&[delivery.receipt]).await
    }

    async fn reject(&self, delivery: &Delivery<u64>, _: &str, _: u32) -> Result<()> {
        self.ack(&[delivery.receipt]).await
    }

    fn terms(&self) -> Terms {
        Terms::default().lease(LEASE).release(Release::Free)
    }

    async fn renew(&self, receipts: &[u64]) -> Result<()> {
        if !self.has(Flaw::NeverRenews) {
            self.hide(receipts, LEASE);
        }
        Ok(())
    }

    async fn release(&self, deliveries: &[Delivery<u64>]) -> Result<()> {
        self.hide(&Vec::from_iter(deliveries.iter().map(|it| it.receipt)), Duration::ZERO);
        Ok(())
    }
}
