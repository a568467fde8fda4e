use clove_runtime::prelude::*;
use tokio::sync::Notify;

pub static GREETED: Notify = Notify::const_new();

#[consumer(bus = "presence", channel = "user.online", subscription = "greeter")]
async fn greet(user: String) -> Result<()> {
    println!("{user} is online");
    GREETED.notify_one();
    Ok(())
}
