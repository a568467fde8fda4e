//! An order service. `POST /orders` stores an order and its event in one transaction, a relay publishes
//! the event, and billing, email and analytics react to it.

clove_runtime::app!();

mod bus {
    mod events;
    mod presence;
}
pub mod services {
    pub mod config;
    pub mod db;
    pub mod metrics;
    pub mod online;
    pub mod outbox;
}
mod consumers {
    mod analytics;
    mod billing;
    mod email;
    mod presence;
}
pub mod events;
pub mod http;
mod inbox;
mod sql;
