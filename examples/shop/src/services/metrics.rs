use std::sync::OnceLock;
use std::time::Duration;

use clove_runtime::App;
use clove_runtime::prelude::*;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::Ctx;

/// A process has one recorder, however many applications its tests start.
#[service]
fn metrics() -> PrometheusHandle {
    static HANDLE: OnceLock<PrometheusHandle> = OnceLock::new();
    HANDLE
        .get_or_init(|| {
            PrometheusBuilder::new()
                .install_recorder()
                .expect("no other recorder is installed")
        })
        .clone()
}

/// Keeps the histograms from growing when nobody scrapes them.
pub async fn upkeep(app: App<Ctx>) -> Result<()> {
    while tokio::time::timeout(Duration::from_secs(5), app.stopping())
        .await
        .is_err()
    {
        app.ctx().metrics.run_upkeep();
    }
    Ok(())
}
