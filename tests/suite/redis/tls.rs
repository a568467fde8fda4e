//! TLS on every deployment leaves the choice of a `rustls` provider to the application.

use async_nats::rustls::crypto::CryptoProvider;
use clove_runtime::Tls;
use clove_runtime::redis::RedisPubSub;
use clove_tests::support::*;

use super::{pubsub_works, run_this_test_alone, streams};

#[tokio::test]
#[ignore = "needs a broker: run tests/run"]
async fn no_deployment_installs_a_provider() {
    const ALONE: &str = "CLOVE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        run_this_test_alone(ALONE, "yes").await;
        return;
    }
    let certificates = Certificates::new();
    let [ca, certificate, key] = certificates.paths();
    let secure = |port: u16, more: &str| {
        format!(
            "tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {certificate}\n\
             tls-key-file {key}\ntls-replication yes\n{more}"
        )
    };
    let [single, node, sentinel] = [free_port(), free_port(), free_port()];
    let _single = Redis::with_config(&secure(single, "")).await;
    let cluster = Redis::with_config(&secure(node, "cluster-enabled yes\ntls-cluster yes")).await;
    cluster.own_every_slot().await;
    let watch = format!(
        "sentinel resolve-hostnames yes\nsentinel announce-hostnames yes\n\
         sentinel monitor main localhost {single} 1"
    );
    let _sentinel = Redis::sentinel(&secure(sentinel, &watch)).await;

    let tls = Tls::default()
        .root_certificate(&*certificates.ca)
        .client_certificate(&*certificates.certificate, &*certificates.key);
    for url in [
        format!("rediss://localhost:{single}"),
        format!("rediss://localhost:{node}"),
        format!("rediss+sentinel://localhost:{sentinel}/main/1"),
    ] {
        let bus = streams().tls(tls.clone()).connect(&url).await.unwrap();
        works(&start(bus, &["jobs/parallel"]).await, "work", 0).await;
        pubsub_works(
            RedisPubSub::builder()
                .tls(tls.clone())
                .connect(&url)
                .await
                .unwrap(),
        )
        .await;
        assert!(CryptoProvider::get_default().is_none(), "{url}");
    }
}
