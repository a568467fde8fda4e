use std::time::Duration;

#[tokio::main]
async fn main() -> clove_runtime::Result<()> {
    let address = std::env::var("ADDRESS").unwrap_or_else(|_| "127.0.0.1:3000".to_owned());
    let app = shop::app()
        .drain_timeout(Duration::from_secs(20))
        .serve(address, shop::http::routes)
        .task("outbox", shop::services::outbox::relay)
        .task("metrics", shop::services::metrics::upkeep);
    Ok(app.cli().await?)
}
