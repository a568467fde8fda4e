//! Finds the server, whatever the deployment, and opens connections to it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all, select_ok};
use redis::aio::{ConnectionLike, PubSub};
use redis::cluster::{ClusterClient, ClusterConfig};
use redis::cluster_async::ClusterConnection;
use redis::sentinel::SentinelClient;
use redis::{Cmd, ConnectionAddr, ConnectionInfo, Value, cmd};
use tokio_rustls::TlsConnector;

use super::cluster::{self, Router};
use super::credentials::Credentials;
use super::error::{self, ErrorCode};
use super::node::{Dialer, Node};
use super::sentinel::{Sentinels, Service};
use crate::adapter::IoThread;
use crate::buses::shared::with_timeout;
use crate::{BrokerError, Error, Result};

const ONE_NODE_AT_A_TIME: &str = "Pub/Sub uses one node of a cluster at a time: give it a URL, or a \
                                  `redis::Client` for any node";
const OWN_CREDENTIALS: &str = "`credentials(..)` has no effect on a `SentinelClient` or a \
                               `ClusterClient`: use `connect(url)`";

/// The application's own `redis::Client`, `SentinelClient` or `ClusterClient`. Made with `into()`.
///
/// Clove opens its own connections with it, and sets its own deadlines on them. Turn on `nodelay` in
/// its TCP settings: without it, pipelined commands wait for each other.
pub struct Client {
    pub(super) given: Given,
    pub(super) tls: Option<TlsConnector>,
}

/// What the application says about its Redis.
pub(super) enum Given {
    /// One server, or some nodes of a cluster. Never empty.
    Servers(Vec<ConnectionInfo>),
    Service(Box<Service>),
    SentinelClient(Box<SentinelClient>),
    ClusterClient(Box<ClusterClient>),
}

impl From<redis::Client> for Client {
    fn from(client: redis::Client) -> Self {
        Self {
            given: Given::Servers(vec![client.get_connection_info().clone()]),
            tls: None,
        }
    }
}

impl From<SentinelClient> for Client {
    fn from(client: SentinelClient) -> Self {
        Self {
            given: Given::SentinelClient(Box::new(client)),
            tls: None,
        }
    }
}

impl From<ClusterClient> for Client {
    fn from(client: ClusterClient) -> Self {
        Self {
            given: Given::ClusterClient(Box::new(client)),
            tls: None,
        }
    }
}

impl Client {
    /// Where it is, without credentials.
    pub(super) fn describe(&self) -> String {
        match &self.given {
            Given::Servers(servers) => {
                let addresses = servers
                    .iter()
                    .take(3)
                    .map(|server| server.addr().to_string());
                format!("Redis at {}", addresses.collect::<Vec<_>>().join(", "))
            }
            Given::Service(_) | Given::SentinelClient(_) => "Redis behind Sentinel".to_owned(),
            Given::ClusterClient(_) => "the Redis cluster".to_owned(),
        }
    }
}

/// Which bus the connections are for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Streams,
    PubSub,
}

/// A Redis that has been found: one server, a cluster, or a Sentinel service.
pub(super) struct Server {
    deployment: Deployment,
    dialer: Dialer,
    description: String,
    io: IoThread,
}

enum Deployment {
    /// One server, or for Pub/Sub a cluster's nodes, of which any will do.
    AnyOf(Vec<ConnectionInfo>),
    Cluster(Vec<ConnectionInfo>),
    Sentinel(Sentinels),
    ClusterClient(Box<ClusterClient>),
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(Arc<Node>),
    Cluster(Arc<Router>),
    ClusterClient(ClusterConnection),
}

impl Connection {
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, BrokerError> {
        match self {
            Self::Single(node) => node.send(command).await,
            Self::Cluster(router) => Box::pin(router.send(command)).await,
            Self::ClusterClient(connection) => {
                let reply = connection.clone().req_packed_command(command).await;
                error::check(reply.map_err(error::command_failed)?)
            }
        }
    }

    pub(super) fn is_broken_by(&self, error: &BrokerError) -> bool {
        // A router replaces a node's failed connection itself, and keeps the others.
        let is_repaired = matches!(self, Self::Cluster(_)) && error.code().is_none();
        error.needs_reconnect() && !is_repaired
    }

    /// `None` on a cluster.
    pub(super) fn address(&self) -> Option<&ConnectionAddr> {
        if let Self::Single(node) = self {
            Some(&node.address)
        } else {
            None
        }
    }
}

impl Deployment {
    async fn find(
        given: Given,
        dialer: &Dialer,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<Self> {
        let sentinels = match given {
            Given::Servers(servers) => return Self::probe(servers, dialer, purpose).await,
            Given::Service(service) => Sentinels::watch(*service, None, dialer, timeout).await?,
            _ if dialer.credentials.is_some() => return Err(invalid(OWN_CREDENTIALS)),
            Given::SentinelClient(mut client) => {
                let service = Service::of(&mut client).await?;
                Sentinels::watch(service, Some(client), dialer, timeout).await?
            }
            Given::ClusterClient(_) if purpose == Purpose::PubSub => {
                return Err(invalid(ONE_NODE_AT_A_TIME));
            }
            Given::ClusterClient(client) => return Ok(Self::ClusterClient(client)),
        };
        hello(&dialer.open(&sentinels.primary().await?).await?).await?;
        Ok(Self::Sentinel(sentinels))
    }

    /// Finds out whether `servers` are a cluster's nodes, and if so learns the others.
    async fn probe(
        mut servers: Vec<ConnectionInfo>,
        dialer: &Dialer,
        purpose: Purpose,
    ) -> Result<Self> {
        let node = dialer.open_any(&servers).await?;
        match hello(&node).await?.as_deref() {
            Some("cluster") => {
                let others = cluster::other_nodes(&node, &servers[0]).await?;
                servers.extend(others);
                Ok(match purpose {
                    Purpose::Streams => Self::Cluster(servers),
                    Purpose::PubSub => Self::AnyOf(servers),
                })
            }
            Some("sentinel") => Err(invalid(
                "this is a Sentinel: write `redis+sentinel://host:port/<service>`",
            )),
            Some(_) if servers.len() > 1 => Err(invalid(
                "the URL lists several servers, but they are not a cluster: name one",
            )),
            _ => Ok(Self::AnyOf(servers)),
        }
    }
}

impl Server {
    pub(super) async fn find(
        client: Client,
        credentials: Option<Credentials>,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<Self> {
        let description = client.describe();
        let dialer = Dialer {
            tls: client.tls,
            credentials,
        };
        let io = IoThread::start()?;
        // The Sentinels are watched from there, so that no handler can hide a failover.
        let deployment = io
            .enter(Deployment::find(client.given, &dialer, purpose, timeout))
            .await?;
        Ok(Self {
            deployment,
            dialer,
            description,
            io,
        })
    }

    /// The thread for the subscriptions' connections.
    pub(super) fn io(&self) -> &IoThread {
        &self.io
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(
            self.deployment,
            Deployment::Cluster(_) | Deployment::ClusterClient(_)
        )
    }

    /// For a command that was not sent, because no connection could be opened.
    pub(super) fn unreachable(&self, cause: Error) -> BrokerError {
        BrokerError::not_sent(format!("cannot reach {}", self.description)).with_source(cause)
    }

    /// The replies of those of a cluster's nodes that answer. `None` unless a URL led to a cluster.
    pub(super) async fn send_to_every_node(
        &self,
        command: &Cmd,
        timeout: Duration,
    ) -> Option<Vec<Value>> {
        let Deployment::Cluster(nodes) = &self.deployment else {
            return None;
        };
        let send = |node| async move {
            Result::<_>::Ok(self.dialer.open(node).await?.send(command).await?)
        };
        let replies = join_all(nodes.iter().map(|node| with_timeout(timeout, send(node)))).await;
        Some(replies.into_iter().flatten().collect())
    }

    /// Where it is, without credentials.
    pub(super) fn describe(&self) -> &str {
        &self.description
    }

    pub(super) fn sentinels(&self) -> Option<&Sentinels> {
        if let Deployment::Sentinel(sentinels) = &self.deployment {
            Some(sentinels)
        } else {
            None
        }
    }

    /// `patience` must outlast any command. Callers set the real deadlines.
    pub(super) fn connect(&self, patience: Duration) -> BoxFuture<'_, Result<Connection>> {
        // Unboxed, the client's futures nest deeper than an application's default recursion limit.
        Box::pin(async move {
            Ok(match &self.deployment {
                Deployment::AnyOf(servers) => {
                    Connection::Single(Arc::new(self.dialer.open_any(servers).await?))
                }
                Deployment::Cluster(seeds) => {
                    Connection::Cluster(Arc::new(Router::new(self.dialer.clone(), seeds.clone())))
                }
                Deployment::Sentinel(sentinels) => Connection::Single(Arc::new(
                    self.dialer.open(&sentinels.primary().await?).await?,
                )),
                Deployment::ClusterClient(client) => {
                    let config = ClusterConfig::new().set_response_timeout(patience);
                    Connection::ClusterClient(
                        client.get_async_connection_with_config(config).await?,
                    )
                }
            })
        })
    }

    /// Also returns the server's address, if Sentinel may replace it.
    pub(super) async fn connect_pubsub(&self) -> Result<(PubSub, Option<ConnectionAddr>)> {
        match &self.deployment {
            Deployment::AnyOf(servers) | Deployment::Cluster(servers) => {
                let attempts: Vec<_> = servers
                    .iter()
                    .map(|it| self.dialer.open_pubsub(it))
                    .collect();
                Ok((select_ok(attempts).await?.0, None))
            }
            Deployment::Sentinel(sentinels) => {
                let primary = sentinels.primary().await?;
                Ok((
                    self.dialer.open_pubsub(&primary).await?,
                    Some(primary.addr().clone()),
                ))
            }
            Deployment::ClusterClient(_) => Err(invalid(ONE_NODE_AT_A_TIME)),
        }
    }

    /// Waits until Sentinel names another primary than this one, which may be never.
    pub(super) async fn replaced(&self, address: Option<&ConnectionAddr>) -> BrokerError {
        let Some((sentinels, address)) = self.sentinels().zip(address) else {
            return std::future::pending().await;
        };
        sentinels.replaced(address).await;
        BrokerError::unknown(format!("Sentinel has replaced Redis at {address}"))
    }
}

fn invalid(text: &str) -> Error {
    BrokerError::invalid(text).into()
}

/// Checks the server's version, and returns its mode if it tells.
async fn hello(node: &Node) -> Result<Option<String>> {
    // `HELLO` is open to every user, unlike `INFO`. Its bare form arrived in 6.2.
    match node.query::<HashMap<String, Value>>(&cmd("HELLO")).await {
        Ok(mut hello) => Ok(hello
            .remove("mode")
            .and_then(|mode| error::parse(mode).ok())),
        Err(error) if error.code() == Some("ERR") => refuse_if_old(node).await.map(|()| None),
        Err(error) => Err(error.into()),
    }
}

/// A server without `HELLO` is old, or it is behind a proxy that knows few commands.
async fn refuse_if_old(node: &Node) -> Result<()> {
    let info = node
        .query::<redis::InfoDict>(cmd("INFO").arg("server"))
        .await;
    let Some(version) = info
        .ok()
        .and_then(|info| info.get::<String>("redis_version"))
    else {
        return Ok(());
    };
    if version
        .split('.')
        .map_while(|part| part.parse::<u32>().ok())
        .lt([6, 2])
    {
        return Err(invalid(&format!(
            "the server is Redis {version}, and Clove needs Redis 6.2 or later: upgrade it"
        )));
    }
    Ok(())
}
