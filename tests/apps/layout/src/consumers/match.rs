use clove_runtime::prelude::*;

#[consumer(bus = "async", channel = "a", subscription = "s")]
async fn first(_: ()) -> Result<()> {
    Ok(())
}

#[consumer(bus = "async", channel = "b", subscription = "s")]
async fn second(_: ()) -> Result<()> {
    Ok(())
}
