//! Reads new entries from the channel and the retry stream.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use redis::Value;
use tokio::time::timeout;

use super::entry::Receipt;
use super::keys::Lane;
use super::source::StreamSource;
use crate::Result;
use crate::adapter::{Delivery, Inbox};
use crate::buses::redis::fault::Fault;
use crate::buses::redis::server::Connection;

const MAX_COUNT: usize = 256;
/// With a backlog, Redis prepares the next replies while this process parses one.
const MAX_READS_IN_FLIGHT: usize = 4;
/// Redis limits a read by count alone. So while large entries lie ahead, the reads in flight ask for
/// as many of those as fit in this.
const MAX_BYTES_IN_FLIGHT: usize = 32 * 1024 * 1024;
/// One huge entry must not bring a long backlog of small ones to a crawl.
const MIN_ENTRIES_IN_FLIGHT: usize = 16;
/// The least time that a reply gets, however short the block timeout is.
const MIN_PATIENCE: Duration = Duration::from_millis(500);

impl StreamSource {
    /// Runs until something fails.
    pub(super) async fn consume(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        let first = self.first_connection.lock().take();
        let connection = match first {
            Some(connection) => connection,
            None => self.bus.link.dedicated(self.bus.options.block_timeout).await?,
        };
        let address = connection.address().cloned();
        self.restore_groups(&inbox.held()).await?;
        // After a refusal, only a read that works shows that the trouble is over.
        if !self.recovery.read_was_refused.load(Ordering::Relaxed) {
            inbox.connected();
        }
        let reading = async {
            // Older entries go first, which keeps a lone consumer in order.
            self.look_for_lost_reads(inbox).await?;
            self.claim_all(inbox).await?;
            tokio::try_join!(self.read_new(connection, inbox), self.keep_claiming(inbox)).map(drop)
        };
        let failure = tokio::select! {
            biased;
            failure = reading => failure,
            failure = self.promote_retries(inbox) => failure,
            failure = self.watch_pending(inbox) => failure,
            failure = self.bus.link.target.watch_primary(address.as_ref()) => failure,
        };
        let was_refused =
            failure.as_ref().is_err_and(|error| error.find().and_then(Fault::code).is_some());
        self.recovery.read_was_refused.store(was_refused, Ordering::Relaxed);
        self.recovery.connection_lost();
        // Whatever stopped one connection has probably stopped the other.
        self.bus.link.disconnect();
        failure
    }

    async fn keep_claiming(&self, inbox: &Inbox<Receipt>) -> Result<()> {
        loop {
            self.recovery.wanted.notified().await;
            self.claim_all(inbox).await?;
        }
    }

    /// A read is never cancelled while the connection lives: Redis would deliver to nobody.
    async fn read_new(&self, connection: Connection, inbox: &Inbox<Receipt>) -> Result<()> {
        let (mut reads, mut requested, mut has_backlog) = (FuturesOrdered::new(), 0, true);
        loop {
            let must_look = self.recovery.must_look_for_lost_reads();
            if must_look && reads.is_empty() {
                self.look_for_lost_reads(inbox).await?;
            }
            let max_count = self.max_entries_in_flight().saturating_sub(requested).min(MAX_COUNT);
            let may_overlap = has_backlog && !must_look && max_count > 0;
            let may_read = reads.is_empty() || (may_overlap && reads.len() < MAX_READS_IN_FLIGHT);
            tokio::select! {
                biased;
                Some((count, reply)) = reads.next() => {
                    requested -= count;
                    let deliveries = self.parse(reply?)?;
                    has_backlog = deliveries.len() >= count;
                    if self.recovery.read_was_refused.swap(false, Ordering::Relaxed) {
                        inbox.connected();
                    }
                    // With a cap of 1, even a first delivery is a last one.
                    match self.cap.is_suspect(1) {
                        true => deliveries.into_iter().for_each(|delivery| inbox.set_aside(delivery)),
                        false => self.push(deliveries, inbox),
                    }
                }
                room = inbox.room(requested), if may_read => {
                    let (count, connection, block) = (room.min(max_count), connection.clone(), !has_backlog);
                    requested += count;
                    reads.push_back(async move { (count, self.request(connection, count, block).await) });
                }
            }
        }
    }

    fn max_entries_in_flight(&self) -> usize {
        let size = self.position.lock().newest_unread_bytes.max(1);
        (MAX_BYTES_IN_FLIGHT / size).max(MIN_ENTRIES_IN_FLIGHT)
    }

    async fn request(
        &self,
        connection: Connection,
        count: usize,
        block: bool,
    ) -> Result<Value, Fault> {
        let (block_timeout, limit) = (self.bus.options.block_timeout, self.bus.link.timeout);
        let mut command = redis::cmd("XREADGROUP");
        self.identify(command.arg("GROUP")).arg("COUNT").arg(count);
        if block {
            command.arg("BLOCK").arg(block_timeout.as_millis());
        }
        command.arg("STREAMS").arg(&self.keys.retry).arg(&self.keys.stream).arg(">").arg(">");
        let patience =
            if block { block_timeout + block_timeout.max(MIN_PATIENCE).min(limit) } else { limit };
        match timeout(patience, connection.send(&command)).await {
            Ok(reply) => reply,
            Err(_) => Err(Fault::NoAnswer(format!(
                "{} did not answer a read within {patience:?}",
                self.bus.link.target.describe()
            ))),
        }
    }

    fn parse(&self, reply: Value) -> Result<Vec<Delivery<Receipt>>> {
        const MALFORMED: &str = "Redis sent a read reply of an unexpected shape";
        let streams = match reply {
            Value::Map(streams) => streams,
            Value::Array(streams) => streams
                .into_iter()
                .map(redis::from_redis_value)
                .collect::<Result<_, _>>()
                .map_err(|_| MALFORMED)?,
            _ => Vec::new(),
        };
        let mut deliveries = Vec::new();
        for stream in streams {
            let (Value::BulkString(key), Value::Array(entries)) = stream else {
                return Err(MALFORMED.into());
            };
            let lane = if key == self.keys.retry.as_bytes() { Lane::Retry } else { Lane::Channel };
            deliveries.reserve(entries.len());
            for entry in entries {
                deliveries.push(self.layout.read(lane, entry, 1).ok_or(MALFORMED)?);
            }
            if let Some(last) = deliveries.last().filter(|last| last.receipt.lane == lane) {
                self.position.lock().last_read[lane as usize] = last.receipt.id;
            }
        }
        Ok(deliveries)
    }

    pub(super) fn push(&self, deliveries: Vec<Delivery<Receipt>>, inbox: &Inbox<Receipt>) {
        let mut unfit = Vec::new();
        inbox.push(deliveries.into_iter().filter_map(|delivery| {
            let flaw = self.layout.flaw(&delivery.receipt).map(|reason| (reason, 0));
            let Some(verdict) = flaw.or_else(|| self.cap.exceeded(delivery.receipt.deliveries))
            else {
                return Some(delivery);
            };
            unfit.push((delivery, verdict));
            None
        }));
        unfit.into_iter().for_each(|(delivery, (reason, failures))| {
            inbox.reject_old(delivery, &reason, failures)
        });
    }
}
