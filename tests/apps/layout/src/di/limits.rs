use clove_runtime::prelude::*;

#[di(lifetime = "singleton")]
fn limits() -> u32 {
    7
}
