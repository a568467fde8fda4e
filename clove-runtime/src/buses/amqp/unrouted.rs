//! Keeps what is published while its channel has no subscription, for the first that is created.
//!
//! A publisher sends what the bus's exchange returns to a fallback exchange. That has a copy of every
//! subscription's binding, in case the other was deleted, and passes the rest to one bounded queue.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::broker::Broker;
use super::builder::Options;
use super::error::Refusal;
use super::sender::Publish;
use super::sweep::{Item, Sweep};
use super::topology::{self, Format, Lane, Queues};
use super::wire;
use crate::adapter::{Backoff, Subscription, topic_matches};
use crate::buses::shared::{PendingSetup, envelope};
use crate::{Error, Result};

/// Lets a message that just missed a new binding arrive first.
const SETTLE_TIME: Duration = Duration::from_secs(1);
/// The longest that a boot waits for what was kept. After that, it comes among new messages.
const BOOT_PATIENCE: Duration = Duration::from_secs(30);

/// Gives what was kept to this process's subscriptions. One sweep serves them all.
pub(super) struct Unrouted {
    broker: Arc<Broker>,
    subscriptions: Mutex<Vec<Subscription>>,
    due: PendingSetup,
    hurry: Notify,
    /// Dropped when the next sweep ends.
    waiting: Mutex<Vec<oneshot::Sender<()>>>,
    problem: Mutex<Option<String>>,
}

impl Unrouted {
    pub(super) fn new(broker: &Arc<Broker>) -> Self {
        Self {
            broker: Arc::clone(broker),
            subscriptions: Mutex::default(),
            due: PendingSetup::default(),
            hurry: Notify::new(),
            waiting: Mutex::default(),
            problem: Mutex::default(),
        }
    }

    pub(super) fn add(&self, subscription: Subscription) {
        self.subscriptions.lock().push(subscription);
    }

    pub(super) fn sweep_soon(&self) {
        self.due.set();
    }

    pub(super) async fn sweep_now(&self) {
        let (sender, ended) = oneshot::channel();
        self.due.set();
        self.waiting.lock().push(sender);
        self.hurry.notify_one();
        let _ = timeout(BOOT_PATIENCE, ended).await;
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    fn set_problem(&self, error: Option<&Error>) {
        *self.problem.lock() = error.map(|error| {
            format!("messages from before the subscription existed must wait: {error}")
        });
    }

    pub(super) async fn run(self: Arc<Self>) {
        loop {
            let was_due = self.due.is_set();
            let waiting = timeout(SETTLE_TIME, self.hurry.notified());
            let Some(hurried) = self.broker.stop.run_until_cancelled(waiting).await else {
                return;
            };
            if was_due || hurried.is_ok() {
                let _waiting = std::mem::take(&mut *self.waiting.lock());
                let swept = self.due.run_if_set(|| self.sweep()).await;
                self.set_problem(swept.as_ref().err());
            }
        }
    }

    async fn sweep(&self) -> Result<()> {
        let sweep = Sweep::new(&self.broker);
        let mut given_to = Vec::new();
        let mut result = self.give_out(&sweep, &mut given_to).await;
        // The siblings that were given messages must not miss those that follow.
        for queues in &given_to {
            result = result.and(self.broker.bind(queues).await);
        }
        sweep.close().await;
        result
    }

    async fn give_out(&self, sweep: &Sweep<'_>, given_to: &mut Vec<Queues>) -> Result<()> {
        let broker = &self.broker;
        let queue = &topology::unrouted_queue(&broker.options);
        sweep.lock(queue).await?;
        let count = sweep.link.length_if_present(queue).await?.unwrap_or(0);
        if count == 0 {
            return Ok(());
        }
        sweep.writer.check_writable().await?;
        let subscriptions = self.subscriptions.lock().clone();
        let mut pages = sweep.pages(Lane::Main, queue, count).await?;
        while pages.remaining() > 0 && !broker.stop.is_cancelled() {
            let page = pages.next(usize::MAX).await?;
            let mut copies = Vec::new();
            for item in &page {
                let takers = takers(&broker.options, &subscriptions, &item.key);
                if takers.is_empty() {
                    copies.push(item.republish_to(queue));
                }
                for taker in &takers {
                    let queues = broker.queues(taker, Format::Two);
                    copies.push(copy_for(&queues, item));
                    if !given_to
                        .iter()
                        .any(|known| known.subscription.is_same(taker))
                    {
                        broker.declare_queues(&queues).await?;
                        given_to.push(queues);
                    }
                }
            }
            let stored = join_all(copies.into_iter().map(|copy| self.store(sweep, copy))).await;
            stored.into_iter().collect::<Result<()>>()?;
            pages
                .remove(page.iter().map(|item| item.tag).collect())
                .await?;
        }
        Ok(())
    }

    /// Repeats a refused copy, because starting the page again would repeat the others too.
    async fn store(&self, sweep: &Sweep<'_>, copy: Publish) -> Result<()> {
        let mut failures = 0_u32;
        while let Err(error) = sweep.writer.store(copy.clone()).await {
            failures = failures.saturating_add(1);
            self.set_problem(Some(&error));
            let is_nack = Refusal::of(&error) == Some(Refusal::Nack);
            if !is_nack || !self.broker.sleep(Backoff::RECONNECT.delay(failures)).await {
                return Err(error);
            }
        }
        Ok(())
    }
}

fn copy_for(queues: &Queues, item: &Item) -> Publish {
    let (message, headers) = wire::incoming(
        &queues.subscription,
        &item.key,
        item.body.clone(),
        &item.properties,
    );
    let message = envelope::restore(message, headers, false);
    item.copy_to(
        queues.of(Lane::Main),
        envelope::copy(&message, message.headers()),
    )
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
