use clove_runtime::prelude::*;

use crate::Ctx;

/// The payload says how it ends.
#[consumer(bus = "events", channel = pattern("orders.*"), subscription = "billing", timeout = "1m")]
async fn handle(ending: String, ctx: &Ctx) -> Result<()> {
    if ending == "idle" {
        return Ok(());
    }
    let work = ctx.unit_of_work().await?;
    ctx.unit_of_work().await?;
    match ending.as_str() {
        "fail" => return Err("boom".into()),
        "panic" => panic!("boom"),
        "hang" => std::future::pending().await,
        "session" => ctx.log.add(format!("{:?}", ctx.cart().await?)),
        "trigger" => ctx.log.add(format!("{:?}", work.0)),
        _ => {}
    }
    Ok(())
}
