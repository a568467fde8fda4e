//! A fake of a broker like Kafka. One member of a group reads each partition, and the group keeps
//! only an offset for it: no lease, and no ack for a single message.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clove_runtime::adapter::{
    BoxSource, Delivery, Features, Inbox, Outgoing, Release, Source, Subscription, Terms,
};
use clove_runtime::{Bus, Capabilities, Headers, Message, PublishError, Result, Retries};
use clove_tests::support::ms;
use tokio::time::{sleep, timeout};

use super::toy::message_for;

const PARTITIONS: usize = 4;
const POLL: Duration = ms(10);

#[derive(Clone, Copy)]
struct Position {
    partition: usize,
    offset: usize,
}

/// A member's hold on a partition. All of it is lost when the member goes.
struct Assignment {
    member: u64,
    next: usize,
    /// Offsets that cannot be committed yet, because a lower one is unsettled.
    settled: BTreeSet<usize>,
}

#[derive(Default)]
struct Partition {
    log: Vec<Message>,
    committed: usize,
    assignment: Option<Assignment>,
}

impl Partition {
    fn assigned_to(&mut self, member: u64) -> Option<&mut Assignment> {
        self.assignment.as_mut().filter(|it| it.member == member)
    }
}

/// Each group has its own copy of the log, which also stands in for its retry topic.
#[derive(Default)]
struct Group {
    members: Vec<u64>,
    partitions: [Partition; PARTITIONS],
}

impl Group {
    fn append(&mut self, message: Message) {
        self.partitions
            .iter_mut()
            .min_by_key(|it| it.log.len())
            .unwrap()
            .log
            .push(message);
    }

    fn rightful_member(&self, partition: usize) -> u64 {
        self.members[partition % self.members.len()]
    }
}

/// By channel and subscription.
type Groups = HashMap<(&'static str, &'static str), Group>;

#[derive(Clone, Default)]
pub struct Partitioned {
    groups: Arc<Mutex<Groups>>,
    never_revokes: bool,
}

impl Partitioned {
    pub fn that_never_revokes() -> Self {
        Self {
            never_revokes: true,
            ..Self::default()
        }
    }
}

impl Bus for Partitioned {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            retries: Retries::Immediate,
            patterns: false,
        }
    }

    fn features(&self) -> Features {
        Features::default().fifo(false)
    }

    async fn publish(&self, sent: Outgoing) -> Result<(), PublishError> {
        for ((channel, name), group) in self.groups.lock().unwrap().iter_mut() {
            if *channel == sent.channel() {
                group.append(message_for(&Subscription::new(channel, name), &sent));
            }
        }
        Ok(())
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<BoxSource> {
        let member = Member {
            bus: self.clone(),
            subscription: *subscription,
            id: fastrand::u64(..),
        };
        member.group(|group| group.members.push(member.id));
        Ok(member.boxed())
    }
}

struct Member {
    bus: Partitioned,
    subscription: Subscription,
    id: u64,
}

impl Member {
    fn group<T>(&self, work: impl FnOnce(&mut Group) -> T) -> T {
        let key = (self.subscription.channel, self.subscription.name);
        work(self.bus.groups.lock().unwrap().entry(key).or_default())
    }

    /// Gives up the partitions that are now another's, and takes those that have been given up.
    async fn rebalance(&self, inbox: &Inbox<Position>) {
        for index in 0..PARTITIONS {
            let is_ours = self.group(|group| group.rightful_member(index) == self.id);
            let is_held = self.group(|it| it.partitions[index].assigned_to(self.id).is_some());
            if is_held && !is_ours {
                if !self.bus.never_revokes {
                    inbox.revoke(|position| position.partition == index).await;
                }
                self.group(|group| group.partitions[index].assignment = None);
            } else if is_ours {
                self.group(|group| {
                    let Partition {
                        assignment,
                        committed,
                        ..
                    } = &mut group.partitions[index];
                    let settled = BTreeSet::new();
                    assignment.get_or_insert(Assignment {
                        member: self.id,
                        next: *committed,
                        settled,
                    });
                });
            }
        }
    }

    fn poll(&self, limit: usize) -> Vec<Delivery<Position>> {
        let mut deliveries = Vec::new();
        self.group(|group| {
            for (
                partition,
                Partition {
                    log, assignment, ..
                },
            ) in group.partitions.iter_mut().enumerate()
            {
                let Some(ours) = assignment.as_mut().filter(|it| it.member == self.id) else {
                    continue;
                };
                while deliveries.len() < limit && ours.next < log.len() {
                    let receipt = Position {
                        partition,
                        offset: ours.next,
                    };
                    deliveries.push(Delivery {
                        message: log[ours.next].clone(),
                        receipt,
                    });
                    ours.next += 1;
                }
            }
        });
        deliveries
    }
}

impl Source for Member {
    type Receipt = Position;

    /// It takes part in rebalances whatever the demand is.
    async fn read(&self, inbox: &Inbox<Position>) -> Result<()> {
        inbox.connected();
        loop {
            self.rebalance(inbox).await;
            if let Ok(room) = timeout(POLL, inbox.room(0)).await {
                inbox.push(self.poll(room));
                sleep(POLL).await;
            }
        }
    }

    async fn ack(&self, positions: &[Position]) -> Result<()> {
        self.group(|group| {
            for position in positions {
                let Partition {
                    assignment,
                    committed,
                    ..
                } = &mut group.partitions[position.partition];
                let Some(ours) = assignment.as_mut().filter(|it| it.member == self.id) else {
                    continue;
                };
                ours.settled.insert(position.offset);
                while ours.settled.remove(committed) {
                    *committed += 1;
                }
            }
        });
        Ok(())
    }

    async fn retry(
        &self,
        delivery: &Delivery<Position>,
        _: Duration,
        headers: &Headers,
    ) -> Result<()> {
        self.group(|group| group.append(delivery.message.clone().with_headers(headers.clone())));
        self.ack(&[delivery.receipt]).await
    }

    async fn reject(&self, delivery: &Delivery<Position>, _: &str, _: u32) -> Result<()> {
        self.ack(&[delivery.receipt]).await
    }

    fn terms(&self) -> Terms {
        Terms::default().release(Release::Free)
    }

    /// A seek. What is released is always the end of what was read from its partition.
    async fn release(&self, deliveries: &[Delivery<Position>]) -> Result<()> {
        self.group(|group| {
            for Delivery { receipt, .. } in deliveries {
                if let Some(ours) = group.partitions[receipt.partition].assigned_to(self.id) {
                    ours.next = ours.next.min(receipt.offset);
                }
            }
        });
        Ok(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.group(|group| {
            group.members.retain(|member| *member != self.id);
            for partition in &mut group.partitions {
                partition.assignment.take_if(|it| it.member == self.id);
            }
        });
    }
}
