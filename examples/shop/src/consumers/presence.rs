use clove_runtime::prelude::*;

use crate::Ctx;
use crate::events::{CUSTOMER_SEEN, CustomerSeen};

/// Keeps this replica's list of who is online.
#[consumer(bus = "presence", channel = CUSTOMER_SEEN, subscription = "online")]
async fn handle(seen: CustomerSeen, ctx: &Ctx) -> Result<()> {
    ctx.online.add(seen.customer);
    Ok(())
}
