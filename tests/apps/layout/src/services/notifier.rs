use std::sync::Arc;

use clove_runtime::prelude::*;

use super::billing::invoices::Invoices;
use super::log::Log;
use crate::Buses;

/// Publishes as it is torn down.
#[service]
fn notifier(bus: &Buses, log: Arc<Log>, _billing_invoices: &Invoices, hooks: &Hooks) -> Result<()> {
    let events = bus.events.clone();
    hooks.on_destroy(|| async move { events.publish("goodbye", &()).await.unwrap() });
    log.track("notifier", hooks)
}
