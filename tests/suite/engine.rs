//! The engine's side of its contract with adapters, shown with sources that a test scripts.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clove_runtime::adapter::{
    BoxSource, Delivery, Demand, Inbox, Outgoing, PartialAck, Release, Source, Subscription, Terms,
};
use clove_runtime::{
    BrokerError, Bus, Capabilities, Headers, MemoryBus, Message, PublishError, Result, Retries,
    State,
};
use clove_tests::support::*;
use clove_tests::{Job, assert_contains};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::sleep;

enum Command {
    Push(Vec<Job>),
    /// Takes back the odd jobs.
    Revoke,
}

/// A broker that does what it is told, and writes down what it sees. A job's number is its receipt.
#[derive(Clone)]
struct Scripted {
    commands: mpsc::UnboundedSender<Command>,
    received: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<Command>>>,
    seen: Arc<Mutex<Vec<String>>>,
    acked: Arc<Mutex<Vec<u32>>>,
    /// The ack of this job is refused.
    refused: Arc<AtomicU32>,
    reads: Arc<AtomicU32>,
}

impl Scripted {
    fn new() -> Self {
        let (commands, received) = mpsc::unbounded_channel();
        Self {
            commands,
            received: Arc::new(received.into()),
            seen: Arc::default(),
            acked: Arc::default(),
            refused: Arc::new(u32::MAX.into()),
            reads: Arc::default(),
        }
    }

    fn push(&self, jobs: impl IntoIterator<Item = Job>) {
        self.commands
            .send(Command::Push(jobs.into_iter().collect()))
            .unwrap();
    }

    fn note(&self, event: impl Into<String>) {
        self.seen.lock().unwrap().push(event.into());
    }

    fn seen(&self) -> Vec<String> {
        self.seen.lock().unwrap().clone()
    }

    fn acked(&self) -> Vec<u32> {
        sorted(self.acked.lock().unwrap().clone())
    }
}

fn delivery(job: Job) -> Delivery<u32> {
    let body = serde_json::to_vec(&job).unwrap();
    Delivery {
        message: Message::new(&Subscription::new("work", "s"), body),
        receipt: job.n,
    }
}

impl Bus for Scripted {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            retries: Retries::Delayed,
            patterns: false,
        }
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        Err(PublishError::invalid(
            message.channel(),
            "the tests push messages themselves",
        ))
    }

    async fn subscribe(&self, _: &Subscription) -> Result<BoxSource> {
        Ok(Source::boxed(self.clone()))
    }
}

impl Source for Scripted {
    type Receipt = u32;

    async fn read(&self, inbox: &Inbox<u32>) -> Result<()> {
        self.reads.fetch_add(1, SeqCst);
        let mut commands = self.received.lock().await;
        loop {
            let fetch = inbox.fetch().await;
            while let Some(command) = tokio::select! {
                command = commands.recv() => command,
                () = fetch.interrupted() => None,
            } {
                match command {
                    Command::Push(jobs) => inbox.push(jobs.into_iter().map(delivery)),
                    Command::Revoke => {
                        inbox.revoke(|n| n % 2 == 1).await;
                        self.note(format!("revoked, with {:?} acked", self.acked()));
                    }
                }
            }
            // As a broker does, it takes a moment to stop, and a message arrives meanwhile.
            self.note(if inbox.demand() == Demand::Stopping {
                "stopping"
            } else {
                "paused"
            });
            sleep(ms(100)).await;
            inbox.push([delivery(Job::new(99))]);
        }
    }

    async fn ack(&self, receipts: &[u32]) -> Result<()> {
        let refused = self.refused.load(SeqCst);
        self.acked
            .lock()
            .unwrap()
            .extend(receipts.iter().filter(|n| **n != refused));
        match receipts.iter().position(|n| *n == refused) {
            Some(at) => Err(PartialAck::new(vec![at], BrokerError::refused("not allowed")).into()),
            None => Ok(()),
        }
    }

    async fn retry(&self, _: &Delivery<u32>, _: Duration, _: &Headers) -> Result<()> {
        Err("no test retries".into())
    }

    async fn reject(&self, _: &Delivery<u32>, _: &str, _: u32) -> Result<()> {
        Err("no test rejects".into())
    }

    fn terms(&self) -> Terms {
        Terms::default().release(Release::Free)
    }

    async fn release(&self, deliveries: &[Delivery<u32>]) -> Result<()> {
        self.note(format!(
            "released {:?}",
            Vec::from_iter(deliveries.iter().map(|it| it.receipt))
        ));
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_keeps_the_read_running_and_releases_once_the_broker_has_stopped() {
    let bus = Scripted::new();
    let app = start(bus.clone(), &["jobs/email"]).await;
    bus.push([Job::new(1).sleeping(5000), Job::new(2), Job::new(3)]);
    sleep(ms(3000)).await;
    assert_eq!(bus.seen(), ["paused", "released [2, 3, 99]"]);

    app.shutdown().await;
    assert_eq!(bus.seen()[2..], ["stopping", "released [99]"]);
    assert_eq!((bus.acked(), bus.reads.load(SeqCst)), (vec![1], 1));
}

#[tokio::test(start_paused = true)]
async fn a_revoke_drops_what_waits_and_waits_for_what_runs() {
    let bus = Scripted::new();
    let app = start(bus.clone(), &["jobs/email"]).await;
    bus.push((1..=5).map(|n| Job::new(n).sleeping(100)));
    app.ctx().journal.wait_for_runs(1).await;
    bus.commands.send(Command::Revoke).unwrap();
    app.drain().await;
    assert_eq!(bus.seen(), ["revoked, with [1] acked"]);
    assert_eq!(app.ctx().journal.started(), [1, 2, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_ack_holds_up_no_other_and_is_repeated_alone() {
    let bus = Scripted::new();
    bus.refused.store(2, SeqCst);
    let app = start(bus.clone(), &["jobs/wide"]).await;
    bus.push((1..=3).map(Job::new));
    wait_for_detail(&app, "an ack could not be written").await;
    bus.push((4..=5).map(Job::new));
    eventually("the later acks", async || bus.acked() == [1, 3, 4, 5]).await;

    bus.refused.store(u32::MAX, SeqCst);
    app.drain().await;
    assert_eq!(
        (bus.acked(), &app.health()[0].detail),
        (vec![1, 2, 3, 4, 5], &None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_when_a_shutdown_abandons_a_handler() {
    let builder = build(MemoryBus::new(), &["jobs/email"]).drain_timeout(ms(100));
    let app = builder.start().await.unwrap();
    app.ctx().journal.pause(true);
    publish(&app, "orders.created", [Job::new(1), Job::new(2)]).await;
    app.ctx().journal.wait_for_runs(1).await;
    let both = async { tokio::join!(app.drain(), app.shutdown()) };
    tokio::time::timeout(ms(60_000), both).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_engine_task_that_dies_shows_in_health() {
    Logs::capture();
    let app = start(MemoryBus::new(), &["jobs/email"]).await;
    let panics_once = std::sync::Once::new();
    let writer = move || {
        panics_once.call_once_force(|state| assert!(state.is_poisoned(), "the log is broken"));
        std::io::sink()
    };
    let _logging =
        tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(writer).finish());
    publish(&app, "orders.created", [Job::new(1).rejecting()]).await;
    wait_for_state(&app, State::Stopped).await;
    assert_contains!(app.health()[0].detail.clone().unwrap(), "the log is broken");
    assert!(!app.is_live());
}

/// A lost wake-up shows as a drain that never ends.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn many_threads_lose_no_wake_up() {
    for round in 0..20 {
        let bus = MemoryBus::new().capacity(1 + round * round);
        let replicas = [
            start(bus.clone(), &["jobs/wide"]).await,
            start(bus, &["jobs/wide"]).await,
        ];
        let publishers = (0..4).map(|publisher| {
            let app = replicas[publisher as usize % 2].clone();
            let jobs = (publisher * 250..).take(250);
            let jobs = jobs.map(|n| Job::new(n).failing(u32::from(n % 7 == 0)));
            tokio::spawn(async move { publish(&app, "work", jobs).await })
        });
        futures_util::future::try_join_all(publishers)
            .await
            .unwrap();
        let succeeded = || {
            replicas
                .iter()
                .flat_map(|app| app.ctx().journal.succeeded())
                .collect()
        };
        eventually("every job", async || {
            sorted(succeeded()) == Vec::from_iter(0..1000)
        })
        .await;
        for app in &replicas {
            tokio::time::timeout(ms(60_000), app.drain()).await.unwrap();
            app.shutdown().await;
        }
    }
}

/// Forwards the required methods and no others.
struct Wrapper<B>(B);

impl<B: Bus> Bus for Wrapper<B> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.0.publish(message).await
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        self.0.subscribe(subscription).await
    }
}

#[tokio::test]
async fn a_wrapper_keeps_the_codec_the_limit_and_the_dead_letters() {
    let bus = MemoryBus::new()
        .codec(serde_json::to_vec_pretty, |body| {
            serde_json::from_slice(body)
        })
        .max_payload(1000);
    let app = start(
        Wrapper(Wrapper(clove_runtime::BoxBus::new(bus))),
        &["jobs/email"],
    )
    .await;
    let events = &app.ctx().bus.events;
    events
        .publish("orders.created", &json!({"rejects": true}))
        .await
        .unwrap();
    assert!(
        events
            .publish("a", &"x".repeat(1000))
            .await
            .unwrap_err()
            .is_invalid()
    );
    assert_eq!(
        wait_for_dead(&app, 1).await[0].body,
        "{\n  \"rejects\": true\n}"
    );

    let app = start(Wrapper(MemoryBus::new()), &["jobs/email"]).await;
    publish(&app, "orders.created", [Job::new(1).rejecting()]).await;
    assert_eq!(wait_for_dead(&app, 1).await.len(), 1);
}

#[tokio::test]
async fn a_bus_that_cannot_list_dead_letters_says_so() {
    let app = start(Scripted::new(), &["jobs/email"]).await;
    assert_contains!(
        app.dead_letters().count().await.unwrap_err(),
        "cannot list dead letters"
    );
}
