//! The background tasks that serve all of a bus's subscriptions.

use std::sync::{Arc, Once};

use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::broker::Broker;
use super::leftovers::Leftovers;
use super::probe::Probe;
use super::relay::Relay;
use super::topology::{Format, Lane, Queues};
use super::unrouted::Unrouted;
use crate::Result;

pub(super) struct Tasks {
    pub(super) probe: Arc<Probe>,
    broker: Arc<Broker>,
    relay: Arc<Relay>,
    leftovers: Arc<Leftovers>,
    unrouted: Arc<Unrouted>,
    running: TaskTracker,
    has_third_connection: OnceCell<()>,
    start_sweeps: Once,
    start_relay: Once,
}

impl Tasks {
    /// None runs until there is a subscription.
    pub(super) fn new(broker: &Arc<Broker>) -> Self {
        Self {
            probe: Arc::new(Probe::new(broker)),
            broker: Arc::clone(broker),
            relay: Arc::new(Relay::new(broker)),
            leftovers: Arc::new(Leftovers::new(broker)),
            unrouted: Arc::new(Unrouted::new(broker)),
            running: TaskTracker::new(),
            has_third_connection: OnceCell::new(),
            start_sweeps: Once::new(),
            start_relay: Once::new(),
        }
    }

    /// Sets up a subscription on the broker, and serves it for as long as `queues` has an owner.
    pub(super) async fn subscribe(&self, queues: &Arc<Queues>) -> Result<()> {
        let broker = &self.broker;
        self.has_third_connection
            .get_or_try_init(|| self.try_third_connection())
            .await?;
        let is_new = !broker.consuming.has_queue(queues.of(Lane::Main)).await?;
        broker.declare_all(queues).await?;

        self.leftovers.add(queues).await?;
        self.unrouted.add(queues.subscription);
        self.start(queues.format);
        if is_new && broker.options.declare {
            // Before it is bound, so that what was kept for it comes ahead of new messages.
            self.unrouted.sweep_now().await;
        }
        broker.bind(queues).await?;
        self.unrouted.sweep_soon();
        Ok(())
    }

    /// After something of the subscription's has turned out to be missing.
    pub(super) async fn redeclare(&self, queues: &Queues) -> Result<()> {
        self.broker.fallback_is_missing();
        self.broker.declare_all(queues).await?;
        self.broker.bind(queues).await?;
        self.unrouted.sweep_soon();
        Ok(())
    }

    /// What the subscription's health should show.
    pub(super) fn problems(&self, queues: &Queues) -> Vec<String> {
        let blocked = self.broker.publishing.check_unblocked().err();
        let problems = [
            blocked.map(|cause| format!("retries and dead letters must wait: {cause}")),
            self.relay.problem(queues.of(Lane::Retry)),
            self.relay.publish_problem(),
            self.probe.problem(),
            self.unrouted.problem(),
            self.leftovers.problem(queues.of(Lane::Main)),
        ];
        problems.into_iter().flatten().collect()
    }

    /// Waits for them, because one that is cut off between a copy and its ack leaves a duplicate.
    pub(super) async fn stop(&self) {
        self.broker.stop.cancel();
        self.running.close();
        let ended = timeout(self.broker.options.timeout, self.running.wait());
        self.broker.publishing.unless_blocked(ended).await;
    }

    /// A sweep needs one now and then, and a limit on connections should fail the boot.
    async fn try_third_connection(&self) -> Result<()> {
        self.broker.consuming.channel().await?;
        let third = self.broker.consuming.another();
        third.channel().await?;
        third.close().await;
        Ok(())
    }

    fn start(&self, format: Format) {
        let runtime = self.broker.runtime();
        self.start_sweeps.call_once(|| {
            self.running
                .spawn_on(Arc::clone(&self.leftovers).run(), runtime);
            if self.broker.options.declare {
                self.running
                    .spawn_on(Arc::clone(&self.unrouted).run(), runtime);
            }
        });
        if format == Format::Two {
            self.start_relay.call_once(|| {
                self.running
                    .spawn_on(Arc::clone(&self.relay).run(), runtime);
                self.running
                    .spawn_on(Arc::clone(&self.probe).run(), runtime);
            });
        }
    }
}
