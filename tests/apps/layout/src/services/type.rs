use clove_runtime::prelude::*;

#[service]
fn name() -> &'static str {
    "keyword"
}
