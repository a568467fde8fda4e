//! Empties the queues that no consumer reads: format 1's, and the one where RabbitMQ sets messages aside.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use lapin::Channel;
use parking_lot::Mutex;

use super::declare::{if_present, length, length_if_present};
use super::sender::Envelope;
use super::shared::Member;
use super::sweep::{Item, Sweep, is_unparsable};
use super::topology::{Format, Lane};
use super::{Shared, delay, letter, wire};
use crate::Result;
use crate::buses::shared::envelope;

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Leftovers {
    /// Format 1's queues, until they are found to be missing. Clove 0.1 can fill them at any time.
    former: Mutex<Vec<Lane>>,
    /// The unreadable queue's length when its head could not be parsed. It is left alone until that changes.
    stuck_at: AtomicU32,
    problem: Mutex<Option<String>>,
}

impl Leftovers {
    pub(super) fn new(format: Format, has_seen_format_1: bool) -> Self {
        let mut former = Vec::new();
        if format == Format::Two && has_seen_format_1 {
            former = vec![Lane::Suspect, Lane::Retry, Lane::Dead];
        }
        Self { former: former.into(), stuck_at: AtomicU32::new(0), problem: Mutex::default() }
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }
}

pub(super) async fn run(bus: Arc<Shared>) {
    let mut upkeep = Upkeep { bus: &bus, channel: None };
    // Only a start can have brought back the queue of a parked retry.
    let mut must_unpark = true;
    loop {
        for member in bus.members() {
            let emptied = upkeep.empty(&member).await;
            *member.leftovers.problem.lock() =
                emptied.err().map(|error| format!("messages could not be moved on: {error}"));
        }
        if !bus.rest(INTERVAL).await {
            return;
        }
        must_unpark = must_unpark && unpark(&bus).await.is_err();
    }
}

struct Upkeep<'a> {
    bus: &'a Shared,
    channel: Option<Channel>,
}

impl Upkeep<'_> {
    /// `None` if the queue does not exist.
    async fn length(&mut self, queue: &str) -> Result<Option<u32>> {
        let link = &self.bus.consuming;
        let channel = match self.channel.take() {
            Some(channel) if channel.status().connected() => channel,
            _ => link.channel().await?,
        };
        let found = link.ask(length(&channel, queue)).await;
        self.channel = found.is_ok().then_some(channel);
        if_present(found)
    }

    async fn empty(&mut self, member: &Member) -> Result<()> {
        let bus = self.bus;
        let former = bus.queues(&member.subscription, Format::One);
        let lanes = member.leftovers.former.lock().clone();
        let mut moved = Ok(());
        for lane in lanes {
            match self.length(former.of(lane)).await? {
                None => member.leftovers.former.lock().retain(|known| *known != lane),
                Some(0) => {}
                Some(_) if lane == Lane::Suspect => member.has_former_suspects.store(true, Relaxed),
                Some(_) => moved = moved.and(move_all(bus, member, lane, former.of(lane)).await),
            }
        }

        let unreadable = member.queues.of(Lane::Unreadable);
        let stuck_at = &member.leftovers.stuck_at;
        let count = self.length(unreadable).await?.unwrap_or(0);
        if count == 0 || count == stuck_at.load(Relaxed) {
            return moved;
        }
        match move_all(bus, member, Lane::Unreadable, unreadable).await {
            Err(error) if is_unparsable(&error) => {
                stuck_at.store(count, Relaxed);
                moved
            }
            result => moved.and(result),
        }
    }
}

async fn move_all(bus: &Shared, member: &Member, lane: Lane, queue: &str) -> Result<()> {
    let sweep = Sweep::new(bus);
    let moving = async {
        sweep.check_writable().await?;
        if lane != Lane::Retry {
            sweep.lock(member.queues.of(Lane::Main)).await?;
        }
        move_pages(bus, &sweep, lane, queue, |item| destination(member, lane, item)).await
    };
    let moved = moving.await;
    sweep.close().await;
    moved
}

async fn move_pages(
    bus: &Shared,
    sweep: &Sweep<'_>,
    lane: Lane,
    queue: &str,
    copy: impl Fn(&Item) -> Envelope,
) -> Result<()> {
    let count = length_if_present(&sweep.link, queue).await?.unwrap_or(0);
    let mut pages = sweep.pages(lane, queue, count).await?;
    while pages.remaining > 0 && !bus.stop.is_cancelled() {
        let page = pages.next().await?;
        pages.replace(page.iter().map(|item| (item.tag, copy(item))).collect()).await?;
    }
    pages.finish().await
}

fn destination(member: &Member, lane: Lane, item: &Item) -> Envelope {
    let to = |lane, headers| {
        let properties = wire::copy(&item.properties, headers);
        Envelope::to_queue(member.queues.of(lane), item.body.clone(), properties)
    };
    if lane != Lane::Unreadable {
        return to(lane, wire::headers(&item.properties));
    }
    let (message, headers) = letter::read(&member.subscription, item);
    // Since it can be read after all, it was only handed back too often, as when restarts meet an alarm.
    if wire::death_reason(&item.properties).as_deref() == Some("delivery_limit") {
        return to(Lane::Suspect, envelope::copy_old(&message, message.failures()));
    }
    to(Lane::Dead, headers)
}

/// Routes format 1's parked retries again. Those that still have no queue are parked again.
async fn unpark(bus: &Shared) -> Result<()> {
    if !bus.has_seen_format_1().await?
        || length_if_present(&bus.consuming, delay::PARKED).await?.unwrap_or(0) == 0
    {
        return Ok(());
    }
    let sweep = Sweep::new(bus);
    let to_exit = |item: &Item| {
        Envelope::new(delay::EXIT, &item.key, item.body.clone(), (*item.properties).clone())
    };
    let moving = async {
        sweep.check_writable().await?;
        move_pages(bus, &sweep, Lane::Retry, delay::PARKED, to_exit).await
    };
    let moved = moving.await;
    sweep.close().await;
    moved
}
