//! The lock of an exclusive subscription. See `lock.lua`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::group::Group;
use crate::BrokerError;
use crate::buses::redis::script::{Script, script};

static LOCK: Script = script!("scripts/lock.lua");
static UNLOCK: Script = script!("scripts/unlock.lua");

pub(super) struct Lock {
    group: Arc<Group>,
    /// Random, since a process and its successor may have been given one consumer name.
    replica: u64,
    /// Counts the tries to take the lock, so that a command which arrives late has no part in a
    /// later turn.
    turn: AtomicU64,
    is_held: AtomicBool,
}

impl Lock {
    pub(super) fn new(group: Arc<Group>) -> Self {
        let replica = RandomState::new().hash_one(());
        Self {
            group,
            replica,
            turn: AtomicU64::new(0),
            is_held: AtomicBool::new(false),
        }
    }

    pub(super) async fn take_or_renew(&self) -> Result<bool, BrokerError> {
        let group = &*self.group;
        let is_renewal = self.is_held.load(Relaxed);
        if !is_renewal {
            self.turn.fetch_add(1, Relaxed);
        }
        let keys = group.keys().streams_and(&group.keys().lock);
        let lease = group.options().claim_idle.as_millis();
        let arguments = (
            group.member(),
            self.holder(),
            lease,
            is_renewal,
            group.is_ordered(),
        );
        let is_held = group.link().run(&LOCK, &keys, arguments).await?;
        self.is_held.store(is_held, Relaxed);
        Ok(is_held)
    }

    pub(super) async fn free(&self) -> Result<(), BrokerError> {
        self.is_held.store(false, Relaxed);
        self.group
            .link()
            .run(&UNLOCK, &[&self.group.keys().lock], self.holder())
            .await
    }

    /// The first argument of a script that begins with `fence.lua`.
    pub(super) fn fence(&self) -> String {
        if self.group.is_ordered() {
            self.holder()
        } else {
            String::new()
        }
    }

    fn holder(&self) -> String {
        let (_, consumer) = self.group.member();
        format!("{:x}:{}:{consumer}", self.replica, self.turn.load(Relaxed))
    }
}
