//! The dead-letter queues, and the counts.
//!
//! RabbitMQ shows a message only by delivering it. Those that are kept stay unacked until the visit
//! ends, and then go back, in no promised order.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::FieldTable;
use tokio::time::{Instant, sleep};

use super::copier::{Copier, Copy};
use super::flow::{Flow, Receipt, tracker};
use super::link::Link;
use super::topology::{Lane, Queues, quorum_queue};
use super::{Shared, wire};
use crate::Result;
use crate::adapter::{Counts, Decide, Fate, Subscription, next_page_size};
use crate::buses::shared::envelope;

/// `None` if the queue does not exist.
pub(super) async fn length(link: &Link, queue: &str) -> Result<Option<u32>> {
    match link.ask(quorum_queue(&link.channel().await?, queue, None)).await {
        Err(error) if error.to_string().contains("NOT_FOUND") => Ok(None),
        length => length.map(Some),
    }
}

pub(super) async fn count(bus: &Shared, subscription: &Subscription) -> Result<Counts> {
    let queues = Queues::new(&bus.options, subscription);
    let lengths = [Lane::Main, Lane::Retry, Lane::Suspect, Lane::Dead]
        .map(|lane| length(&bus.consuming, queues.of(lane)));
    let lengths: Vec<_> = try_join_all(lengths)
        .await?
        .into_iter()
        .map(|length| length.map_or(0, u64::from))
        .collect();
    let mut counts = Counts::default();
    (counts.backlog, counts.dead) = (Some(lengths[..3].iter().sum()), Some(lengths[3]));
    Ok(counts)
}

pub(super) async fn visit(
    bus: &Shared,
    subscriptions: &[Subscription],
    decide: Decide<'_>,
) -> Result<()> {
    let mut plan = Vec::new();
    for subscription in subscriptions {
        let queues = Queues::new(&bus.options, subscription);
        let count = length(&bus.consuming, queues.of(Lane::Dead)).await?.unwrap_or(0);
        plan.push((count, subscription, queues));
    }
    for (count, subscription, queues) in plan.into_iter().filter(|(count, ..)| *count > 0) {
        let flows = tracker();
        let flow =
            Flow::new(bus.consuming.channel().await?, Lane::Dead, queues.of(Lane::Dead), &flows);
        let visit = Visit { bus, subscription, queues, flow, copier: Copier::default() };
        let goes_on = visit.run(count as usize, &mut *decide).await?;
        visit.put_back().await?;
        flows.wait().await;
        if !goes_on {
            break;
        }
    }
    Ok(())
}

struct Visit<'a> {
    bus: &'a Shared,
    subscription: &'a Subscription,
    queues: Queues,
    flow: Arc<Flow>,
    copier: Copier,
}

impl Visit<'_> {
    /// Returns `false` if it was told to stop.
    async fn run(&self, mut remaining: usize, decide: Decide<'_>) -> Result<bool> {
        let (mut page_size, mut goes_on) = (next_page_size(0, 0), true);
        while remaining > 0 && goes_on {
            let page = self.page(page_size.min(remaining)).await?;
            remaining = if page.is_empty() { 0 } else { remaining.saturating_sub(page.len()) };
            page_size = next_page_size(
                page_size,
                page.iter().map(|sent| sent.data.len()).max().unwrap_or(0),
            );
            let (mut redrives, mut finished) = (Vec::new(), Vec::new());
            for sent in page {
                let Receipt { tag, properties, .. } =
                    self.flow.receipt(sent.delivery_tag, sent.properties);
                let (message, headers) = wire::incoming(
                    self.subscription,
                    self.subscription.channel,
                    sent.data,
                    &properties,
                );
                let (letter, message) = envelope::dead_letter(message, headers);
                match decide(self.subscription, letter) {
                    Fate::Keep => continue,
                    Fate::Purge => {}
                    Fate::Redrive => {
                        let (key, body) =
                            (self.queues.of(Lane::Retry).to_owned(), message.body().clone());
                        let properties = wire::copy(&properties, envelope::copy_old(&message, 0));
                        redrives.push(self.copier.write(
                            &self.bus.publishing,
                            Copy { exchange: String::new(), key, body, properties },
                        ));
                    }
                    Fate::Stop => {
                        goes_on = false;
                        break;
                    }
                }
                finished.push(tag);
            }
            try_join_all(redrives).await?;
            self.bus.consuming.ask(self.flow.settle(finished, false)).await?;
        }
        Ok(goes_on)
    }

    /// Returns the letters that were kept, and waits a little for the queue to show them again.
    async fn put_back(self) -> Result<()> {
        let (link, flow, began) = (&self.bus.consuming, &self.flow, Instant::now());
        let (kept, length) =
            (flow.unsettled_tags(), || link.ask(quorum_queue(&flow.channel, &flow.queue, None)));
        let expected = length().await? as usize + kept.len();
        link.ask(flow.settle(kept, true)).await?;
        while (length().await? as usize) < expected && began.elapsed() < self.bus.options.timeout {
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    /// Each page has a consumer of its own, whose prefetch is the page's size.
    async fn page(&self, size: usize) -> Result<Vec<Delivery>> {
        let (link, channel, queue) =
            (&self.bus.consuming, &self.flow.channel, self.queues.of(Lane::Dead));
        // Someone else may be visiting too.
        let size = size.min(link.ask(quorum_queue(channel, queue, None)).await? as usize);
        if size == 0 {
            return Ok(Vec::new());
        }
        link.ask(async {
            channel.basic_qos(size as u16, BasicQosOptions::default()).await?;
            let mut consumer = channel
                .basic_consume(
                    queue.into(),
                    "".into(),
                    BasicConsumeOptions::default(),
                    FieldTable::default(),
                )
                .await?;
            let page = consumer.by_ref().take(size).try_collect().await?;
            channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await.map(|()| page)
        })
        .await
    }
}
