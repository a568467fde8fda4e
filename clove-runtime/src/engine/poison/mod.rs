//! Finds a poison message: one that kills its process, and so never gets a verdict.
//!
//! A broker counts deliveries, and a crash adds one to every message that the process held. So a
//! high count only makes a message a *suspect*. Suspects are moved to a queue of their own, the
//! *quarantine*. From there they run in groups that shrink with each further crash, with nothing
//! beside them, and a message's last delivery runs alone. Only a message that fails that one is
//! dead-lettered.
//!
//! An ordered consumer moves only a key's oldest message, so the quarantine needs no order of its own.
//!
//! `policy` has the arithmetic, and the other two modules carry it out.

pub(super) mod moves;
mod policy;
pub(super) mod quarantine;

pub(super) use policy::{Order, Policy};
