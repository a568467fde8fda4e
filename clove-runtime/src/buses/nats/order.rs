//! Keeps an ordered subscription's messages in the stream's order, from one turn to the next.
//!
//! JetStream redelivers what the last replica left unacked in no set order, and only once it has been
//! NAKed or has timed out. So a turn begins by getting all of that back. After that, the consumer's
//! numbering of its deliveries shows whether one went astray.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::acks::{self, IN_PROGRESS, NAK};
use super::consumers::ConsumerInfo;
use super::names::{Lane, RETRY_STREAM};
use super::pull::{Pull, Received};
use super::store;
use super::topology::Topology;
use crate::{BrokerError, Error, Result};

/// A consumer does not say which messages are unacked. This many of its latest are NAKed blindly,
/// and any before them are left to time out.
const BLIND_NAKS: u64 = 2048;
const PAUSE: Duration = Duration::from_millis(100);

/// How far this turn has read one lane.
#[derive(Default)]
pub(super) struct Progress(Mutex<Stage>);

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// What the last turn left has yet to be recovered.
    #[default]
    NewTurn,
    /// The consumer's and the stream's numbers for the latest delivery.
    After { delivery: u64, sequence: u64 },
    /// A delivery went astray, so nothing more may be read in this turn.
    Broken,
}

impl Progress {
    pub(super) fn begin_turn(&self) {
        *self.0.lock() = Stage::NewTurn;
    }

    pub(super) fn is_new_turn(&self) -> bool {
        *self.0.lock() == Stage::NewTurn
    }

    pub(super) fn is_broken(&self) -> bool {
        *self.0.lock() == Stage::Broken
    }

    pub(super) fn mark_broken(&self) -> Error {
        *self.0.lock() = Stage::Broken;
        BrokerError::unknown(
            "a message was delivered out of turn, or lost on its way: the order is being restored",
        )
        .into()
    }

    /// Fails unless these messages come straight after the ones before.
    pub(super) fn advance(&self, messages: &[Received]) -> Result<()> {
        let mut stage = *self.0.lock();
        for Received { metadata, .. } in messages {
            let is_next = matches!(stage, Stage::After { delivery, sequence }
                if metadata.consumer_sequence == delivery + 1 && metadata.sequence > sequence);
            if !is_next {
                return Err(self.mark_broken());
            }
            stage = Stage::After {
                delivery: metadata.consumer_sequence,
                sequence: metadata.sequence,
            };
        }
        *self.0.lock() = stage;
        Ok(())
    }

    /// Fails unless every delivery that the consumer has made has arrived.
    pub(super) fn check_complete(&self, info: &ConsumerInfo) -> Result<()> {
        let stage = *self.0.lock();
        match stage {
            Stage::After { delivery, .. } if delivery == info.delivered.consumer_seq => Ok(()),
            _ => Err(self.mark_broken()),
        }
    }

    /// Pulls until `held` has every unacked message of the main lane, by its sequence. A few newer
    /// ones may come with them.
    pub(super) async fn recover_main(
        &self,
        topology: &Topology,
        pull: &mut Pull,
        held: &mut BTreeMap<u64, Received>,
    ) -> Result<()> {
        let api = topology.api();
        let began = Instant::now();
        let mut renewed_at = began;
        let mut info = topology.info(Lane::Main).await?;
        let last_old = info.delivered.stream_seq;
        // It grows while old messages keep coming, so that a wait for one takes in few new ones.
        let mut batch = 1;
        while info.num_ack_pending > held.len() as u64 {
            if began.elapsed() > topology.lease() * 2 + api.timeout() {
                let text =
                    "another reader keeps messages of this ordered subscription unacked: stop it";
                return Err(BrokerError::refused(text).into());
            }
            if renewed_at.elapsed() > topology.lease() / 3 {
                renewed_at = Instant::now();
                let subjects = held.values().map(|it| it.ack_subject.clone()).collect();
                acks::send_all(api, subjects, IN_PROGRESS).await?;
            }
            if batch == 1 {
                let latest = info.delivered.stream_seq;
                let first = info
                    .ack_floor
                    .stream_seq
                    .max(latest.saturating_sub(BLIND_NAKS))
                    + 1;
                let missing = (first..=latest).filter(|sequence| !held.contains_key(sequence));
                let subjects = missing.map(|sequence| info.ack_subject(sequence)).collect();
                acks::send_all(api, subjects, NAK).await?;
            }
            let missing = info.num_ack_pending as usize - held.len();
            let mut messages = Vec::new();
            let pulled = pull.take_available(batch.min(missing), &mut messages).await;
            let are_all_old = messages
                .last()
                .is_some_and(|it| it.metadata.sequence <= last_old);
            held.extend(messages.into_iter().map(|it| (it.metadata.sequence, it)));
            pulled?;
            if are_all_old {
                batch = batch.saturating_mul(4);
            } else {
                batch = 1;
                sleep(PAUSE).await;
            }
            info = topology.info(Lane::Main).await?;
        }
        let sequence = held.keys().next_back().copied().unwrap_or(0);
        *self.0.lock() = Stage::After {
            delivery: info.delivered.consumer_seq,
            sequence,
        };
        Ok(())
    }

    /// Has the consumer line up the quarantine's unacked messages in order. Pulling them all to sort
    /// them would charge each with a delivery at every crash.
    pub(super) async fn recover_quarantine(&self, topology: &Topology) -> Result<()> {
        let api = topology.api();
        let info = topology.info(Lane::Quarantine).await?;
        let subject = topology.names().subject(Lane::Quarantine);
        let mut unacked = Vec::new();
        let mut next = 1;
        // A work queue stores only what has not been acked.
        while info.num_ack_pending > 0
            && let Some(stored) = store::get(api, RETRY_STREAM, next, Some(&subject)).await?
            && stored.sequence <= info.delivered.stream_seq
        {
            unacked.push(info.ack_subject(stored.sequence));
            next = stored.sequence + 1;
        }
        // A delayed NAK takes a message out of the line for redelivery, and a plain one puts it last.
        acks::send_all(api, unacked.clone(), acks::delayed_nak(topology.lease())).await?;
        acks::send_all(api, unacked, NAK).await?;
        *self.0.lock() = Stage::After {
            delivery: info.delivered.consumer_seq,
            sequence: 0,
        };
        Ok(())
    }
}
