//! The dead-letter stream, the counts, and the check of what the server has.

use futures_util::future::try_join_all;

use super::names::{BODY_STREAM, DEAD_STREAM, LANES, Lane, Names, RETRY_STREAM};
use super::store::{Body, Stored};
use super::{Shared, wire};
use crate::adapter::{Counts, Decide, Fate, Subscription};
use crate::buses::shared::envelope;
use crate::{Message, Result};

/// Replies share the consumers' connection, which the server cuts off if too much waits for it. A
/// letter's size is unknown until it comes, so a page allows for the largest.
const PAGE_BYTES: usize = 16 * 1024 * 1024;

pub(super) async fn inspect(bus: &Shared, subscription: &Subscription) -> Result<()> {
    let names = Names::new(&bus.options, subscription);
    for own in bus.existing_own_streams().await? {
        bus.check_stream(&own)?;
    }
    if let Some(stream) = bus.existing_stream(&names.filter).await? {
        bus.check_stream(&stream)?;
        bus.existing_consumer(stream.name(), &names, Lane::Main).await?;
    }
    for lane in &LANES[1..] {
        bus.existing_consumer(RETRY_STREAM, &names, *lane).await?;
    }
    Ok(())
}

pub(super) async fn count(bus: &Shared, subscription: &Subscription) -> Result<Counts> {
    let (names, mut lanes) = (Names::new(&bus.options, subscription), [(0, 0); 4]);
    for lane in LANES {
        let stream = if lane == Lane::Main {
            bus.find_stream(&names.filter).await?
        } else {
            Some(RETRY_STREAM.to_owned())
        };
        if let Some(stream) = stream
            && let Some(info) = bus.consumer_info(&stream, &names.consumer(lane)).await?
        {
            lanes[lane as usize] = (info.num_pending, info.num_ack_pending);
        } else if lane == Lane::Main {
            return Ok(Counts::absent());
        }
    }
    let [main, due, delayed, suspect] = lanes;
    let dead = bus.stream_info(DEAD_STREAM, Some(&names.dead())).await?;
    let mut counts = Counts::default();
    (counts.backlog, counts.pending) =
        (Some(main.0 + due.0 + suspect.0), Some(main.1 + due.1 + suspect.1));
    (counts.delayed, counts.dead) = (
        Some(delayed.0 + delayed.1),
        Some(dead.map_or(0, |info| info.state.subjects.values().sum())),
    );
    Ok(counts)
}

pub(super) async fn visit(
    bus: &Shared,
    subscriptions: &[Subscription],
    decide: Decide<'_>,
) -> Result<()> {
    let Some(last) = bus.stream_info(DEAD_STREAM, None).await?.map(|info| info.state.last_seq)
    else {
        return Ok(());
    };
    let page_size = (PAGE_BYTES / bus.api.client.max_payload().max(1)).clamp(1, 500);
    for subscription in subscriptions {
        let names = Names::new(&bus.options, subscription);
        let mut next = 1;
        let mut stopped = false;
        loop {
            let page = page(bus, &names.dead(), next, page_size, last).await?;
            let Some(end) = page.last() else { break };
            next = end.sequence + 1;
            let mut changes = Vec::new();
            for stored in page {
                let (headers, _) = wire::decode_raw(&stored.header_block);
                let body = bus.body_of(&headers, stored.body).await?;
                let (letter, message) =
                    envelope::dead_letter(Message::new(subscription, body.bytes.clone()), headers);
                let unique = format!("redrive/{}/{}", stored.sequence, stored.time);
                match decide(subscription, letter) {
                    Fate::Keep => {}
                    Fate::Stop => stopped = true,
                    fate => changes.push(remove(
                        bus,
                        &names,
                        stored.sequence,
                        body,
                        (fate == Fate::Redrive).then_some((message, unique)),
                    )),
                }
                if stopped {
                    break;
                }
            }
            try_join_all(changes).await?;
            if stopped {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Asks for the next letter from each of several sequences at once. It needs no consumer.
async fn page(
    bus: &Shared,
    subject: &str,
    from: u64,
    size: usize,
    last: u64,
) -> Result<Vec<Stored>> {
    let lookups =
        (from..=last).take(size).map(|sequence| bus.stored(DEAD_STREAM, sequence, Some(subject)));
    let mut page: Vec<_> = try_join_all(lookups)
        .await?
        .into_iter()
        .flatten()
        .filter(|it| it.sequence <= last)
        .collect();
    page.dedup_by_key(|stored| stored.sequence);
    Ok(page)
}

async fn remove(
    bus: &Shared,
    names: &Names,
    sequence: u64,
    body: Body,
    redrive: Option<(Message, String)>,
) -> Result<()> {
    if let Some((message, unique)) = redrive {
        bus.write_copy(&names.subject(Lane::Retry), envelope::copy_old(&message, 0), body, &unique)
            .await?;
        return bus.delete(DEAD_STREAM, sequence).await;
    }
    bus.delete(DEAD_STREAM, sequence).await?;
    match body.kept_at {
        Some(sequence) => bus.delete(BODY_STREAM, sequence).await,
        None => Ok(()),
    }
}
