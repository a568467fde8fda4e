//! The dead letters, the counts, and the `check` command.

use std::time::{Duration, SystemTime};

use lapin::options::BasicGetOptions;
use tokio::time::sleep;

use super::declare::{Declarer, length, length_if_present};
use super::link::Link;
use super::sender::Envelope;
use super::sweep::{Item, Pages, Sweep, is_unparsable};
use super::topology::{Format, LANES, Lane};
use super::{Shared, letter, wire};
use crate::adapter::{Counts, Decide, Fate, Subscription};
use crate::buses::shared::{envelope, stable_hash};
use crate::{DeadLetter, Message, Result};

/// One of a subscription's queues that exists.
struct Found {
    lane: Lane,
    name: String,
    length: u32,
}

impl Found {
    fn is_dead(&self) -> bool {
        matches!(self.lane, Lane::Dead | Lane::Unreadable)
    }
}

/// Format 1's come before format 2's.
async fn find_queues(bus: &Shared, link: &Link, subscription: &Subscription) -> Result<Vec<Found>> {
    let former = bus.queues(subscription, Format::One);
    let current = bus.queues(subscription, Format::Two);
    let mut candidates = Vec::new();
    if bus.has_seen_format_1().await? {
        let lanes = [Lane::Dead, Lane::Suspect, Lane::Retry];
        candidates.extend(lanes.map(|lane| (lane, former.of(lane))));
    }
    candidates.extend(LANES.map(|lane| (lane, current.of(lane))));

    let mut found = Vec::new();
    for (lane, name) in candidates {
        if let Some(length) = length_if_present(link, name).await? {
            found.push(Found { lane, name: name.to_owned(), length });
        }
    }
    Ok(found)
}

pub(super) async fn count(bus: &Shared, subscription: &Subscription) -> Result<Counts> {
    let queues = find_queues(bus, &bus.consuming, subscription).await?;
    if queues.is_empty() {
        return Ok(Counts::absent());
    }
    let (dead, waiting): (Vec<_>, Vec<_>) = queues.iter().partition(|queue| queue.is_dead());
    let total = |queues: Vec<&Found>| queues.iter().map(|queue| u64::from(queue.length)).sum();
    Ok(Counts { backlog: Some(total(waiting)), dead: Some(total(dead)), ..Counts::default() })
}

/// Only a declaration compares a queue's arguments. On a queue that exists, it changes nothing.
pub(super) async fn inspect(bus: &Shared, subscription: &Subscription) -> Result<()> {
    let link = &bus.consuming;
    let queues = bus.queues_to_use(subscription).await?;
    if !bus.options.declare {
        return bus.prepare(&queues).await;
    }
    for lane in LANES {
        if length_if_present(link, queues.of(lane)).await?.is_some() {
            Declarer::open(link, true)
                .await?
                .queue(queues.of(lane), queues.arguments(lane))
                .await?;
        }
    }
    Ok(())
}

pub(super) async fn visit(
    bus: &Shared,
    subscriptions: &[Subscription],
    decide: Decide<'_>,
) -> Result<()> {
    let sweep = Sweep::new(bus);
    let visited = visit_all(bus, &sweep, subscriptions, decide).await;
    sweep.close().await;
    visited
}

async fn visit_all(
    bus: &Shared,
    sweep: &Sweep<'_>,
    subscriptions: &[Subscription],
    decide: Decide<'_>,
) -> Result<()> {
    // In one order for everyone, so that two visitors never wait for each other.
    let main_queue = |subscription| bus.queues(subscription, Format::Two).of(Lane::Main).to_owned();
    let mut locks: Vec<_> = subscriptions.iter().map(main_queue).collect();
    locks.sort();
    for queue in &locks {
        sweep.lock(queue).await?;
    }
    let mut plan = Vec::new();
    for subscription in subscriptions {
        plan.push((subscription, find_queues(bus, &sweep.link, subscription).await?));
    }
    let is_writable = sweep.check_writable().await.is_ok();

    // The unreadable queues come last, because they can break the connection that holds the locks.
    for lane in [Lane::Dead, Lane::Unreadable] {
        for (subscription, queues) in &plan {
            for queue in queues.iter().filter(|queue| queue.lane == lane && queue.length > 0) {
                let visit = Visit { sweep, subscription, queues, queue, is_writable };
                if !visit.run(&mut *decide).await? {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

/// A visit to one queue.
struct Visit<'a> {
    sweep: &'a Sweep<'a>,
    subscription: &'a Subscription,
    /// All of the subscription's.
    queues: &'a [Found],
    queue: &'a Found,
    is_writable: bool,
}

impl Visit<'_> {
    /// Returns `false` if it was told to stop.
    async fn run(&self, decide: Decide<'_>) -> Result<bool> {
        let Found { lane, name, length } = self.queue;
        let mut pages = self.sweep.pages(*lane, name, *length).await?;
        let mut goes_on = true;
        while pages.remaining > 0 && goes_on {
            match pages.next().await {
                Ok(page) => goes_on = self.settle_page(&pages, &page, &mut *decide).await?,
                Err(error) if is_unparsable(&error) => {
                    let behind = pages.remaining - 1;
                    match decide(self.subscription, self.stand_in(behind)) {
                        Fate::Purge => self.purge_unparsable(behind).await?,
                        Fate::Redrive => return Err(self.stand_in(behind).reason.into()),
                        fate => return Ok(fate == Fate::Keep),
                    }
                    pages = self.sweep.pages(*lane, name, behind as u32).await?;
                }
                Err(error) => return Err(error),
            }
        }
        pages.finish().await?;
        Ok(goes_on)
    }

    /// Returns `false` if it was told to stop.
    async fn settle_page(
        &self,
        pages: &Pages<'_>,
        page: &[Item],
        decide: Decide<'_>,
    ) -> Result<bool> {
        let mut kept = Vec::new();
        let mut redriven = Vec::new();
        let mut purged = Vec::new();
        let mut goes_on = true;
        for item in page {
            let (message, headers) = letter::read(self.subscription, item);
            let (letter, message) = envelope::dead_letter(message, headers.clone());
            let copy = |lane, headers| {
                let properties = wire::copy(&item.properties, headers);
                (item.tag, Envelope::to_queue(self.newest(lane), item.body.clone(), properties))
            };
            let fate = if goes_on { decide(self.subscription, letter) } else { Fate::Stop };
            goes_on = fate != Fate::Stop;
            match fate {
                Fate::Keep | Fate::Stop => kept.push(copy(Lane::Dead, headers)),
                Fate::Redrive => redriven.push(copy(Lane::Retry, envelope::copy_old(&message, 0))),
                Fate::Purge => purged.push(item.tag),
            }
        }
        pages.remove(purged).await?;
        if self.is_writable {
            // A letter that cannot be written again goes back at the end of the visit.
            let _ = pages.replace(kept).await;
        }
        pages.replace(redriven).await?;
        Ok(goes_on)
    }

    /// The subscription's queue for `lane`, of format 2 if that exists. With none, a write finds no route.
    fn newest(&self, lane: Lane) -> &str {
        self.queues.iter().rfind(|queue| queue.lane == lane).map_or("", |queue| &queue.name)
    }

    /// Shown for a message that the client cannot parse.
    fn stand_in(&self, behind: usize) -> DeadLetter {
        let queue = &self.queue.name;
        let reason = format!(
            "The first message in {queue:?} has a routing key or a property that is not UTF-8, and \
             hides {behind} more: purge this letter, or move it with RabbitMQ's own tools"
        );
        let message = Message::new(self.subscription, "");
        let id = format!("{:016x}-{behind}", stable_hash(queue));
        DeadLetter::new(id, &message, &reason, 0, SystemTime::now())
    }

    /// Such a message cannot be acked, so it is taken without an ack. It must first be back in its place.
    async fn purge_unparsable(&self, behind: usize) -> Result<()> {
        let link = &self.sweep.link;
        self.sweep.check_writable().await?;
        let channel = link.channel().await?;
        link.ask(async {
            while length(&channel, &self.queue.name).await? as usize <= behind {
                sleep(Duration::from_millis(5)).await;
            }
            Result::<()>::Ok(())
        })
        .await?;
        let taking =
            channel.basic_get(self.queue.name.as_str().into(), BasicGetOptions { no_ack: true });
        match link.ask(taking).await {
            Err(error) if is_unparsable(&error) => Ok(()),
            Err(error) => Err(error),
            Ok(got) => {
                // Another message had moved ahead of it, and must be kept.
                if let Some(got) = got.map(|got| got.delivery) {
                    let copy =
                        Envelope::to_queue(&self.queue.name, got.data.into(), got.properties);
                    self.sweep.writer.store(copy).await?;
                }
                Err("the queue changed during the purge: try again".into())
            }
        }
    }
}
