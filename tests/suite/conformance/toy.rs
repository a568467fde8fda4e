//! A small adapter that declares everything, and has at most one flaw.

use std::collections::HashMap;
use std::future::ready;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use clove_runtime::adapter::{
    Admin, BoxFuture, BoxSource, Counts, Cursor, Delivery, Demand, Features, Inbox, Outgoing,
    Release, Source, Subscription, Terms,
};
use clove_runtime::{
    Bus, Capabilities, DeadLetter, Headers, Message, PublishError, Result, Retries,
};
use clove_tests::support::ms;
use tokio::time::{Instant, sleep, timeout};

const LEASE: Duration = ms(300);
const POLL: Duration = ms(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    AcksBeforeTheHandler,
    CountsAFreeRelease,
    DeliversNewestFirst,
    DiscardsDeadLetters,
    DropsTheCounter,
    EndsTheReadAtAPause,
    HidesDeliveryCounts,
    IgnoresSiblings,
    IgnoresTheDelay,
    NeverAcks,
    NeverReconnects,
    NeverRenews,
    NeverReportsTheQuarantine,
    NeverSaysAbsent,
    QuarantinesWithoutHeaders,
    ReleasesLate,
    ReleasesToTheBack,
    RetriesToTheChannel,
}

#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Main,
    Quarantine,
}

struct Stored {
    receipt: u64,
    message: Message,
    lane: Lane,
    deliveries: u32,
    /// The end of a lease or of a delay.
    hidden_until: Instant,
}

impl Stored {
    fn new(message: Message, lane: Lane, delay: Duration) -> Self {
        let hidden_until = Instant::now() + delay;
        Self { receipt: fastrand::u64(..), message, lane, deliveries: 0, hidden_until }
    }

    fn is_ready_in(&self, lane: Lane) -> bool {
        self.lane == lane && self.hidden_until <= Instant::now()
    }
}

#[derive(Default)]
struct Queue {
    stored: Vec<Stored>,
    dead: Vec<(DeadLetter, Message)>,
}

impl Queue {
    fn push(&mut self, message: Message) {
        self.stored.push(Stored::new(message, Lane::Main, Duration::ZERO));
    }
}

#[derive(Default)]
struct Broker {
    /// By channel and subscription.
    queues: HashMap<(&'static str, &'static str), Queue>,
    /// What was published while its channel had no subscription.
    early: Vec<Outgoing>,
    interruptions: u32,
}

#[derive(Clone, Default)]
pub struct Toy {
    broker: Arc<Mutex<Broker>>,
    flaw: Option<Flaw>,
}

impl Toy {
    pub fn with_flaw(flaw: Option<Flaw>) -> Self {
        Self { flaw, ..Self::default() }
    }

    /// Fails every `read`.
    pub fn interrupt(&self) {
        self.broker().interruptions += 1;
    }

    fn broker(&self) -> MutexGuard<'_, Broker> {
        self.broker.lock().unwrap()
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    fn queue<T>(&self, of: &Subscription, work: impl FnOnce(&mut Queue) -> T) -> Option<T> {
        self.broker().queues.get_mut(&(of.channel, of.name)).map(work)
    }
}

pub fn message_for(subscription: &Subscription, sent: &Outgoing) -> Message {
    let message = Message::new(subscription, sent.body().clone()).with_channel(sent.channel());
    message.with_id(sent.id()).with_key(sent.key()).with_headers(sent.headers().clone())
}

impl Bus for Toy {
    fn capabilities(&self) -> Capabilities {
        Capabilities { retries: Retries::Delayed, patterns: true }
    }

    fn features(&self) -> Features {
        Features::default().durable().admin(self.clone())
    }

    async fn publish(&self, sent: Outgoing) -> Result<(), PublishError> {
        let mut broker = self.broker();
        let mut is_routed = false;
        for ((channel, name), queue) in &mut broker.queues {
            if clove_runtime::adapter::topic_matches(channel, sent.channel()) {
                queue.push(message_for(&Subscription::new(channel, name), &sent));
                is_routed = true;
            }
        }
        if !is_routed {
            broker.early.push(sent);
        }
        Ok(())
    }

    async fn subscribe(&self, own: &Subscription) -> Result<BoxSource> {
        let mut broker = self.broker();
        let early: Vec<_> = broker.early.extract_if(.., |it| it.channel() == own.channel).collect();
        let siblings = if self.has(Flaw::IgnoresSiblings) { &[] } else { own.siblings };
        let others = siblings.iter().filter(|it| it.channel == own.channel && !it.is_same(own));
        for subscription in others.chain([own]) {
            let queue = broker.queues.entry((own.channel, subscription.name)).or_default();
            for sent in &early {
                queue.push(message_for(subscription, sent));
            }
        }
        Ok(ToySource { toy: self.clone(), subscription: *own }.boxed())
    }
}

struct ToySource {
    toy: Toy,
    subscription: Subscription,
}

impl ToySource {
    fn stored<T>(&self, work: impl FnOnce(&mut Vec<Stored>) -> T) -> T {
        self.toy.queue(&self.subscription, |queue| work(&mut queue.stored)).unwrap()
    }

    fn take(&self, lane: Lane, limit: usize) -> Vec<Delivery<u64>> {
        let lease = |stored: &mut Stored| {
            stored.hidden_until = Instant::now() + LEASE;
            stored.deliveries += 1;
            let count = if self.toy.has(Flaw::HidesDeliveryCounts) { 1 } else { stored.deliveries };
            let message = stored.message.clone().with_delivery_count(count);
            Delivery { message, receipt: stored.receipt }
        };
        self.stored(|stored| {
            if self.toy.has(Flaw::DeliversNewestFirst) {
                stored.reverse();
            }
            stored.iter_mut().filter(|it| it.is_ready_in(lane)).take(limit).map(lease).collect()
        })
    }

    fn report_quarantine(&self, inbox: &Inbox<u64>) {
        let has_any = self.stored(|all| all.iter().any(|it| it.is_ready_in(Lane::Quarantine)));
        if has_any && !self.toy.has(Flaw::NeverReportsTheQuarantine) {
            inbox.check_quarantine();
        }
    }
}

impl Source for ToySource {
    type Receipt = u64;

    async fn read(&self, inbox: &Inbox<u64>) -> Result<()> {
        let interruptions = self.toy.broker().interruptions;
        if interruptions > 0 && self.toy.has(Flaw::NeverReconnects) {
            return Err("the connection is closed".into());
        }
        inbox.connected();
        while self.toy.broker().interruptions == interruptions {
            self.report_quarantine(inbox);
            let room = tokio::select! {
                room = timeout(POLL, inbox.room(0)) => room.unwrap_or(0),
                () = paused(inbox), if self.toy.has(Flaw::EndsTheReadAtAPause) => return Ok(()),
            };
            let deliveries = self.take(Lane::Main, room);
            if room > 0 && deliveries.is_empty() {
                sleep(POLL).await;
            }
            if self.toy.has(Flaw::AcksBeforeTheHandler) {
                self.ack(&Vec::from_iter(deliveries.iter().map(|it| it.receipt))).await?;
            }
            inbox.push(deliveries);
        }
        Err("the connection was interrupted".into())
    }

    async fn ack(&self, receipts: &[u64]) -> Result<()> {
        if !self.toy.has(Flaw::NeverAcks) {
            self.stored(|stored| stored.retain(|it| !receipts.contains(&it.receipt)));
        }
        Ok(())
    }

    async fn retry(
        &self,
        delivery: &Delivery<u64>,
        mut delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        if self.toy.has(Flaw::IgnoresTheDelay) {
            delay = Duration::ZERO;
        }
        let headers =
            if self.toy.has(Flaw::DropsTheCounter) { delivery.message.headers() } else { headers };
        let copy = delivery.message.clone().with_headers(headers.clone());
        for ((channel, name), queue) in &mut self.toy.broker().queues {
            let is_wanted =
                *name == self.subscription.name || self.toy.has(Flaw::RetriesToTheChannel);
            if *channel == self.subscription.channel && is_wanted {
                queue.stored.push(Stored::new(copy.clone(), Lane::Main, delay));
            }
        }
        self.ack(&[delivery.receipt]).await
    }

    async fn reject(&self, delivery: &Delivery<u64>, reason: &str, failures: u32) -> Result<()> {
        let Delivery { message, receipt } = delivery.clone();
        let letter =
            DeadLetter::new(receipt.to_string(), &message, reason, failures, SystemTime::now());
        if !self.toy.has(Flaw::DiscardsDeadLetters) {
            self.toy.queue(&self.subscription, |queue| queue.dead.push((letter, message)));
        }
        self.ack(&[receipt]).await
    }

    fn terms(&self) -> Terms {
        Terms::default().lease(LEASE).release(Release::Free).max_deliveries(10)
    }

    async fn renew(&self, receipts: &[u64]) -> Result<()> {
        if self.toy.has(Flaw::NeverRenews) {
            return Ok(());
        }
        self.stored(|all| {
            for stored in all.iter_mut().filter(|it| receipts.contains(&it.receipt)) {
                // One that is ready has been released meanwhile.
                if !stored.is_ready_in(stored.lane) {
                    stored.hidden_until = Instant::now() + LEASE;
                }
            }
        });
        Ok(())
    }

    async fn release(&self, deliveries: &[Delivery<u64>]) -> Result<()> {
        // A round trip, so that the source gets to see the pause.
        sleep(POLL).await;
        let is_released = |it: &Stored| deliveries.iter().any(|ours| ours.receipt == it.receipt);
        self.stored(|all| {
            for stored in all.iter_mut().filter(|it| is_released(it)) {
                if !self.toy.has(Flaw::ReleasesLate) {
                    stored.hidden_until = Instant::now();
                }
                if !self.toy.has(Flaw::CountsAFreeRelease) {
                    stored.deliveries -= 1;
                }
            }
            if self.toy.has(Flaw::ReleasesToTheBack) {
                all.sort_by_key(is_released);
            }
        });
        Ok(())
    }

    async fn quarantine(&self, delivery: &Delivery<u64>, headers: &Headers) -> Result<()> {
        let mut headers = headers.clone();
        if self.toy.has(Flaw::QuarantinesWithoutHeaders) {
            headers.clear();
        }
        let copy = delivery.message.clone().with_headers(headers);
        self.stored(|stored| stored.push(Stored::new(copy, Lane::Quarantine, Duration::ZERO)));
        self.ack(&[delivery.receipt]).await
    }

    async fn read_quarantine(&self, limit: usize) -> Result<Vec<Delivery<u64>>> {
        Ok(self.take(Lane::Quarantine, limit))
    }
}

async fn paused(inbox: &Inbox<u64>) {
    inbox.fetch().await.interrupted().await;
    if inbox.demand() != Demand::Paused {
        std::future::pending().await
    }
}

impl Admin for Toy {
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>> {
        let mut counts = Counts::default();
        counts.dead = self.queue(subscription, |queue| queue.dead.len() as u64);
        counts.absent = counts.dead.is_none() && !self.has(Flaw::NeverSaysAbsent);
        Box::pin(ready(Ok(counts)))
    }

    fn dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
    ) -> BoxFuture<'a, Result<Vec<Box<dyn Cursor + 'a>>>> {
        let cursor = |subscription: &Subscription| {
            let unread = self.queue(subscription, |queue| queue.dead.clone())?.into_iter();
            let letters = Letters { toy: self, subscription: *subscription, unread, page: vec![] };
            Some(Box::new(letters) as Box<dyn Cursor>)
        };
        Box::pin(ready(Ok(subscriptions.iter().filter_map(cursor).collect())))
    }
}

struct Letters<'a> {
    toy: &'a Toy,
    subscription: Subscription,
    unread: std::vec::IntoIter<(DeadLetter, Message)>,
    page: Vec<(DeadLetter, Message)>,
}

impl Cursor for Letters<'_> {
    fn next_page(
        &mut self,
        limit: usize,
    ) -> BoxFuture<'_, Result<Vec<(Subscription, DeadLetter)>>> {
        self.page = self.unread.by_ref().take(limit).collect();
        let letters = self.page.iter().map(|(letter, _)| (self.subscription, letter.clone()));
        Box::pin(ready(Ok(letters.collect())))
    }

    fn redrive<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        for (_, message) in positions.iter().map(|&position| &self.page[position]) {
            self.toy.queue(&self.subscription, |it| it.push(message.clone().redriven()));
        }
        self.purge(positions)
    }

    fn purge<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        for (letter, _) in positions.iter().map(|&position| &self.page[position]) {
            self.toy.queue(&self.subscription, |it| it.dead.retain(|(dead, _)| dead != letter));
        }
        Box::pin(ready(Ok(())))
    }
}
