//! A small adapter that declares everything, and has at most one flaw.

mod admin;
mod source;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use clove_runtime::adapter::{BoxSource, Features, Outgoing, Source, Subscription};
use clove_runtime::{Bus, Capabilities, DeadLetter, Message, PublishError, Result, Retries};
use source::ToySource;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    AcksBeforeTheHandler,
    CountsAFreeRelease,
    DelaysInOneLine,
    DeliversNewestFirst,
    DiscardsDeadLetters,
    DropsTheCounter,
    EmptiesTheQueueForOrder,
    EndsTheReadAtAPause,
    FetchesBeforeThePause,
    HidesDeliveryCounts,
    IgnoresSiblings,
    IgnoresTheDelay,
    NeverAcks,
    NeverLetsTheLockLapse,
    NeverReconnects,
    NeverRenews,
    NeverRenewsTheLock,
    NeverReportsTheQuarantine,
    NeverSaysAbsent,
    PublishesEarly,
    QuarantinesWithoutHeaders,
    ReleasesLate,
    ReleasesToTheBack,
    ReportsThePauseOnce,
    RetriesToTheChannel,
    SharesTheLock,
    TakesOverLate,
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
        Self {
            receipt: fastrand::u64(..),
            message,
            lane,
            deliveries: 0,
            hidden_until,
        }
    }

    fn is_ready_in(&self, lane: Lane) -> bool {
        self.lane == lane && self.hidden_until <= Instant::now()
    }
}

#[derive(Default)]
struct Queue {
    stored: Vec<Stored>,
    dead: Vec<(DeadLetter, Message)>,
    lock: Option<Lock>,
    is_ordered: bool,
}

struct Lock {
    holder: u64,
    until: Instant,
}

impl Queue {
    fn push(&mut self, message: Message, delay: Duration) {
        self.stored.push(Stored::new(message, Lane::Main, delay));
    }
}

#[derive(Default)]
struct Broker {
    /// By channel and subscription.
    queues: HashMap<(&'static str, &'static str), Queue>,
    /// What was published while its channel had no subscription.
    early: Vec<Outgoing>,
    /// By channel and subscription.
    paused: HashSet<(&'static str, &'static str)>,
    interruptions: u32,
}

#[derive(Clone, Default)]
pub struct Toy {
    broker: Arc<Mutex<Broker>>,
    flaw: Option<Flaw>,
}

impl Toy {
    pub fn with_flaw(flaw: Option<Flaw>) -> Self {
        Self {
            flaw,
            ..Self::default()
        }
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

    fn delay_of(&self, sent: &Outgoing, queue: &Queue) -> Duration {
        let Some(delay) = sent.delay() else {
            return Duration::ZERO;
        };
        match self.flaw {
            Some(Flaw::PublishesEarly) => delay / 2,
            Some(Flaw::DelaysInOneLine) => {
                let ahead = queue
                    .stored
                    .iter()
                    .map(|it| it.hidden_until - Instant::now());
                ahead.fold(delay, Duration::max)
            }
            _ => delay,
        }
    }

    fn queue<T>(&self, of: &Subscription, work: impl FnOnce(&mut Queue) -> T) -> Option<T> {
        self.broker()
            .queues
            .get_mut(&(of.channel, of.name))
            .map(work)
    }
}

pub fn message_for(subscription: &Subscription, sent: &Outgoing) -> Message {
    let message = Message::new(subscription, sent.body().clone()).with_channel(sent.channel());
    message
        .with_id(sent.id())
        .with_key(sent.key())
        .with_headers(sent.headers().clone())
}

impl Bus for Toy {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            retries: Retries::Delayed,
            patterns: true,
        }
    }

    fn features(&self) -> Features {
        Features::default()
            .durable()
            .delays(true)
            .lock(true)
            .ordering(true)
            .pause(true)
            .admin(self.clone())
    }

    async fn publish(&self, sent: Outgoing) -> Result<(), PublishError> {
        let mut broker = self.broker();
        let mut is_routed = false;
        for ((channel, name), queue) in &mut broker.queues {
            if clove_runtime::adapter::topic_matches(channel, sent.channel()) {
                let delay = self.delay_of(&sent, queue);
                queue.push(message_for(&Subscription::new(channel, name), &sent), delay);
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
        let early: Vec<_> = broker
            .early
            .extract_if(.., |it| it.channel() == own.channel)
            .collect();
        let siblings = if self.has(Flaw::IgnoresSiblings) {
            &[]
        } else {
            own.siblings
        };
        let others = siblings
            .iter()
            .filter(|it| it.channel == own.channel && !it.is_same(own));
        for subscription in others.chain([own]) {
            let queue = broker
                .queues
                .entry((own.channel, subscription.name))
                .or_default();
            for sent in &early {
                let delay = self.delay_of(sent, queue);
                queue.push(message_for(subscription, sent), delay);
            }
            if self.has(Flaw::EmptiesTheQueueForOrder) && queue.is_ordered != subscription.ordered {
                queue.stored.clear();
            }
            queue.is_ordered = subscription.ordered;
        }
        Ok(ToySource::new(self.clone(), *own).boxed())
    }
}
