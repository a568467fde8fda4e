//! The test application as a process, for tests that kill it, signal it or use its command line.

#[tokio::main]
async fn main() -> clove_runtime::Result<()> {
    Ok(clove_tests::app().cli().await?)
}
