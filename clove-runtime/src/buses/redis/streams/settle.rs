//! Acks entries, and moves them to other keys.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::Cmd;

use super::entry::{Fields, Receipt, as_arguments, milliseconds};
use super::group::Group;
use super::id::EntryId;
use super::keys::{LANES, Lane};
use crate::adapter::PartialAck;
use crate::buses::redis::error::ErrorCode;
use crate::buses::redis::script::{self, Script, script};
use crate::{BrokerError, BrokerErrorKind, Result};

static ACK_COPIES: Script = script!("scripts/ack_copies.lua");
static COPY: Script = script!("scripts/copy.lua");

/// Where a copy goes.
pub(super) enum Destination<'a> {
    Stream(&'a str),
    /// The sorted set, until this long from now.
    Delayed(Duration),
    /// The sorted set, until this long after the original was published.
    Postponed(Duration),
    /// Nothing is written or acked. It only finds out whether the copy is this consumer's to write.
    Nowhere,
}

pub(super) struct Settler {
    group: Arc<Group>,
    /// On a cluster: originals whose dead letter is written, and which are not yet acked.
    copied: Mutex<HashSet<(Lane, EntryId)>>,
    /// Originals whose copy was sent and got no answer.
    unanswered: Mutex<HashSet<(Lane, EntryId)>>,
}

impl Settler {
    pub(super) fn new(group: Arc<Group>) -> Self {
        Self {
            group,
            copied: Mutex::default(),
            unanswered: Mutex::default(),
        }
    }

    pub(super) async fn ack(&self, receipts: &[Receipt]) -> Result<()> {
        let mut failed = Vec::new();
        let mut cause = None;
        for lane in LANES {
            if let Err(error) = self.ack_lane(lane, receipts).await {
                failed.extend((0..receipts.len()).filter(|&at| receipts[at].lane == lane));
                cause = Some(error);
            }
        }
        match cause {
            Some(cause) => Err(PartialAck::new(failed, cause).into()),
            None => Ok(()),
        }
    }

    async fn ack_lane(&self, lane: Lane, receipts: &[Receipt]) -> Result<(), BrokerError> {
        let group = &*self.group;
        let stream = group.keys().of(lane);
        let ids: Vec<_> = receipts
            .iter()
            .filter(|it| it.lane == lane)
            .map(|it| it.id)
            .collect();
        if lane.has_copies() {
            for ids in ids.chunks(script::MAX_IDS) {
                group
                    .link()
                    .run::<()>(&ACK_COPIES, &[stream], (group.name(), ids))
                    .await?;
            }
        } else if !ids.is_empty() {
            let mut command = Cmd::with_capacity(3 + ids.len(), 100 + 20 * ids.len());
            command.arg("XACK").arg(stream).arg(group.name()).arg(ids);
            group.link().query::<()>(&command).await?;
            group.trim_soon();
        }
        Ok(())
    }

    /// Writes a copy with these fields and acks the original, in one script. Returns whether the copy
    /// was this consumer's to write.
    pub(super) async fn move_to(
        &self,
        receipt: &Receipt,
        destination: Destination<'_>,
        fields: &Fields,
    ) -> Result<bool, BrokerError> {
        let keys = self.group.keys();
        let stream = keys.of(receipt.lane);
        let (target, action) = match destination {
            Destination::Stream(target) => (target, "add".to_owned()),
            Destination::Delayed(delay) | Destination::Postponed(delay) => {
                (&*keys.delayed, milliseconds(delay).to_string())
            }
            Destination::Nowhere => (stream, "check".to_owned()),
        };
        // An id's time is rounded down, and a message must never be early.
        let began = match destination {
            Destination::Postponed(_) => receipt.id.milliseconds().saturating_add(1).to_string(),
            _ => String::new(),
        };
        let original = (receipt.lane, receipt.id);
        let may_repeat = self.unanswered.lock().contains(&original);
        let entry = (self.group.member(), receipt.id, receipt.lane.has_copies());
        let arguments = (entry, may_repeat, action, began, as_arguments(fields));
        let moved = self
            .group
            .link()
            .run(&COPY, &[stream, target], arguments)
            .await;
        if moved.is_ok() {
            self.unanswered.lock().remove(&original);
        } else if moved
            .as_ref()
            .is_err_and(|error| error.kind() == BrokerErrorKind::Unknown)
        {
            self.unanswered.lock().insert(original);
        }
        moved
    }

    pub(super) async fn dead_letter(
        &self,
        receipt: &Receipt,
        dead: &str,
        fields: &Fields,
    ) -> Result<()> {
        let link = self.group.link();
        if !link.is_sharded() {
            match self
                .move_to(receipt, Destination::Stream(dead), fields)
                .await
            {
                Err(error) if error.is_cross_slot() => {}
                Err(error) => return Err(error.into()),
                Ok(_) => return Ok(()),
            }
        }

        // The dead letters are on another slot, so no script can reach both streams.
        let original = (receipt.lane, receipt.id);
        if !self.copied.lock().contains(&original) {
            if !self
                .move_to(receipt, Destination::Nowhere, &Fields::new())
                .await?
            {
                return Ok(());
            }
            link.query::<()>(
                redis::cmd("XADD")
                    .arg(dead)
                    .arg("*")
                    .arg(as_arguments(fields)),
            )
            .await?;
            self.copied.lock().insert(original);
        }
        self.ack_lane(receipt.lane, std::slice::from_ref(receipt))
            .await?;
        self.copied.lock().remove(&original);
        Ok(())
    }
}
