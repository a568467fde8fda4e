//! Counts allocations. A program of its own, because counting slows everything else.

use std::alloc::System;

use clove_benches::suites::memory::{COUNT, clove_round_trip, json_round_trip};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

async fn per_message(work: impl Future<Output = f64>) -> f64 {
    let region = Region::new(ALLOCATOR);
    work.await;
    region.change().allocations as f64 / COUNT as f64
}

#[tokio::main]
async fn main() {
    let (clove, payload) = (
        per_message(clove_round_trip()).await,
        per_message(json_round_trip()).await,
    );
    println!(
        "allocations for a publish and its delivery in memory: {clove:.2}, of which the payload's own: {payload:.2}"
    );
}
