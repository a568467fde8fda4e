//! Checks that each key's messages ran in order.

use std::collections::HashMap;
use std::time::SystemTime;

use clove_runtime::App;
use clove_tests::Ctx;
use clove_tests::support::Workers;

const KEYS: u32 = 1000;
/// This many messages in a row have one key, so that they have the chance to overtake each other.
pub const BURST: u32 = 5;

pub fn key(n: u32) -> u32 {
    n / BURST % KEYS
}

#[derive(Debug, Default)]
pub struct Order {
    /// Messages that first started before their predecessor had succeeded or been dead-lettered.
    pub out_of_order: u64,
    /// A key's latest message began again at its first attempt, as a crash or a handover allows.
    pub repeats_of_the_latest: u64,
    /// A message started again after a later one of its key had.
    pub repeats_of_an_earlier: u64,
}

/// A publish that was not confirmed may have been stored at any time, so its message is left out.
pub async fn audit(app: &App<Ctx>, workers: &Workers, confirmed: &[bool]) -> Order {
    let predecessors = predecessors(confirmed);
    let dead_at = dead_letter_times(app).await;
    let mut order = Order::default();
    let mut has_started = vec![false; confirmed.len()];
    let mut has_succeeded = vec![false; confirmed.len()];
    let mut latest = vec![0; KEYS as usize];
    for event in workers.events().filter(|event| confirmed[event.n as usize]) {
        let n = event.n as usize;
        if event.succeeded {
            has_succeeded[n] = true;
            continue;
        }
        let is_finished = |earlier: usize| {
            has_succeeded[earlier] || dead_at.get(&earlier).is_some_and(|at| *at <= event.unix_ms)
        };
        let latest = &mut latest[key(event.n) as usize];
        if !has_started[n] {
            if let Some(earlier) = predecessors[n].filter(|earlier| !is_finished(*earlier)) {
                println!(
                    "job {n} started at {} before job {earlier} had finished",
                    event.unix_ms
                );
                order.out_of_order += 1;
            }
        } else if n < *latest {
            println!(
                "job {n} started again at {}, after job {latest}",
                event.unix_ms
            );
            order.repeats_of_an_earlier += 1;
        } else if event.attempt == 1 {
            order.repeats_of_the_latest += 1;
        }
        has_started[n] = true;
        *latest = n.max(*latest);
    }
    order
}

/// For each message, the confirmed one before it with the same key.
fn predecessors(confirmed: &[bool]) -> Vec<Option<usize>> {
    let mut last = vec![None; KEYS as usize];
    let mut predecessors = Vec::new();
    for (n, is_confirmed) in confirmed.iter().enumerate() {
        let last = &mut last[key(n as u32) as usize];
        predecessors.push(*last);
        if *is_confirmed {
            *last = Some(n);
        }
    }
    predecessors
}

/// When each job was first dead-lettered, in milliseconds since 1970.
async fn dead_letter_times(app: &App<Ctx>) -> HashMap<usize, u64> {
    let mut times = HashMap::new();
    let listed = app.dead_letters().for_each(|letter| {
        let n = letter.payload["n"].as_u64().unwrap() as usize;
        let at = letter
            .dead_at
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap()
            .as_millis();
        let first = times.entry(n).or_insert(u64::MAX);
        *first = (at as u64).min(*first);
    });
    listed.await.unwrap();
    times
}
