//! One pass over dead letters. Each letter that stays is written again, at the back of its queue.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use lapin::options::BasicGetOptions;
use tokio::time::sleep;

use super::error::is_unparsable;
use super::letter;
use super::sender::Publish;
use super::sweep::{Item, Pages, Sweep};
use super::topology::Lane;
use crate::adapter::{BoxFuture, Cursor, Subscription};
use crate::buses::shared::{envelope, stable_hash};
use crate::{BrokerError, DeadLetter, Headers, Message, Result};

/// A queue that has dead letters.
pub(super) struct DeadQueue {
    pub(super) subscription: Subscription,
    pub(super) lane: Lane,
    pub(super) name: String,
    pub(super) length: u32,
    pub(super) keep_in: String,
    pub(super) redrive_to: String,
}

pub(super) struct LetterCursor<'a> {
    sweep: Sweep<'a>,
    is_writable: bool,
    unread: VecDeque<DeadQueue>,
    position: Position,
}

enum Position {
    BetweenQueues,
    /// A letter of the page is `None` once it has been redriven or purged.
    InQueue {
        queue: DeadQueue,
        pages: Pages,
        page: Vec<Option<Letter>>,
    },
    /// The queue's first message is one that the client cannot parse. Its `length` leaves that out.
    AtUnparsable(DeadQueue),
}

struct Letter {
    item: Item,
    message: Message,
    headers: Headers,
}

impl<'a> LetterCursor<'a> {
    pub(super) async fn new(sweep: Sweep<'a>, queues: Vec<DeadQueue>) -> Self {
        let is_writable = sweep.writer.check_writable().await.is_ok();
        Self {
            sweep,
            is_writable,
            unread: queues.into(),
            position: Position::BetweenQueues,
        }
    }

    /// Writes the rest of the last page again, and gives up the position.
    async fn leave_page(&mut self) -> Option<(DeadQueue, Pages)> {
        let position = std::mem::replace(&mut self.position, Position::BetweenQueues);
        let Position::InQueue { queue, pages, page } = position else {
            return None;
        };
        if self.is_writable {
            let copy = |it: Letter| (it.item.tag, it.item.copy_to(&queue.keep_in, it.headers));
            let copies = page.into_iter().flatten().map(copy).collect();
            // A letter that cannot be written again is put back when its queue is finished.
            let _ = pages.replace(&self.sweep.writer, copies).await;
        }
        Some((queue, pages))
    }

    async fn read_page(&mut self, limit: usize) -> Result<Vec<(Subscription, DeadLetter)>> {
        let mut current = self.leave_page().await;
        loop {
            let (mut queue, mut pages) = match current.take() {
                Some(current) => current,
                None => {
                    let Some(queue) = self.unread.pop_front() else {
                        return Ok(Vec::new());
                    };
                    let pages = self
                        .sweep
                        .pages(queue.lane, &queue.name, queue.length)
                        .await?;
                    (queue, pages)
                }
            };
            match pages.next(limit).await {
                Ok(items) if items.is_empty() => pages.finish().await?,
                Ok(items) => {
                    let letters = items
                        .into_iter()
                        .map(|item| read(&queue.subscription, item));
                    let (shown, page) = letters.unzip();
                    self.position = Position::InQueue { queue, pages, page };
                    return Ok(shown);
                }
                Err(error) if is_unparsable(&error) => {
                    queue.length = pages.remaining() as u32 - 1;
                    let shown = (queue.subscription, placeholder(&queue));
                    self.position = Position::AtUnparsable(queue);
                    return Ok(vec![shown]);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Such a message cannot be acked, so it is taken without an ack.
    async fn purge_unparsable(&self, queue: &DeadQueue) -> Result<()> {
        let Sweep { link, writer, .. } = &self.sweep;
        writer.check_writable().await?;
        let channel = link.channel().await?;
        let back_in_its_place = async {
            while link.length(&channel, &queue.name).await? <= queue.length {
                sleep(Duration::from_millis(5)).await;
            }
            Ok(())
        };
        link.with_timeout(back_in_its_place).await?;

        let take = channel.basic_get(queue.name.as_str().into(), BasicGetOptions { no_ack: true });
        let taken = match link.request(take).await {
            Err(error) if is_unparsable(&error) => return Ok(()),
            taken => taken?,
        };
        // Another message had moved ahead of it, and must be kept.
        if let Some(other) = taken.map(|taken| taken.delivery) {
            writer
                .store(Publish::to_queue(
                    &queue.name,
                    other.data.into(),
                    other.properties,
                ))
                .await?;
        }
        Err(BrokerError::refused("the queue changed during the purge: try again").into())
    }
}

impl Cursor for LetterCursor<'_> {
    fn next_page(
        &mut self,
        limit: usize,
    ) -> BoxFuture<'_, Result<Vec<(Subscription, DeadLetter)>>> {
        Box::pin(self.read_page(limit))
    }

    fn redrive<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            match &mut self.position {
                Position::InQueue { queue, pages, page } => {
                    let mut copies = Vec::new();
                    for Letter { item, message, .. } in take(page, positions) {
                        let headers = envelope::copy(&message, message.headers());
                        copies.push((item.tag, item.copy_to(&queue.redrive_to, headers)));
                    }
                    pages.replace(&self.sweep.writer, copies).await
                }
                Position::AtUnparsable(queue) => {
                    Err(BrokerError::invalid(placeholder(queue).reason).into())
                }
                Position::BetweenQueues => Ok(()),
            }
        })
    }

    fn purge<'a>(&'a mut self, positions: &'a [usize]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if let Position::InQueue { pages, page, .. } = &mut self.position {
                let tags = take(page, positions)
                    .iter()
                    .map(|letter| letter.item.tag)
                    .collect();
                return pages.remove(tags).await;
            }
            let position = std::mem::replace(&mut self.position, Position::BetweenQueues);
            if let Position::AtUnparsable(queue) = position {
                self.purge_unparsable(&queue).await?;
                self.unread.push_front(queue);
            }
            Ok(())
        })
    }

    fn close(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if let Some((_, pages)) = self.leave_page().await {
                pages.finish().await?;
            }
            self.sweep.close().await;
            Ok(())
        })
    }
}

/// What is shown of a letter, and what the cursor keeps of it.
fn read(subscription: &Subscription, item: Item) -> ((Subscription, DeadLetter), Option<Letter>) {
    let (message, headers) = letter::read(subscription, &item);
    let (shown, message) = envelope::dead_letter(message, headers.clone());
    (
        (*subscription, shown),
        Some(Letter {
            item,
            message,
            headers,
        }),
    )
}

fn take(page: &mut [Option<Letter>], positions: &[usize]) -> Vec<Letter> {
    positions
        .iter()
        .filter_map(|&position| page.get_mut(position)?.take())
        .collect()
}

/// Shown for a message that the client cannot parse.
fn placeholder(queue: &DeadQueue) -> DeadLetter {
    let DeadQueue { name, length, .. } = queue;
    let reason = format!(
        "The first message in {name:?} has a routing key or a property that is not UTF-8, and \
         hides {length} more: purge this letter, or move it with RabbitMQ's own tools"
    );
    let id = format!("{:016x}-{length}", stable_hash(name));
    DeadLetter::new(
        id,
        &Message::new(&queue.subscription, ""),
        &reason,
        0,
        SystemTime::now(),
    )
}
