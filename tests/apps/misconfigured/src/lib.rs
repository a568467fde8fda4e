//! Has one of each problem that a boot looks for.

clove_runtime::app!();

mod bus {
    mod audit;
    mod events;
    mod presence;
}
mod consumers {
    mod billing;
    mod email;
}
