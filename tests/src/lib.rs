//! The application that the tests drive, and the servers and tools that they drive it with.

clove_runtime::app!();

mod bus {
    mod events;
}
mod services {
    pub mod journal;
}
pub mod consumers {
    mod batches;
    mod jobs;
    pub mod payloads;
}
mod job;
pub mod support;

pub use clove_test_support::assert_contains;
pub use job::Job;
pub use services::journal::{Journal, Run};
