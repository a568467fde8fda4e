//! Runs one subscription: source → inbox → workers → verdicts → source.
//!
//! The `ledger` says where each message is, and its `gate` and `throttle` what may happen next. The other modules
//! are the tasks that act on them.

mod delivery;
mod gate;
mod group;
mod inbox;
mod keys;
mod ledger;
mod monitor;
mod pace;
mod poison;
mod running;
mod settle;
mod shared;
mod source;
mod terms;
mod throttle;
mod unsettled;
mod upkeep;
mod waiting;
mod worker;
mod write;

pub use delivery::Delivery;
pub use gate::Demand;
pub(crate) use group::Group;
pub use inbox::{Fetch, Inbox};
pub use source::{BoxSource, PartialAck, Source};
pub use terms::{Release, Terms};
pub use worker::in_handler;
