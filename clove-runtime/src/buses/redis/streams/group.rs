//! A subscription's consumer group, which is created again at the right place if Redis loses it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{ToRedisArgs, Value};

use super::Shared;
use super::builder::Options;
use super::entry::{Layout, Receipt};
use super::id::EntryId;
use super::keys::{Keys, Lane};
use crate::BrokerError;
use crate::adapter::{Delivery, Subscription};
use crate::buses::redis::error;
use crate::buses::redis::link::Link;
use crate::buses::redis::script::{Script, script};
use crate::buses::redis::server::Connection;

static JOIN: Script = script!("scripts/common.lua", "scripts/mark.lua", "scripts/join.lua");
static SCAN: Script = script!("scripts/common.lua", "scripts/scan.lua");
static TIDY: Script = script!("scripts/common.lua", "scripts/tidy.lua");

/// The group of one name on each of a subscription's streams, as one of its consumers sees it.
pub(super) struct Group {
    bus: Arc<Shared>,
    consumer: String,
    keys: Keys,
    layout: Layout,
    position: Mutex<Position>,
}

/// What this process knows of the group's progress on the channel.
#[derive(Default)]
struct Position {
    /// The newest entry that a read here has returned.
    last_read: EntryId,
    /// The last delivered id, at the latest scan.
    delivered: EntryId,
    /// Everything up to here is finished, or held by this process. `None` while that is true of all
    /// that was delivered.
    finished: Option<EntryId>,
    /// The size of the newest entry, if it was unread at the latest scan.
    newest_unread_bytes: usize,
}

/// What a scan found.
pub(super) struct Scan {
    pub(super) has_claimable: bool,
    /// The quarantine has entries that no replica holds.
    pub(super) has_quarantined: bool,
    pub(super) is_paused: bool,
}

impl Group {
    pub(super) fn new(bus: Arc<Shared>, subscription: &Subscription) -> Self {
        Self {
            consumer: bus.new_consumer_name(subscription),
            keys: Keys::new(&bus.options.prefix, subscription.channel, subscription.name),
            layout: Layout::new(subscription, &bus.options.body_field),
            position: Mutex::default(),
            bus,
        }
    }

    pub(super) fn name(&self) -> &'static str {
        self.layout.subscription.name
    }

    /// The group's name and this consumer's, as most commands take them.
    pub(super) fn member(&self) -> (&str, &str) {
        (self.name(), &self.consumer)
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.layout.subscription.ordered
    }

    pub(super) fn keys(&self) -> &Keys {
        &self.keys
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(super) fn options(&self) -> &Options {
        &self.bus.options
    }

    pub(super) fn link(&self) -> &Link {
        &self.bus.consumer_link
    }

    pub(super) async fn connect_for_reads(&self) -> Result<Connection, BrokerError> {
        self.link().dedicated(self.options().block_timeout).await
    }

    pub(super) fn trim_soon(&self) {
        self.bus.trim_soon(&self.keys.stream);
    }

    pub(super) fn newest_unread_bytes(&self) -> usize {
        self.position.lock().newest_unread_bytes
    }

    /// The arguments of an `XREADGROUP` for the new entries of these streams.
    pub(super) fn read_arguments(
        &self,
        streams: &[&str],
        count: usize,
        block: Option<Duration>,
    ) -> impl ToRedisArgs {
        let block = block.map(|block| ("BLOCK", block.as_millis()));
        let positions = vec![">"; streams.len()];
        (
            "GROUP",
            self.member(),
            "COUNT",
            count,
            block,
            "STREAMS",
            streams,
            positions,
        )
    }

    /// Reads the reply to `XREADGROUP`, and notes how far the channel has been read.
    pub(super) fn parse_read(&self, reply: Value) -> Result<Vec<Delivery<Receipt>>, BrokerError> {
        let streams = match reply {
            Value::Map(streams) => streams,
            Value::Array(streams) => streams
                .into_iter()
                .map(error::parse)
                .collect::<Result<_, _>>()?,
            _ => Vec::new(),
        };
        let mut deliveries = Vec::new();
        for stream in streams {
            let (Value::BulkString(key), Value::Array(entries)) = stream else {
                return Err(error::unexpected_reply());
            };
            let lane = self.keys.lane_of(&key);
            deliveries.reserve(entries.len());
            for entry in entries {
                let delivery = self.layout.read(lane, entry, 1);
                deliveries.push(delivery.ok_or_else(error::unexpected_reply)?);
            }
            if let Some(last) = deliveries
                .last()
                .filter(|last| last.receipt.lane == Lane::Channel)
            {
                self.position.lock().last_read = last.receipt.id;
            }
        }
        Ok(deliveries)
    }

    pub(super) fn note_released(&self, receipts: &[Receipt]) {
        let mut position = self.position.lock();
        position.finished = before_oldest(receipts)
            .into_iter()
            .chain(position.finished)
            .min();
    }

    /// Does nothing if it exists.
    pub(super) async fn create(&self) -> Result<(), BrokerError> {
        let start = if self.options().start_at_earliest {
            "0"
        } else {
            "$"
        };
        if let Some(skipped @ 1..) = self.join_at(start, "").await? {
            tracing::warn!(
                channel = self.layout.subscription.channel,
                subscription = self.name(),
                "this new subscription starts at new messages, and skips the {skipped} that its \
                 channel has. With `start_at_earliest(true)`, new subscriptions read those too"
            );
        }
        self.scan().await?;
        Ok(())
    }

    /// Does nothing if it exists. Otherwise it starts before whatever may be unfinished.
    pub(super) async fn restore(&self, held: &[Receipt]) -> Result<(), BrokerError> {
        let Position {
            last_read,
            delivered,
            finished,
            ..
        } = *self.position.lock();
        let newest = delivered.max(last_read);
        let start = finished
            .into_iter()
            .chain(before_oldest(held))
            .fold(newest, Ord::min);
        if self
            .join_at(&start.to_string(), &newest.to_string())
            .await?
            .is_some()
        {
            tracing::warn!(
                stream = self.keys.stream,
                group = self.name(),
                "the consumer group was gone, and has been created again"
            );
            *self.position.lock() = Position::default();
        }
        Ok(())
    }

    /// If it creates the channel's group, returns how many entries that skips. See `join.lua`.
    async fn join_at(&self, start: &str, known_entry: &str) -> Result<Option<u64>, BrokerError> {
        let own = &self.layout.subscription;
        let siblings = own
            .siblings
            .iter()
            .filter(|it| it.channel == own.channel && !it.pattern);
        let siblings: Vec<_> = siblings
            .map(|it| it.name)
            .filter(|name| *name != own.name)
            .collect();
        let keys = self.keys.streams_and(&self.keys.mark);
        self.link()
            .run(&JOIN, &keys, (own.name, start, known_entry, siblings))
            .await
    }

    /// Also notes the group's progress.
    pub(super) async fn scan(&self) -> Result<Scan, BrokerError> {
        let lease = self.options().claim_idle.as_millis();
        let keys = self.keys.streams_and(&self.keys.paused);
        let (has_claimable, has_quarantined, is_paused, delivered, is_shared, oldest, bytes) = self
            .link()
            .run(&SCAN, &keys, (self.member(), lease))
            .await?;
        let mut position = self.position.lock();
        position.delivered = delivered;
        position.newest_unread_bytes = bytes;
        position.finished = None;
        if is_shared {
            position.finished = Some(Option::map_or(oldest, delivered, EntryId::previous));
        }
        Ok(Scan {
            has_claimable,
            has_quarantined,
            is_paused,
        })
    }

    /// Removes the names of consumers that are gone. See `tidy.lua`.
    pub(super) async fn tidy(&self) -> Result<(), BrokerError> {
        self.run_tidy("stay").await
    }

    /// Tidies, and removes this consumer's name too.
    pub(super) async fn leave(&self) -> Result<(), BrokerError> {
        self.run_tidy("leave").await
    }

    async fn run_tidy(&self, action: &str) -> Result<(), BrokerError> {
        let lease = self.options().claim_idle.as_millis();
        let keys = self.keys.streams_and(&self.keys.mark);
        self.link()
            .run(&TIDY, &keys, (self.member(), lease, action))
            .await
    }
}

fn before_oldest(receipts: &[Receipt]) -> Option<EntryId> {
    let on_channel = receipts
        .iter()
        .filter(|receipt| receipt.lane == Lane::Channel);
    on_channel.map(|receipt| receipt.id.previous()).min()
}
