//! Keeps what is published while its channel has no subscription, for the first that is created.
//!
//! A publisher sends what the bus's exchange returns to a fallback exchange. That has a copy of every
//! subscription's binding, in case the other was deleted, and passes the rest to one bounded queue.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lapin::ExchangeKind;
use lapin::types::AMQPValue;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::builder::Options;
use super::declare::{Declarer, length_if_present};
use super::link::Link;
use super::sender::Envelope;
use super::sweep::{Item, Sweep};
use super::topology::{self, Format, Lane, for_exchange, quorum};
use super::writer::is_refused;
use super::{Shared, wire};
use crate::Result;
use crate::adapter::{Backoff, Subscription, topic_matches};
use crate::buses::shared::{PendingSetup, envelope};

const MAX_MESSAGES: i64 = 100_000;
const MAX_BYTES: i64 = 128 * 1024 * 1024;
/// Lets a message that just missed a new binding arrive first.
const SETTLE_TIME: Duration = Duration::from_secs(1);
/// The longest that a boot waits for what was kept. After that, it comes among new messages.
const BOOT_PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn fallback_exchange(options: &Options) -> String {
    for_exchange(options, "clove.fallback")
}

/// The name of both the queue and its fanout exchange.
fn name(options: &Options) -> String {
    for_exchange(options, "clove.unrouted")
}

pub(super) async fn declare(link: &Link, options: &Options) -> Result<()> {
    let name = &name(options);
    let mut arguments = quorum();
    arguments.insert("x-max-length".into(), AMQPValue::LongLongInt(MAX_MESSAGES));
    arguments.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(MAX_BYTES));
    let declarer = Declarer::open(link, true).await?;
    declarer.queue(name, arguments).await?;
    declarer.exchange(name, ExchangeKind::Fanout, None).await?;
    declarer.bind(name, name, "").await?;
    declarer.exchange(&fallback_exchange(options), ExchangeKind::Topic, Some(name)).await
}

/// Requests for a pass over what is kept. One pass serves every subscription of the process.
#[derive(Default)]
pub(super) struct Claims {
    due: PendingSetup,
    hurry: Notify,
    /// Dropped when the next pass ends.
    waiting: Mutex<Vec<oneshot::Sender<()>>>,
    problem: Mutex<Option<String>>,
}

impl Claims {
    pub(super) fn run_soon(&self) {
        self.due.set();
    }

    pub(super) async fn run_now(&self) {
        let (sender, ended) = oneshot::channel();
        self.due.set();
        self.waiting.lock().push(sender);
        self.hurry.notify_one();
        let _ = timeout(BOOT_PATIENCE, ended).await;
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    fn set_problem(&self, error: Option<&crate::Error>) {
        *self.problem.lock() = error.map(|error| {
            format!("messages from before the subscription existed must wait: {error}")
        });
    }
}

pub(super) async fn run(bus: Arc<Shared>) {
    let claims = &bus.claims;
    loop {
        let was_due = claims.due.is_set();
        let waiting = timeout(SETTLE_TIME, claims.hurry.notified());
        let Some(hurried) = bus.stop.run_until_cancelled(waiting).await else { return };
        if was_due || hurried.is_ok() {
            let _waiting = std::mem::take(&mut *claims.waiting.lock());
            let claimed = claims.due.run_if_set(|| claim(&bus)).await;
            claims.set_problem(claimed.as_ref().err());
        }
    }
}

async fn claim(bus: &Shared) -> Result<()> {
    let queue = name(&bus.options);
    let sweep = Sweep::new(bus);
    let mut pass = Pass { bus, sweep: &sweep, given_to: Vec::new() };
    let passed = pass.run(&queue).await;
    // The siblings that were given messages must not miss those that follow.
    let mut bound = Ok(());
    for subscription in &pass.given_to {
        bound = bound.and(bus.bind(subscription, &bus.queues(subscription, Format::Two)).await);
    }
    sweep.close().await;
    passed.and(bound)
}

struct Pass<'a> {
    bus: &'a Shared,
    sweep: &'a Sweep<'a>,
    given_to: Vec<Subscription>,
}

impl Pass<'_> {
    async fn run(&mut self, queue: &str) -> Result<()> {
        self.sweep.lock(queue).await?;
        let count = length_if_present(&self.sweep.link, queue).await?.unwrap_or(0);
        if count == 0 {
            return Ok(());
        }
        self.sweep.check_writable().await?;
        let members: Vec<_> = self.bus.members().iter().map(|it| it.subscription).collect();
        let mut pages = self.sweep.pages(Lane::Main, queue, count).await?;
        while !self.bus.stop.is_cancelled() {
            let page = pages.next().await?;
            if page.is_empty() {
                break;
            }
            let mut copies = Vec::new();
            for item in &page {
                let takers = takers(&self.bus.options, &members, &item.key);
                for taker in &takers {
                    copies.push(self.copy_for(taker, item).await?);
                }
                if takers.is_empty() {
                    let properties = (*item.properties).clone();
                    copies.push(Envelope::new(queue, &item.key, item.body.clone(), properties));
                }
            }
            let stored = join_all(copies.into_iter().map(|copy| self.store(copy))).await;
            stored.into_iter().collect::<Result<()>>()?;
            pages.remove(page.iter().map(|item| item.tag).collect()).await?;
        }
        pages.finish().await
    }

    async fn copy_for(&mut self, taker: &Subscription, item: &Item) -> Result<Envelope> {
        let queues = self.bus.queues(taker, Format::Two);
        if !self.given_to.iter().any(|known| known.is_same(taker)) {
            self.bus.declare_queues(&queues).await?;
            self.given_to.push(*taker);
        }
        let (message, headers) =
            wire::incoming(taker, &item.key, item.body.clone(), &item.properties);
        let message = envelope::restore(message, headers, false);
        let properties = wire::copy(&item.properties, envelope::copy_old(&message, 0));
        Ok(Envelope::to_queue(queues.of(Lane::Main), item.body.clone(), properties))
    }

    /// Repeats a refused copy, because starting the page again would repeat the others too.
    async fn store(&self, copy: Envelope) -> Result<()> {
        let mut failures = 0_u32;
        while let Err(error) = self.sweep.writer.store(copy.clone()).await {
            failures = failures.saturating_add(1);
            self.bus.claims.set_problem(Some(&error));
            if !is_refused(&error) || !self.bus.rest(Backoff::RECONNECT.delay(failures)).await {
                return Err(error);
            }
        }
        Ok(())
    }
}

/// If this process consumes `channel`, all of the application's subscriptions that do.
fn takers(options: &Options, members: &[Subscription], channel: &str) -> Vec<Subscription> {
    let reads = |subscription: &&Subscription| {
        if subscription.pattern {
            topic_matches(subscription.channel, channel)
        } else {
            subscription.channel == channel
        }
    };
    let mut takers: Vec<Subscription> = Vec::new();
    for member in members.iter().filter(reads) {
        for reader in std::iter::once(member).chain(member.siblings).filter(reads) {
            let is_known = takers.iter().any(|taker| taker.is_same(reader));
            if !is_known && topology::check(options, reader).is_ok() {
                takers.push(*reader);
            }
        }
    }
    takers
}
