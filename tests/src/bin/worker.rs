//! The test application as a process, for tests that kill or signal it.

#[tokio::main]
async fn main() -> clove_runtime::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    let only = std::env::args().next_back().unwrap_or_default();
    Ok(clove_tests::app().only(only.split(',')).run().await?)
}
