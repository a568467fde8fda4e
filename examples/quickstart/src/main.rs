//! Publishes three orders, and lets billing, email and analytics handle each of them.

use std::time::Duration;

use clove_runtime::Result;
use serde::{Deserialize, Serialize};

clove_runtime::app!();

mod bus {
    mod events;
}
mod services {
    mod progress;
}
mod consumers {
    mod analytics;
    mod billing;
    mod email;
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: String,
    total: f64,
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt()
        .with_target(false)
        .without_time()
        .init();
    let app = app().start().await?;
    let ctx = app.ctx();

    for (id, total) in [("o1", 25.0), ("o2", 80.0), ("o3", -5.0)] {
        ctx.bus
            .events
            .publish(
                "orders.created",
                &Order {
                    id: id.into(),
                    total,
                },
            )
            .id(id)
            .await?;
    }

    // A service would call `app().run().await` and stay up. This one stops after three orders have
    // passed three consumers.
    tokio::time::timeout(Duration::from_secs(10), ctx.progress.wait_for(9)).await?;
    app.shutdown().await;
    Ok(())
}
