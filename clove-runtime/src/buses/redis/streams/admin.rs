//! The dead-letter stream, and the counts.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::try_join_all;
use redis::{Cmd, Value, cmd};

use super::entry::{self, Fields, Layout, as_arguments};
use super::id::EntryId;
use super::keys::{self, Keys};
use super::{Shared, tally};
use crate::adapter::{Admin, BoxFuture, Counts, Cursor, Subscription};
use crate::buses::redis::error::ErrorCode;
use crate::buses::redis::link::Link;
use crate::buses::redis::script::{Script, script};
use crate::{BrokerError, DeadLetter, Result};

static COUNT: Script = script!("scripts/common.lua", "scripts/count.lua");
static PURGE: Script = script!(
    "scripts/common.lua",
    "scripts/letters.lua",
    "scripts/purge.lua"
);
static REDRIVE: Script = script!(
    "scripts/common.lua",
    "scripts/letters.lua",
    "scripts/redrive.lua"
);

pub(super) struct StreamAdmin(pub(super) Arc<Shared>);

impl StreamAdmin {
    /// All but the dead letters. It writes nothing.
    async fn count_messages(&self, subscription: &Subscription) -> Result<Counts> {
        let keys = Keys::new(
            &self.0.options.prefix,
            subscription.channel,
            subscription.name,
        );
        let keys = keys.streams_and(&keys.delayed);
        let counting = self.0.link.run(&COUNT, &keys, subscription.name);
        let Some(found) = counting.await? else {
            return Ok(Counts::absent());
        };
        let mut counts = Counts::default();
        (counts.backlog, counts.pending, counts.delayed) = found;
        Ok(counts)
    }
}

impl Admin for StreamAdmin {
    fn counts<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<Counts>> {
        Box::pin(async {
            let mut counts = self.count_messages(subscription).await?;
            if let Some(dead) = self.0.options.dead_stream() {
                counts.dead = tally::count(&self.0.link, &dead, subscription).await?;
            }
            Ok(counts)
        })
    }

    fn dead_letters<'a>(
        &'a self,
        subscriptions: &'a [Subscription],
    ) -> BoxFuture<'a, Result<Vec<Box<dyn Cursor + 'a>>>> {
        Box::pin(async move {
            let Shared { link, options, .. } = &*self.0;
            let Some(dead) = options.dead_stream() else {
                return Ok(Vec::new());
            };
            let mut command = cmd("XREVRANGE");
            command.arg(&*dead).arg("+").arg("-").arg("COUNT").arg(1);
            let newest: Vec<(EntryId, Value)> = link.query(&command).await?;
            let owners = subscriptions.iter().map(|subscription| Owner {
                layout: Layout::new(subscription, &options.body_field),
                keys: Keys::new(&options.prefix, subscription.channel, subscription.name),
            });
            let cursor = Letters {
                link,
                tally: keys::tally(&dead),
                dead: dead.into_owned(),
                owners: owners.collect(),
                after: EntryId::default(),
                last: newest.first().map(|(id, _)| *id).unwrap_or_default(),
                page: Vec::new(),
            };
            Ok(vec![Box::new(cursor) as Box<dyn Cursor>])
        })
    }

    fn set_paused<'a>(
        &'a self,
        subscription: &'a Subscription,
        is_paused: bool,
    ) -> BoxFuture<'a, Result<()>> {
        let keys = Keys::new(
            &self.0.options.prefix,
            subscription.channel,
            subscription.name,
        );
        // A sorted set, since a user of Clove may have no right to other types.
        let mut command = Cmd::new();
        if is_paused {
            command.arg("ZADD").arg(keys.paused).arg(0).arg("paused");
        } else {
            command.arg("ZREM").arg(keys.paused).arg("paused");
        }
        Box::pin(async move { Ok(self.0.link.query(&command).await?) })
    }

    fn inspect<'a>(&'a self, subscription: &'a Subscription) -> BoxFuture<'a, Result<()>> {
        // Counting reads each of the subscription's keys.
        Box::pin(async { self.count_messages(subscription).await.map(drop) })
    }
}

/// A pass over the dead-letter stream, which every subscription shares.
struct Letters<'a> {
    link: &'a Link,
    dead: String,
    tally: String,
    owners: Vec<Owner>,
    after: EntryId,
    /// The newest letter when the pass began. One that is redriven and dies again is not seen twice.
    last: EntryId,
    page: Vec<Stored>,
}

/// A subscription whose letters are wanted.
struct Owner {
    layout: Layout,
    keys: Keys,
}

struct Stored {
    id: EntryId,
    /// A position in `owners`.
    owner: usize,
    /// Without the verdict.
    fields: Fields,
}

impl Letters<'_> {
    /// Adds the entry to the page, if it is a letter of one of the owners.
    fn read(&mut self, id: EntryId, mut fields: Fields) -> Option<(Subscription, DeadLetter)> {
        let [reason, failures, channel, name] = entry::take_verdict(&mut fields)?;
        let owner = self.owners.iter().position(|Owner { layout, .. }| {
            layout.subscription.channel == channel && layout.subscription.name == name
        })?;
        let layout = &self.owners[owner].layout;
        let message = layout.message(&fields, &id.to_string(), true);
        let failures = failures.parse().unwrap_or(0);
        let dead_at = id.time().unwrap_or(SystemTime::UNIX_EPOCH);
        let letter = DeadLetter::new(id.to_string(), &message, &reason, failures, dead_at);
        self.page.push(Stored { id, owner, fields });
        Some((layout.subscription, letter))
    }

    async fn redrive_one(&self, letter: &Stored) -> Result<(), BrokerError> {
        let Owner { layout, keys } = &self.owners[letter.owner];
        let fields = layout.redrive_fields(&letter.fields, letter.id);
        let fields = as_arguments(&fields);
        if !self.link.is_sharded() {
            let keys = [&*self.dead, &self.tally, &keys.retry];
            match self.link.run(&REDRIVE, &keys, (letter.id, &fields)).await {
                Err(error) if error.is_cross_slot() => {}
                moved => return moved,
            }
        }
        self.link
            .query::<()>(cmd("XADD").arg(&keys.retry).arg("*").arg(fields))
            .await?;
        self.remove(&[letter.id]).await
    }

    async fn remove(&self, ids: &[EntryId]) -> Result<(), BrokerError> {
        self.link.run(&PURGE, &[&self.dead, &self.tally], ids).await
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
            // A whole range may be other subscriptions' letters, and an empty page means the end.
            while letters.is_empty() && self.after < self.last {
                let mut command = cmd("XRANGE");
                command
                    .arg(&self.dead)
                    .arg(format!("({}", self.after))
                    .arg(self.last);
                let entries: Vec<(EntryId, Vec<Value>)> =
                    self.link.query(command.arg("COUNT").arg(limit)).await?;
                self.after = entries.last().map_or(self.last, |(id, _)| *id);
                for (id, values) in entries {
                    letters.extend(self.read(id, entry::pairs(values)));
                }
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
        let ids: Vec<_> = positions.iter().map(|&at| self.page[at].id).collect();
        Box::pin(async move { Ok(self.remove(&ids).await?) })
    }
}
