//! Checks that every confirmed publish ended handled or dead-lettered.

use clove_runtime::App;
use clove_tests::Ctx;
use clove_tests::support::Workers;

use crate::faults::FAULT_REACH_MS;
use crate::{Options, TUNING, job};

/// How long before a fault a success can go unacked: the time for an ack to reach the broker,
/// on a busy machine.
const ACK_LAG_MS: u64 = 2000;

#[derive(Debug, Default)]
pub struct Tally {
    pub handled: u64,
    pub dead_lettered: u64,
    pub lost: u64,
    pub wrongly_dead: u64,
    pub duplicates: u64,
    pub duplicates_away_from_faults: u64,
    pub duplicate_dead_letters: u64,
}

pub async fn audit(
    app: &App<Ctx>,
    workers: &Workers,
    confirmed: &[bool],
    faults: &[(u64, u64)],
    options: &Options,
) -> Tally {
    let subscriptions = options.consumers().len();
    let slot = |name: &str, n: u32| subscriptions * n as usize + usize::from(name == "wide");
    let slots = subscriptions * confirmed.len();
    let mut tally = Tally::default();
    let mut succeeded_at = vec![0; slots];
    let mut is_dead = vec![false; slots];
    for event in workers.events().filter(|event| event.succeeded) {
        let earlier = std::mem::replace(
            &mut succeeded_at[slot(&event.subscription, event.n)],
            event.unix_ms,
        );
        // A message that was retried twice over shows it only at its later successes.
        let is_near = |&(began, ended): &(u64, u64)| {
            let reach = ended
                + if event.attempt > 1 {
                    FAULT_REACH_MS + TUNING.lease_ms
                } else {
                    0
                };
            (began - ACK_LAG_MS..=reach).contains(&earlier)
        };
        tally.handled += u64::from(earlier == 0);
        tally.duplicates += u64::from(earlier > 0);
        tally.duplicates_away_from_faults += u64::from(earlier > 0 && !faults.iter().any(is_near));
    }
    let listed = app.dead_letters().for_each(|letter| {
        let job = job(options.seed, letter.payload["n"].as_u64().unwrap() as u32);
        let was_dead = std::mem::replace(&mut is_dead[slot(&letter.subscription, job.n)], true);
        *(if was_dead {
            &mut tally.duplicate_dead_letters
        } else {
            &mut tally.dead_lettered
        }) += 1;
        tally.wrongly_dead += u64::from(!job.rejects && job.fails < u32::MAX);
    });
    listed.await.unwrap();
    let is_lost = |slot: &usize| {
        confirmed[slot / subscriptions] && succeeded_at[*slot] == 0 && !is_dead[*slot]
    };
    tally.lost = (0..slots).filter(is_lost).count() as u64;
    tally
}
