#![allow(warnings, missing_docs)]
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{Delivery, Inbox};

/// Kept well under any limit that a broker has of its own.
const MAX_FORGIVEN: u32 = 10;

/// Decides, from a broker's count of deliveries, which messages are suspects and which are guilty.
///
/// A suspect has been through two crashes, or has one delivery left. It runs alone.
#[derive(Debug)]
pub struct CrashCap {
    max_deliveries: u32,
    /// How often this process has just handed back the head of the queue.
    hand_backs: AtomicU32,
}

impl CrashCap {
    /// A message is dead-lettered after `max_deliveries` without a verdict.
    pub fn new(max_deliveries: u32) -> Self {
        Self { max_deliveries: max_deliveries.max(1), hand_backs: AtomicU32::new(0) }
    }

    /// How many deliveries a message has before it is a suspect.
    pub fn trusted_deliveries(&self) -> u32 {
        (self.max_deliveries - 1).min(2)
    }

    /// For a broker that counts a hand-back as a delivery: keeps it from raising suspicion here.
    pub fn handed_back(&self) {
        self.hand_backs.fetch_add(1, Relaxed);
    }

    /// Whether a message on its `delivery`, counted from 1, is a suspect.
    pub fn is_suspect(&self, delivery: u32) -> bool {
        // Handed-back messages come first, so a fresh one means that they are through.
        let hand_backs = self.hand_backs.load(Relaxed);
        if delivery == 1 && hand_backs > 0 {
            self.hand_backs.store(0, Relaxed);
        }
        delivery.saturating_sub(hand_backs.min(MAX_FORGIVEN)).max(1) > self.trusted_deliveries()
    }

    /// The reason and the count to dead-letter a message with, if this `delivery` is past the cap.
    pub fn exceeded(&self, delivery: u32) -> Option<(String, u32)> {
        let earlier = delivery.saturating_sub(1);
        (earlier >= self.max_deliveries)
            .then(|| (format!("Delivered {earlier} times without an acknowledgement"), earlier))
    }

    /// Runs a suspect, or dead-letters it if it is past the cap. `number` counts its deliveries since it
    /// was set aside, from 1.
    pub fn try_suspect<R: Clone>(&self, suspect: Delivery<R>, number: u32, inbox: &Inbox<R>) {
        match self.exceeded(self.trusted_deliveries().saturating_add(number)) {
            Some((reason, deliveries)) => inbox.reject_old(suspect, &reason, deliveries),
            None => inbox.push([suspect]),
        }
    }
}

pub type Decide<'a> = &'a mut (dyn FnMut(&super::Subscription, crate::DeadLetter) -> Fate + Send);
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Keep,
    Redrive,
    Purge,
    Stop,
}
pub fn next_page_size(_: usize, _: usize) -> usize {
    8
}
impl<R: Clone> Inbox<R> {
    pub fn reject_old(&self, d: Delivery<R>, r: &str, _: u32) {
        self.reject(d, r)
    }
    pub fn set_aside(&self, d: Delivery<R>) {
        self.push([d])
    }
    pub fn found_suspect(&self) {}
    pub fn window(&self) -> usize {
        1
    }
}
