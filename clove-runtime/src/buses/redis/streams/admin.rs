//! The dead-letter stream, and the counts.

use std::time::SystemTime;

use futures_util::future::try_join_all;
use redis::{Value, cmd};

use super::Shared;
use super::entry::{self, Fields, Layout, write_fields};
use super::id::EntryId;
use super::keys::{self, Keys};
use crate::adapter::{Counts, Decide, Fate, Subscription, next_page_size};
use crate::buses::redis::fault::Fault;
use crate::buses::redis::link::{Script, script};
use crate::{DeadLetter, Result};

static COUNT: Script = script!("scripts/count.lua");
static PURGE: Script = script!("scripts/precedes.lua", "scripts/letters.lua", "scripts/purge.lua");
static REDRIVE: Script =
    script!("scripts/precedes.lua", "scripts/letters.lua", "scripts/redrive.lua");

impl Shared {
    pub(super) async fn count(&self, subscription: &Subscription) -> Result<Counts> {
        let mut counts = self.count_messages(subscription).await?;
        counts.dead = self.count_dead(subscription).await?;
        Ok(counts)
    }

    /// All but the dead letters. It writes nothing.
    pub(super) async fn count_messages(&self, subscription: &Subscription) -> Result<Counts> {
        let Keys { stream, retry, delayed, .. } =
            Keys::new(&self.options.prefix, subscription.channel, subscription.name);
        let keys = [stream, retry, delayed];
        let found = self.link.run(&COUNT, 3, |it| it.arg(&keys).arg(subscription.name)).await?;
        let Some((backlog, pending, delayed)) = found else { return Ok(Counts::absent()) };
        Ok(Counts { backlog, pending, delayed, ..Counts::default() })
    }

    pub(super) async fn visit(
        &self,
        subscriptions: &[Subscription],
        decide: Decide<'_>,
    ) -> Result<bool> {
        let Some(dead) = self.options.dead_stream() else { return Ok(false) };
        let dead = &*dead;
        let tally = &keys::tally(dead);
        let newest = cmd("XREVRANGE").arg(dead).arg("+").arg("-").arg("COUNT").arg(1).clone();
        let Some((last, _)) = self.link.query::<Vec<(EntryId, Value)>>(&newest).await?.pop() else {
            return Ok(true);
        };
        let owner = |it: &Subscription| {
            let layout = Layout { subscription: *it, body_field: self.options.body_field.clone() };
            (layout, Keys::new(&self.options.prefix, it.channel, it.name))
        };
        let owners: Vec<_> = subscriptions.iter().map(owner).collect();

        let (mut after, mut page_size, mut stopped) =
            (EntryId::default(), next_page_size(0, 0), false);
        while after < last && !stopped {
            let range = cmd("XRANGE")
                .arg(dead)
                .arg(format!("({after}"))
                .arg(last)
                .arg("COUNT")
                .arg(page_size)
                .clone();
            let page: Vec<(EntryId, Vec<Value>)> = self.link.query(&range).await?;
            after = page.last().map_or(last, |(id, _)| *id);
            let (mut redrives, mut purges, mut largest) = (Vec::new(), Vec::new(), 1);
            for (id, values) in page {
                let mut fields = entry::pairs(values);
                largest =
                    largest.max(fields.iter().map(|(name, value)| name.len() + value.len()).sum());
                let Some([reason, failures, channel, name]) = take_verdict(&mut fields) else {
                    continue;
                };
                let is_owner = |(it, _): &&(Layout, Keys)| {
                    it.subscription.channel == channel && it.subscription.name == name
                };
                let Some((layout, keys)) = owners.iter().find(is_owner) else { continue };
                let message = layout.message(&fields, &id.to_string(), true);
                let dead_at = id.time().unwrap_or(SystemTime::UNIX_EPOCH);
                let letter = DeadLetter::new(
                    id.to_string(),
                    &message,
                    &reason,
                    failures.parse().unwrap_or(0),
                    dead_at,
                );
                match decide(&layout.subscription, letter) {
                    Fate::Keep => {}
                    Fate::Redrive => redrives.push(self.redrive(
                        [dead, tally],
                        id,
                        keys,
                        layout.redrive_fields(fields, id, &message),
                    )),
                    Fate::Purge => purges.push(id),
                    Fate::Stop => {
                        stopped = true;
                        break;
                    }
                }
            }
            try_join_all(redrives).await?;
            if !purges.is_empty() {
                self.purge([dead, tally], &purges).await?;
            }
            page_size = next_page_size(page_size, largest);
        }
        Ok(true)
    }

    /// `letters` is the dead-letter stream and its tally.
    async fn redrive(
        &self,
        letters: [&str; 2],
        id: EntryId,
        keys: &Keys,
        fields: Fields,
    ) -> Result<(), Fault> {
        if !self.link.is_sharded() {
            let moved = self.link.run(&REDRIVE, 3, |command| {
                write_fields(command.arg(&letters).arg(&keys.retry).arg(id), &fields)
            });
            match moved.await {
                Err(fault) if fault.is_cross_slot() => {}
                moved => return moved,
            }
        }
        self.link.query::<()>(write_fields(cmd("XADD").arg(&keys.retry).arg("*"), &fields)).await?;
        self.purge(letters, &[id]).await
    }

    async fn purge(&self, letters: [&str; 2], ids: &[EntryId]) -> Result<(), Fault> {
        self.link.run(&PURGE, 2, |command| command.arg(&letters).arg(ids)).await
    }
}

/// Removes the last four fields, if they are a dead letter's. The original may have had the same names.
fn take_verdict(fields: &mut Fields) -> Option<[String; 4]> {
    let verdict: [_; 4] = fields.split_off(fields.len().checked_sub(4)?).try_into().ok()?;
    let is_verdict = verdict.iter().map(|(name, _)| name).eq(&entry::VERDICT);
    is_verdict.then(|| verdict.map(|(_, value)| String::from_utf8_lossy(&value).into_owned()))
}
