//! Lists, redrives and purges dead letters.

use std::collections::HashSet;
use std::time::SystemTime;

use super::boot::Connected;
use super::selection::selects;
use super::{App, Member, Shared};
use crate::adapter::Subscription;
use crate::adapter::paging::{self, Action};
use crate::{Bus, DeadLetter, Result, Retries};

impl<C> App<C> {
    /// The dead letters of this application's consumers, and of no others.
    pub fn dead_letters(&self) -> DeadLetters<'_> {
        DeadLetters {
            app: &self.shared,
            bus: None,
            consumer: None,
            reason: None,
            since: None,
            until: None,
            limit: None,
            ids: None,
            progress: None,
        }
    }
}

type Inspect<'a> = dyn FnMut(&DeadLetter) + Send + 'a;

/// A choice of dead letters: all of them, until filters narrow it.
///
/// Each action streams them, oldest first if the broker keeps an order, and covers only those that were dead
/// when it began.
#[must_use]
pub struct DeadLetters<'a> {
    app: &'a Shared,
    bus: Option<String>,
    consumer: Option<String>,
    reason: Option<String>,
    since: Option<SystemTime>,
    until: Option<SystemTime>,
    limit: Option<u64>,
    ids: Option<HashSet<String>>,
    progress: Option<Box<Inspect<'a>>>,
}

impl<'a> DeadLetters<'a> {
    /// Those on this bus.
    pub fn bus(mut self, name: impl Into<String>) -> Self {
        self.bus = Some(name.into());
        self
    }

    /// Those of the consumer with this display name, or of the consumers in this folder.
    pub fn consumer(mut self, name: impl Into<String>) -> Self {
        self.consumer = Some(name.into());
        self
    }

    /// Those whose reason contains `text`.
    pub fn reason(mut self, text: impl Into<String>) -> Self {
        self.reason = Some(text.into());
        self
    }

    /// Those rejected at or after `time`.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.since = Some(time);
        self
    }

    /// Those rejected before `time`.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.until = Some(time);
        self
    }

    /// Those whose own id, or whose message's id, is one of these.
    pub fn ids(mut self, ids: impl IntoIterator<Item: Into<String>>) -> Self {
        self.ids
            .get_or_insert_default()
            .extend(ids.into_iter().map(Into::into));
        self
    }

    /// At most this many.
    pub fn limit(mut self, count: u64) -> Self {
        self.limit = Some(count);
        self
    }

    /// Calls `each` with every letter that an action is about to take, before its payload is decoded.
    pub fn inspect(mut self, each: impl FnMut(&DeadLetter) + Send + 'a) -> Self {
        self.progress = Some(Box::new(each));
        self
    }

    /// Collects them. [`for_each`](Self::for_each) does not hold them all at once.
    pub async fn list(self) -> Result<Vec<DeadLetter>> {
        let mut letters = Vec::new();
        self.for_each(|letter| letters.push(letter)).await?;
        Ok(letters)
    }

    /// Calls `each` with every one, and returns how many there were.
    pub async fn for_each(self, mut each: impl FnMut(DeadLetter) + Send) -> Result<u64> {
        let mut decoded = |letter: DeadLetter, member: &Member| {
            each(DeadLetter {
                payload: member.bus.format.view(&letter.body),
                ..letter
            });
        };
        self.visit(Action::Keep, &mut decoded).await
    }

    /// Counts them.
    pub async fn count(self) -> Result<u64> {
        self.visit(Action::Keep, &mut |_, _| {}).await
    }

    /// Delivers each again, only to the subscription that rejected it, with its id and a fresh budget
    /// of attempts. Returns how many. If it is cut short, each letter is still dead or has been sent.
    pub async fn redrive(self) -> Result<u64> {
        self.visit(Action::Redrive, &mut |_, _| {}).await
    }

    /// Deletes them, and returns how many.
    pub async fn purge(self) -> Result<u64> {
        self.visit(Action::Purge, &mut |_, _| {}).await
    }

    fn members(&self) -> Result<Vec<&'a Member>> {
        if let Some(name) = self
            .bus
            .as_ref()
            .filter(|name| self.app.boot.connected(name).is_none())
        {
            return Err(self.app.no_such_bus(name).into());
        }
        let wanted = |Member { consumer, .. }: &&Member| {
            self.bus
                .as_ref()
                .is_none_or(|bus| bus == consumer.labels.bus)
                && self
                    .consumer
                    .as_ref()
                    .is_none_or(|name| selects(name, consumer.labels.name))
        };
        let members: Vec<_> = self.app.members.iter().filter(wanted).collect();
        match &self.consumer {
            Some(name) if members.is_empty() => Err(self.app.no_such_consumer(name).into()),
            _ => Ok(members),
        }
    }

    fn matches(&self, letter: &DeadLetter) -> bool {
        let has_id = |ids: &HashSet<String>| {
            letter
                .message_id
                .iter()
                .chain([&letter.id])
                .any(|id| ids.contains(id))
        };
        self.reason
            .as_ref()
            .is_none_or(|text| letter.reason.contains(text))
            && self.since.is_none_or(|time| letter.dead_at >= time)
            && self.until.is_none_or(|time| letter.dead_at < time)
            && self.ids.as_ref().is_none_or(has_id)
    }

    async fn visit(
        mut self,
        action: Action,
        taken: &mut (dyn FnMut(DeadLetter, &Member) + Send),
    ) -> Result<u64> {
        let members = self.members()?;
        let mut count = 0;
        for connected in &self.app.boot.buses {
            let Connected {
                name,
                location,
                bus,
            } = connected;
            let on_bus: Vec<_> = members
                .iter()
                .filter(|it| it.consumer.labels.bus == *name)
                .collect();
            // A bus that never redelivers keeps no message, dead or alive.
            if on_bus.is_empty()
                || (bus.features.admin.is_none() && bus.capabilities().retries == Retries::None)
            {
                continue;
            }
            let admin = bus.features.admin.as_deref().ok_or_else(|| {
                format!("the bus `{name}` ({location}) cannot list dead letters: its adapter has no `Admin`")
            })?;
            let subscriptions: Vec<_> = on_bus
                .iter()
                .map(|it| it.consumer.labels.subscription)
                .collect();
            let limit = self.limit.unwrap_or(u64::MAX) - count;
            let take = |subscription: &Subscription, mut letter: DeadLetter| {
                let member = on_bus
                    .iter()
                    .find(|it| it.consumer.labels.subscription.is_same(subscription));
                let Some(member) = member.filter(|_| self.matches(&letter)) else {
                    return false;
                };
                letter.bus = (*name).to_owned();
                letter.consumer = member.consumer.labels.name.to_owned();
                if let Some(progress) = &mut self.progress {
                    progress(&letter);
                }
                taken(letter, member);
                true
            };
            let passed = paging::pass(admin, &subscriptions, action, limit, take).await;
            count += passed
                .map_err(|error| error.context(format!("on the bus `{name}` ({location})")))?;
        }
        Ok(count)
    }
}
