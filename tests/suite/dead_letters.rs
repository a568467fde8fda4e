//! Listing, redriving and purging.

use std::time::SystemTime;

use clove_runtime::{App, MemoryBus};
use clove_tests::support::*;
use clove_tests::{Ctx, Job, assert_contains, on_every_broker};

const BOTH: &[&str] = &["jobs/billing", "jobs/email"];

/// Leaves four letters for each of the two consumers.
async fn filters_choose(app: &App<Ctx>) {
    let events = &app.ctx().bus.events;
    for n in 0..4 {
        let job = if n < 3 {
            Job::new(n).rejecting()
        } else {
            Job::new(n).failing(9)
        };
        events
            .publish("orders.created", &job)
            .id(format!("m{n}"))
            .await
            .unwrap();
    }
    let all = wait_for_dead(app, 8).await;
    let (letters, later) = (|| app.dead_letters(), SystemTime::now() + ms(60_000));
    let counts = [
        letters().bus("events").consumer("jobs").count().await,
        letters().consumer("jobs/email").count().await,
        letters().reason("tenant").count().await,
        letters().ids(["m0", "nothing"]).count().await,
        letters().ids([&all[0].id]).count().await,
        letters().ids([""; 0]).count().await,
        letters().limit(3).count().await,
        letters().since(later).count().await,
        letters().until(later).count().await,
    ];
    assert_eq!(counts.map(Result::unwrap), [8, 4, 6, 2, 1, 0, 3, 0, 8]);
    assert_contains!(
        letters().consumer("jobs/emial").purge().await.unwrap_err(),
        "jobs/email"
    );
    assert_contains!(
        letters().bus("evnets").purge().await.unwrap_err(),
        "no bus `evnets`"
    );

    let runs = app.ctx().journal.runs().len();
    assert_eq!(
        letters()
            .consumer("jobs/billing")
            .ids(["m3"])
            .redrive()
            .await
            .unwrap(),
        1
    );
    let again = app
        .ctx()
        .journal
        .wait_for_runs(runs + 3)
        .await
        .split_off(runs);
    assert!((1..).zip(&again).all(|(attempt, run)| (
        run.message.attempt(),
        run.message.subscription(),
        run.message.id()
    ) == (attempt, "billing", Some("m3"))));
    wait_for_dead(app, 8).await;
    assert_eq!(
        app.status()
            .await
            .unwrap()
            .iter()
            .map(|row| row.counts.dead)
            .collect::<Vec<_>>(),
        [Some(4); 2]
    );
}

#[tokio::test(start_paused = true)]
async fn in_memory() {
    let app = start(MemoryBus::new(), BOTH).await;
    filters_choose(&app).await;
    assert_eq!(
        (
            app.dead_letters().reason("boom").purge().await.unwrap(),
            app.dead("events").unwrap().len()
        ),
        (2, 6)
    );
}

on_every_broker! {
    filters_choose_and_other_applications_are_left_alone,
    a_redrive_ends_though_its_letters_die_again_and_survives_a_kill,
}

async fn filters_choose_and_other_applications_are_left_alone(broker: Broker) {
    let bus = async || Tuning::patient().connect(&broker.url()).await.unwrap();
    let both = start(bus().await, BOTH).await;
    filters_choose(&both).await;
    assert_eq!(
        producer(bus().await, &["jobs/email"])
            .await
            .dead_letters()
            .purge()
            .await
            .unwrap(),
        4
    );
    let left = both.dead_letters().list().await.unwrap();
    assert!(
        left.len() == 4
            && left
                .iter()
                .all(|letter| letter.consumer == "jobs/billing" && letter.payload["n"].is_u64())
    );
}

async fn a_redrive_ends_though_its_letters_die_again_and_survives_a_kill(broker: Broker) {
    const COUNT: u32 = 1500;
    let bus = async || Tuning::patient().connect(&broker.url()).await.unwrap();
    let app = start(bus().await, &["jobs/wide"]).await;
    let events = &app.ctx().bus.events;
    futures_util::future::try_join_all((0..COUNT).map(|n| {
        events
            .publish("work", &Job::new(n).rejecting())
            .into_future()
    }))
    .await
    .unwrap();
    let all_dead = async || app.status().await.unwrap()[0].counts.dead >= Some(COUNT.into());
    eventually("the letters", all_dead).await;
    assert_eq!(
        app.dead_letters().redrive().await.unwrap(),
        u64::from(COUNT)
    );
    eventually("the letters again", all_dead).await;
    assert_eq!(app.ctx().journal.runs().len() as u32, 2 * COUNT);
    app.shutdown().await;

    let (admin, halfway) = (
        producer(bus().await, &["jobs/wide"]).await,
        tokio::sync::Notify::new(),
    );
    let mut seen = 0;
    let redrive = admin.dead_letters().inspect(|_| {
        seen += 1;
        (seen == COUNT / 2).then(|| halfway.notify_one());
    });
    tokio::select! {
        _ = redrive.redrive() => panic!("it was not cut short"),
        () = halfway.notified() => drop(admin),
    }
    let app = start(bus().await, &["jobs/wide"]).await;
    eventually("every letter to be dead still, or sent", async || {
        let mut seen: std::collections::HashSet<_> = app
            .ctx()
            .journal
            .started()
            .into_iter()
            .map(u64::from)
            .collect();
        app.dead_letters()
            .for_each(|letter| seen.extend(letter.payload["n"].as_u64()))
            .await
            .unwrap();
        seen.len() as u32 == COUNT
    })
    .await;
}
