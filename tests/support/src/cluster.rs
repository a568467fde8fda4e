use super::{Kind, NatsCluster, RabbitCluster};

/// Three nodes of one broker.
pub enum Cluster {
    Rabbit(RabbitCluster),
    Nats(NatsCluster),
}

#[derive(Clone, Copy, Debug)]
pub enum ClusterFault {
    /// `kill -9` of the node that leads the most.
    LeaderLost,
    PlannedRestart(usize),
    WritesRefused,
}

/// Both kinds have the same methods.
macro_rules! either {
    ($cluster:expr, $nodes:ident => $call:expr) => {
        match $cluster {
            Cluster::Rabbit($nodes) => $call,
            Cluster::Nats($nodes) => $call,
        }
    };
}

impl Cluster {
    pub const NODES: usize = 3;

    pub async fn start(kind: Kind) -> Self {
        match kind {
            Kind::Rabbit => Self::Rabbit(RabbitCluster::start().await),
            Kind::Nats => Self::Nats(NatsCluster::start().await),
            Kind::Redis => panic!("a Redis failover can lose writes, so it has tests of its own"),
        }
    }

    /// Names every node.
    pub fn url(&self) -> String {
        either!(self, nodes => nodes.url())
    }

    /// Begins the fault, waits for `meanwhile`, and mends it.
    pub async fn inject(&mut self, fault: ClusterFault, meanwhile: impl AsyncFnOnce()) {
        either!(self, nodes => match fault {
            ClusterFault::LeaderLost => {
                let leader = nodes.leader().await;
                nodes.kill(leader);
                meanwhile().await;
                nodes.revive(leader).await;
            }
            ClusterFault::PlannedRestart(node) => {
                nodes.stop(node).await;
                meanwhile().await;
                nodes.revive(node).await;
            }
            ClusterFault::WritesRefused => {
                nodes.refuse_writes(true).await;
                meanwhile().await;
                nodes.refuse_writes(false).await;
            }
        })
    }
}
