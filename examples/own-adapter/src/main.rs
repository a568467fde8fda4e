//! Runs a consumer on a bus of its own making. The adapter is in `broadcast.rs`.

use clove_runtime::Result;

clove_runtime::app!();

mod broadcast;
mod bus {
    mod presence;
}
mod consumers {
    pub mod greeter;
}

#[tokio::main]
async fn main() -> Result<()> {
    let app = app().start().await?;
    app.ctx()
        .bus
        .presence
        .publish("user.online", "user-7")
        .await?;
    consumers::greeter::GREETED.notified().await;
    app.shutdown().await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_adapter_conforms() {
    let broker = tokio::sync::broadcast::Sender::new(4096);
    let connect = || async { Ok(broadcast::Broadcast(broker.clone())) };
    clove_runtime::conformance::Suite::new(connect)
        .run()
        .await
        .unwrap();
}
