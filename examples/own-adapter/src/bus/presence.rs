use clove_runtime::prelude::*;
use tokio::sync::broadcast;

use crate::broadcast::Broadcast;

#[bus]
fn presence() -> impl Bus {
    Broadcast(broadcast::Sender::new(4096))
}
