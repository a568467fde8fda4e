//! One replica's side of a queue.

use std::time::{Duration, SystemTime};

use clove_runtime::adapter::{Delivery, Demand, Inbox, Release, Source, Subscription, Terms};
use clove_runtime::{DeadLetter, Headers, Result};
use clove_tests::support::ms;
use tokio::time::{Instant, sleep, timeout};

use super::{Flaw, Lane, Lock, Queue, Stored, Toy};

const LEASE: Duration = ms(300);
const POLL: Duration = ms(20);

pub(super) struct ToySource {
    id: u64,
    toy: Toy,
    subscription: Subscription,
}

impl ToySource {
    pub(super) fn new(toy: Toy, subscription: Subscription) -> Self {
        Self {
            id: fastrand::u64(..),
            toy,
            subscription,
        }
    }

    fn queue<T>(&self, work: impl FnOnce(&mut Queue) -> T) -> T {
        self.toy.queue(&self.subscription, work).unwrap()
    }

    fn stored<T>(&self, work: impl FnOnce(&mut Vec<Stored>) -> T) -> T {
        self.queue(|queue| work(&mut queue.stored))
    }

    fn take(&self, lane: Lane, limit: usize) -> Vec<Delivery<u64>> {
        let lease = |stored: &mut Stored| {
            stored.hidden_until = Instant::now() + LEASE;
            stored.deliveries += 1;
            let count = if self.toy.has(Flaw::HidesDeliveryCounts) {
                1
            } else {
                stored.deliveries
            };
            let message = stored.message.clone().with_delivery_count(count);
            Delivery {
                message,
                receipt: stored.receipt,
            }
        };
        self.stored(|stored| {
            if self.toy.has(Flaw::DeliversNewestFirst) {
                stored.reverse();
            }
            stored
                .iter_mut()
                .filter(|it| it.is_ready_in(lane))
                .take(limit)
                .map(lease)
                .collect()
        })
    }

    /// Makes what the lock's last holder left unsettled the next to be read.
    fn take_over(&self, queue: &mut Queue) {
        let wait = if self.toy.has(Flaw::TakesOverLate) {
            LEASE
        } else {
            Duration::ZERO
        };
        for stored in queue.stored.iter_mut().filter(|it| it.deliveries > 0) {
            stored.hidden_until = Instant::now() + wait;
        }
    }

    fn report_pause(&self, inbox: &Inbox<u64>) {
        let Subscription { channel, name, .. } = self.subscription;
        let is_paused = self.toy.broker().paused.contains(&(channel, name));
        inbox.set_paused(is_paused);
    }

    fn report_quarantine(&self, inbox: &Inbox<u64>) {
        let has_any = self.stored(|all| all.iter().any(|it| it.is_ready_in(Lane::Quarantine)));
        if has_any && !self.toy.has(Flaw::NeverReportsTheQuarantine) {
            inbox.check_quarantine();
        }
    }
}

impl Source for ToySource {
    type Receipt = u64;

    async fn read(&self, inbox: &Inbox<u64>) -> Result<()> {
        let interruptions = self.toy.broker().interruptions;
        if interruptions > 0 && self.toy.has(Flaw::NeverReconnects) {
            return Err("the connection is closed".into());
        }
        if self.toy.has(Flaw::FetchesBeforeThePause) {
            inbox.push(self.take(Lane::Main, 1));
            sleep(POLL).await;
        }
        self.report_pause(inbox);
        inbox.connected();
        while self.toy.broker().interruptions == interruptions {
            if !self.toy.has(Flaw::ReportsThePauseOnce) {
                self.report_pause(inbox);
            }
            self.report_quarantine(inbox);
            let room = tokio::select! {
                // A pause that begins as the poll times out must still be seen.
                biased;
                () = paused(inbox), if self.toy.has(Flaw::EndsTheReadAtAPause) => return Ok(()),
                room = timeout(POLL, inbox.room(0)) => room.unwrap_or(0),
            };
            let deliveries = self.take(Lane::Main, room);
            if room > 0 && deliveries.is_empty() {
                sleep(POLL).await;
            }
            if self.toy.has(Flaw::AcksBeforeTheHandler) {
                self.ack(&Vec::from_iter(deliveries.iter().map(|it| it.receipt)))
                    .await?;
            }
            inbox.push(deliveries);
        }
        Err("the connection was interrupted".into())
    }

    async fn ack(&self, receipts: &[u64]) -> Result<()> {
        if !self.toy.has(Flaw::NeverAcks) {
            self.stored(|stored| stored.retain(|it| !receipts.contains(&it.receipt)));
        }
        Ok(())
    }

    async fn retry(
        &self,
        delivery: &Delivery<u64>,
        mut delay: Duration,
        headers: &Headers,
    ) -> Result<()> {
        if self.toy.has(Flaw::IgnoresTheDelay) {
            delay = Duration::ZERO;
        }
        let headers = if self.toy.has(Flaw::DropsTheCounter) {
            delivery.message.headers()
        } else {
            headers
        };
        let copy = delivery.message.clone().with_headers(headers.clone());
        for ((channel, name), queue) in &mut self.toy.broker().queues {
            let is_wanted =
                *name == self.subscription.name || self.toy.has(Flaw::RetriesToTheChannel);
            if *channel == self.subscription.channel && is_wanted {
                queue
                    .stored
                    .push(Stored::new(copy.clone(), Lane::Main, delay));
            }
        }
        self.ack(&[delivery.receipt]).await
    }

    async fn reject(&self, delivery: &Delivery<u64>, reason: &str, failures: u32) -> Result<()> {
        let Delivery { message, receipt } = delivery.clone();
        let letter = DeadLetter::new(
            receipt.to_string(),
            &message,
            reason,
            failures,
            SystemTime::now(),
        );
        if !self.toy.has(Flaw::DiscardsDeadLetters) {
            self.toy.queue(&self.subscription, |queue| {
                queue.dead.push((letter, message))
            });
        }
        self.ack(&[receipt]).await
    }

    fn terms(&self) -> Terms {
        Terms::default()
            .lease(LEASE)
            .lock_lease(LEASE)
            .release(Release::Free)
            .max_deliveries(10)
    }

    async fn renew(&self, receipts: &[u64]) -> Result<()> {
        if self.toy.has(Flaw::NeverRenews) {
            return Ok(());
        }
        self.stored(|all| {
            for stored in all.iter_mut().filter(|it| receipts.contains(&it.receipt)) {
                // One that is ready has been released meanwhile.
                if !stored.is_ready_in(stored.lane) {
                    stored.hidden_until = Instant::now() + LEASE;
                }
            }
        });
        Ok(())
    }

    async fn release(&self, deliveries: &[Delivery<u64>]) -> Result<()> {
        // A round trip, so that the source gets to see the pause.
        sleep(POLL).await;
        let is_released = |it: &Stored| deliveries.iter().any(|ours| ours.receipt == it.receipt);
        self.stored(|all| {
            for stored in all.iter_mut().filter(|it| is_released(it)) {
                if !self.toy.has(Flaw::ReleasesLate) {
                    stored.hidden_until = Instant::now();
                }
                if !self.toy.has(Flaw::CountsAFreeRelease) {
                    stored.deliveries -= 1;
                }
            }
            if self.toy.has(Flaw::ReleasesToTheBack) {
                all.sort_by_key(is_released);
            }
        });
        Ok(())
    }

    async fn quarantine(&self, delivery: &Delivery<u64>, headers: &Headers) -> Result<()> {
        let mut headers = headers.clone();
        if self.toy.has(Flaw::QuarantinesWithoutHeaders) {
            headers.clear();
        }
        let copy = delivery.message.clone().with_headers(headers);
        self.stored(|stored| stored.push(Stored::new(copy, Lane::Quarantine, Duration::ZERO)));
        self.ack(&[delivery.receipt]).await
    }

    async fn read_quarantine(&self, limit: usize) -> Result<Vec<Delivery<u64>>> {
        Ok(self.take(Lane::Quarantine, limit))
    }

    async fn lock(&self) -> Result<bool> {
        let now = Instant::now();
        let is_live = |lock: &&Lock| lock.until > now || self.toy.has(Flaw::NeverLetsTheLockLapse);
        Ok(self.queue(|queue| {
            let was_ours = queue
                .lock
                .as_ref()
                .is_some_and(|lock| lock.holder == self.id);
            if was_ours && self.toy.has(Flaw::NeverRenewsTheLock) {
                return true;
            }
            match queue.lock.as_ref().filter(is_live).map(|lock| lock.holder) {
                Some(holder) if holder != self.id => return self.toy.has(Flaw::SharesTheLock),
                None if self.subscription.ordered => self.take_over(queue),
                _ => {}
            }
            queue.lock = Some(Lock {
                holder: self.id,
                until: now + LEASE,
            });
            true
        }))
    }

    async fn unlock(&self) -> Result<()> {
        self.queue(|queue| queue.lock.take_if(|lock| lock.holder == self.id));
        Ok(())
    }
}

async fn paused(inbox: &Inbox<u64>) {
    inbox.fetch().await.interrupted().await;
    if inbox.demand() != Demand::Paused {
        std::future::pending().await
    }
}
