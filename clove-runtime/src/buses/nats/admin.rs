//! The dead-letter stream, the counts, and the check of what the server has.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::api::Api;
use super::consumers::{ConsumerInfo, Consumers};
use super::names::{BODY_STREAM, DEAD_STREAM, LANES, Lane, Names, RETRY_STREAM, STATE_STREAM};
use super::store::{self, Body, Stored};
use super::streams::{StreamInfo, Streams};
use super::{settings, state, wire};
use crate::adapter::{Admin, BoxFuture, Counts, Cursor, Subscription};
use crate::buses::shared::envelope;
use crate::{DeadLetter, Message, Result};

/// The server cuts off a connection if too much waits for it. A letter's size is unknown until it
/// comes, so a page allows for the largest.
const PAGE_BYTES: usize = 16 * 1024 * 1024;

pub(super) struct JetStreamAdmin(pub(super) Arc<Streams>);

impl Admin for JetStreamAdmin {
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>> {
        Box::pin(async {
            let api = self.0.api();
            let names = Names::new(self.0.options(), subscription);
            let Some(main_stream) = self.0.find(&names.filter).await? else {
                return Ok(Counts::absent());
            };
            let mut counts = Counts::default();
            for lane in LANES {
                let stream = if lane == Lane::Main {
                    &main_stream
                } else {
                    RETRY_STREAM
                };
                match ConsumerInfo::fetch(api, stream, &names.consumer(lane)).await? {
                    None if lane == Lane::Main => return Ok(Counts::absent()),
                    None => {}
                    Some(info) if lane == Lane::Delayed => {
                        counts.delayed = Some(info.num_pending + info.num_ack_pending);
                    }
                    Some(info) => {
                        *counts.backlog.get_or_insert(0) += info.num_pending;
                        *counts.pending.get_or_insert(0) += info.num_ack_pending;
                    }
                }
            }
            let dead = StreamInfo::fetch_counting(api, DEAD_STREAM, &names.dead()).await?;
            counts.delayed.get_or_insert(0);
            counts.dead = Some(dead.map_or(0, |info| info.state.subjects.values().sum()));
            Ok(counts)
        })
    }

    fn dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
    ) -> BoxFuture<'a, Result<Vec<Box<dyn Cursor + 'a>>>> {
        Box::pin(async {
            let api = self.0.api();
            let stream = StreamInfo::fetch(api, DEAD_STREAM).await?;
            let last = stream.map_or(0, |stream| stream.state.last_seq);
            let cursors = subscriptions.iter().map(|subscription| {
                let names = Names::new(self.0.options(), subscription);
                Box::new(Letters {
                    api,
                    subscription,
                    names,
                    next: 1,
                    last,
                    page: Vec::new(),
                }) as _
            });
            Ok(cursors.collect())
        })
    }

    fn set_paused<'a>(
        &'a self,
        subscription: &'a Subscription,
        is_paused: bool,
    ) -> BoxFuture<'a, Result<()>> {
        let names = Names::new(self.0.options(), subscription);
        Box::pin(async move { state::set_paused(&self.0, &names, is_paused).await })
    }

    fn inspect<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            let names = Names::new(self.0.options(), subscription);
            let consumers = Consumers::new(&self.0, &names);
            self.0.check_own().await?;
            if subscription.exclusive {
                self.0.existing_named(STATE_STREAM).await?;
            }
            if let Some(stream) = self.0.existing(&names.filter).await? {
                settings::check_stream(&stream, self.0.options())?;
                consumers.existing(stream.name(), Lane::Main).await?;
            }
            for lane in &LANES[1..] {
                consumers.existing(RETRY_STREAM, *lane).await?;
            }
            Ok(())
        })
    }
}

/// One subscription's dead letters. They are read by sequence, which needs no consumer.
struct Letters<'a> {
    api: &'a Api,
    subscription: &'a Subscription,
    names: Names,
    next: u64,
    last: u64,
    page: Vec<Letter>,
}

struct Letter {
    sequence: u64,
    /// The same for every attempt to redrive this letter.
    redrive_id: String,
    message: Message,
    body: Body,
}

impl Letters<'_> {
    /// Requests the next letter from each of several sequences at once.
    async fn fetch(&self, limit: usize) -> Result<Vec<Stored>> {
        let limit = limit
            .min(PAGE_BYTES / self.api.client().max_payload().max(1))
            .max(1);
        let subject = self.names.dead();
        let lookups = (self.next..=self.last)
            .take(limit)
            .map(|sequence| store::get(self.api, DEAD_STREAM, sequence, Some(&subject)));
        let mut page: Vec<_> = try_join_all(lookups).await?.into_iter().flatten().collect();
        page.retain(|stored| stored.sequence <= self.last);
        page.dedup_by_key(|stored| stored.sequence);
        Ok(page)
    }

    async fn redrive_one(&self, letter: &Letter) -> Result<()> {
        let subject = self.names.subject(Lane::Retry);
        let headers = envelope::copy(&letter.message, letter.message.headers());
        store::copy(
            self.api,
            &subject,
            headers,
            &letter.body,
            &letter.redrive_id,
        )
        .await?;
        store::delete(self.api, DEAD_STREAM, letter.sequence).await
    }

    async fn purge_one(&self, letter: &Letter) -> Result<()> {
        store::delete(self.api, DEAD_STREAM, letter.sequence).await?;
        if let Some(sequence) = letter.body.kept_at {
            store::delete(self.api, BODY_STREAM, sequence).await?;
        }
        Ok(())
    }
}

impl Cursor for Letters<'_> {
    fn next_page(
        &mut self,
        limit: usize,
    ) -> BoxFuture<'_, Result<Vec<(Subscription, DeadLetter)>>> {
        Box::pin(async move {
            self.page.clear();
            let mut letters = Vec::new();
            for Stored {
                sequence,
                time,
                header_block,
                body,
                ..
            } in self.fetch(limit).await?
            {
                let (headers, _) = wire::decode_raw(&header_block);
                let body = Body::of_copy(self.api, &headers, body).await?;
                let message = Message::new(self.subscription, body.bytes.clone());
                let (letter, message) = envelope::dead_letter(message, headers);
                letters.push((*self.subscription, letter));
                let redrive_id = format!("redrive/{sequence}/{time}");
                self.page.push(Letter {
                    sequence,
                    redrive_id,
                    message,
                    body,
                });
                self.next = sequence + 1;
            }
            Ok(letters)
        })
    }

    fn redrive<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            try_join_all(positions.iter().map(|&at| self.redrive_one(&self.page[at]))).await?;
            Ok(())
        })
    }

    fn purge<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            try_join_all(positions.iter().map(|&at| self.purge_one(&self.page[at]))).await?;
            Ok(())
        })
    }
}
