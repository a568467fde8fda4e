//! `cargo run --release --manifest-path benches/Cargo.toml [suite..]`

use clove_benches::suites::{generated, http, memory, nats, order, rabbit, redis, wide};

macro_rules! suites {
    ($chosen:expr, $($module:ident::$suite:ident),*) => {
        let known = [$(stringify!($suite)),*];
        assert!($chosen.iter().all(|name| known.contains(&name.as_str())), "the suites are {known:?}");
        $(if $chosen.is_empty() || $chosen.iter().any(|name| name == stringify!($suite)) {
            $module::$suite().await;
        })*
    };
}

#[tokio::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [command, url, count] = &arguments[..]
        && command == "drain-and-print-peak"
    {
        return redis::drain_and_print_peak(url, count.parse().unwrap()).await;
    }
    suites!(
        arguments,
        redis::drain,
        redis::publish,
        redis::latency,
        redis::waiting,
        redis::footprint,
        memory::memory,
        wide::sizes,
        wide::options,
        wide::distant,
        rabbit::rabbit,
        nats::nats,
        order::order,
        http::layer,
        http::relay,
        generated::build,
        generated::scale
    );
}
