//! What the subscriptions of one bus share: its connections, and the tasks that serve them all.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::builder::Options;
use super::declare::{Declarer, length_if_present};
use super::flow::tracker;
use super::link::Link;
use super::probe::{self, Probe};
use super::relay::{self, Relay};
use super::topology::{Format, Lane, Queues, quorum};
use super::unrouted::{self, Claims};
use super::{delay, leftovers};
use crate::Result;
use crate::adapter::Subscription;
use crate::buses::shared::PendingSetup;

const LONGEST_WATCH_INTERVAL: Duration = Duration::from_millis(2500);

pub(super) struct Shared {
    pub(super) options: Options,
    /// Two connections, because a broker that is short of room stops reading from any that publishes,
    /// and acks must still get through.
    pub(super) publishing: Link,
    pub(super) consuming: Link,
    pub(super) must_declare_delays: PendingSetup,
    pub(super) must_declare_fallback: PendingSetup,
    pub(super) claims: Claims,
    pub(super) probe: Probe,
    pub(super) relay: Relay,
    pub(super) stop: CancellationToken,
    tasks: TaskTracker,
    members: Mutex<Vec<Weak<Member>>>,
    has_seen_format_1: OnceCell<bool>,
    has_third_connection: OnceCell<()>,
    start_upkeep: Once,
    start_relay: Once,
}

/// A subscription that this process consumes.
pub(super) struct Member {
    pub(super) subscription: Subscription,
    pub(super) queues: Queues,
    pub(super) leftovers: leftovers::Leftovers,
    /// Whether format 1's suspect queue had messages at the last look.
    pub(super) has_former_suspects: AtomicBool,
}

impl Shared {
    pub(super) fn new(options: Options, link: Link) -> Self {
        let shared = Self {
            options,
            consuming: link.another(),
            must_declare_delays: PendingSetup::default(),
            must_declare_fallback: PendingSetup::default(),
            claims: Claims::default(),
            probe: Probe::default(),
            relay: Relay::new(&link),
            publishing: link,
            stop: CancellationToken::new(),
            tasks: tracker(),
            members: Mutex::default(),
            has_seen_format_1: OnceCell::new(),
            has_third_connection: OnceCell::new(),
            start_upkeep: Once::new(),
            start_relay: Once::new(),
        };
        shared.must_declare_delays.set();
        shared.must_declare_fallback.set();
        shared
    }

    pub(super) fn queues(&self, subscription: &Subscription, format: Format) -> Queues {
        Queues::new(&self.options, subscription, format)
    }

    pub(super) fn members(&self) -> Vec<Arc<Member>> {
        let mut members = self.members.lock();
        members.retain(|member| member.strong_count() > 0);
        members.iter().filter_map(Weak::upgrade).collect()
    }

    /// Creates whatever the subscription needs or, with `declare(false)`, checks that it is there.
    pub(super) async fn join(self: &Arc<Self>, subscription: &Subscription) -> Result<Arc<Member>> {
        self.has_third_connection.get_or_try_init(|| self.try_third_connection()).await?;
        let queues = self.queues_to_use(subscription).await?;
        let is_new = length_if_present(&self.consuming, queues.of(Lane::Main)).await?.is_none();
        self.prepare(&queues).await?;

        let member = Arc::new(Member {
            subscription: *subscription,
            leftovers: leftovers::Leftovers::new(queues.format, self.has_seen_format_1().await?),
            has_former_suspects: AtomicBool::new(false),
            queues,
        });
        self.members.lock().push(Arc::downgrade(&member));
        self.start_tasks(member.queues.format);
        if is_new && self.options.declare {
            // Before it is bound, so that what was kept for it comes ahead of new messages.
            self.claims.run_now().await;
        }
        self.bind(subscription, &member.queues).await?;
        self.claims.run_soon();
        Ok(member)
    }

    /// After something of the subscription's has turned out to be missing.
    pub(super) async fn redeclare(&self, member: &Member) -> Result<()> {
        self.must_declare_fallback.set();
        self.prepare(&member.queues).await?;
        self.bind(&member.subscription, &member.queues).await?;
        self.claims.run_soon();
        Ok(())
    }

    /// Everything but the bindings.
    pub(super) async fn prepare(&self, queues: &Queues) -> Result<()> {
        self.declare_delays().await?;
        self.declare_exchange(&self.consuming).await?;
        if self.options.declare {
            self.declare_fallback(&self.consuming).await?;
        }
        self.declare_queues(queues).await?;
        if !self.options.declare && queues.format == Format::Two {
            Declarer::open(&self.consuming, false).await?.queue(delay::DUE, quorum()).await?;
        }
        Ok(())
    }

    /// Format 2, unless Clove may not declare it and the operator has set up format 1.
    pub(super) async fn queues_to_use(&self, subscription: &Subscription) -> Result<Queues> {
        let link = &self.consuming;
        let current = self.queues(subscription, Format::Two);
        let former = self.queues(subscription, Format::One);
        let has_only_former = !self.options.declare
            && length_if_present(link, current.of(Lane::Retry)).await?.is_none()
            && length_if_present(link, former.of(Lane::Retry)).await?.is_some();
        Ok(if has_only_former { former } else { current })
    }

    /// Whether Clove 0.1 has consumed on this virtual host. It is asked once, because the broker logs an
    /// error for each look at a missing queue.
    pub(super) async fn has_seen_format_1(&self) -> Result<bool> {
        let look = async || -> Result<bool> {
            Ok(length_if_present(&self.consuming, delay::PARKED).await?.is_some())
        };
        self.has_seen_format_1.get_or_try_init(look).await.copied()
    }

    /// A sweep needs one now and then, and a limit on connections should fail the boot.
    async fn try_third_connection(&self) -> Result<()> {
        self.consuming.channel().await?;
        let third = self.consuming.another();
        third.channel().await?;
        third.close().await;
        Ok(())
    }

    fn start_tasks(self: &Arc<Self>, format: Format) {
        self.start_upkeep.call_once(|| {
            self.tasks.spawn(leftovers::run(Arc::clone(self)));
            if self.options.declare {
                self.tasks.spawn(unrouted::run(Arc::clone(self)));
            }
        });
        if format == Format::Two {
            self.start_relay.call_once(|| {
                self.tasks.spawn(relay::run(Arc::clone(self)));
                self.tasks.spawn(probe::run(Arc::clone(self)));
            });
        }
    }

    pub(super) fn watch_interval(&self) -> Duration {
        LONGEST_WATCH_INTERVAL.min(self.options.timeout / 2)
    }

    /// Returns `false` if the bus is closing.
    pub(super) async fn rest(&self, duration: Duration) -> bool {
        self.stop.run_until_cancelled(sleep(duration)).await.is_some()
    }

    /// What the subscription's health should show.
    pub(super) fn problems(&self, member: &Member) -> Vec<String> {
        let blocked = self.publishing.check_unblocked().err();
        let problems = [
            blocked.map(|cause| format!("retries and dead letters must wait: {cause}")),
            self.relay.problem(member.queues.of(Lane::Retry)),
            self.probe.problem(),
            self.claims.problem(),
            member.leftovers.problem(),
        ];
        problems.into_iter().flatten().collect()
    }

    pub(super) async fn close(&self) {
        self.stop.cancel();
        // A task that is cut off between a copy and its ack leaves a duplicate.
        self.publishing.unless_blocked(timeout(self.options.timeout, self.tasks.wait())).await;
        tokio::join!(self.publishing.close(), self.consuming.close());
    }
}
