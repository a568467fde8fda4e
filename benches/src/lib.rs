//! The Clove application under test, its peers, and the suites that time them.

clove_runtime::app!();

mod bus {
    mod events;
}
mod consumers {
    mod keyed;
    mod orders;
}
mod peers;
pub mod suites;
pub mod table;
pub mod work;
