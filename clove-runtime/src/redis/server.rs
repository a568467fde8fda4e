//! Finds the server, whatever the deployment, and opens connections to it.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::{ClusterClient, ClusterConfig};
use redis::cluster_async::ClusterConnection;
use redis::sentinel::SentinelClient;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ErrorKind, RedisResult, TlsCertificates, Value, cmd,
};
use tokio::sync::Mutex;

use super::url;
use crate::Result;

pub(super) const ONE_NODE_AT_A_TIME: &str = "Pub/Sub uses one node of a cluster at a time: give it a URL, or a `redis::Client` for any node";

/// The application's own `redis::Client`, `SentinelClient` or `ClusterClient`. Made with `into()`.
///
/// Clove opens its own connections with it, and sets its own deadlines on them. Turn on `nodelay` in
/// its TCP settings: without it, pipelined commands wait for each other.
pub struct Client(pub(super) Target);

impl From<redis::Client> for Client {
    fn from(client: redis::Client) -> Self {
        Self(Target::Nodes { nodes: vec![client], certificates: None })
    }
}

impl From<SentinelClient> for Client {
    fn from(client: SentinelClient) -> Self {
        Self(Target::Sentinel(Box::new(Mutex::new(client))))
    }
}

impl From<ClusterClient> for Client {
    fn from(client: ClusterClient) -> Self {
        Self(Target::Cluster(Box::new(client)))
    }
}

pub(super) enum Target {
    /// One server, or some nodes of a cluster. Never empty.
    Nodes {
        nodes: Vec<redis::Client>,
        certificates: Option<TlsCertificates>,
    },
    Sentinel(Box<Mutex<SentinelClient>>),
    Cluster(Box<ClusterClient>),
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        let reply = match self {
            Self::Single(connection) => connection.send_packed_command(command).await?,
            Self::Cluster(connection) => Box::pin(connection.req_packed_command(command)).await?,
        };
        match reply {
            Value::ServerError(error) => Err(error.into()),
            reply => Ok(reply),
        }
    }
}

impl Target {
    /// Where it is, without credentials.
    pub(super) fn describe(&self) -> String {
        match self {
            Self::Nodes { nodes, .. } => {
                let addresses =
                    nodes.iter().take(3).map(|node| node.get_connection_info().addr().to_string());
                format!("Redis at {}", addresses.collect::<Vec<_>>().join(", "))
            }
            Self::Sentinel(_) => "Redis behind Sentinel".to_owned(),
            Self::Cluster(_) => "the Redis cluster".to_owned(),
        }
    }

    /// `patience` must outlast any command. Callers set the real deadlines.
    pub(super) fn connect(&self, patience: Duration) -> BoxFuture<'_, RedisResult<Connection>> {
        // Unboxed, the client's futures nest deeper than an application's default recursion limit.
        Box::pin(self.open_connection(patience))
    }

    async fn open_connection(&self, patience: Duration) -> RedisResult<Connection> {
        if let Self::Cluster(client) = self {
            let config = ClusterConfig::new().set_response_timeout(patience);
            return client.get_async_connection_with_config(config).await.map(Connection::Cluster);
        }
        let config =
            &AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let open = |node: redis::Client| async move {
            node.get_multiplexed_async_connection_with_config(config).await
        };
        self.on_any_node(open).await.map(Connection::Single)
    }

    /// Opens something on the primary, or on whichever node answers first.
    pub(super) async fn on_any_node<T, F>(
        &self,
        open: impl Fn(redis::Client) -> F,
    ) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        match self {
            Self::Nodes { nodes, .. } => {
                let attempts: Vec<_> =
                    nodes.iter().map(|node| Box::pin(open(node.clone()))).collect();
                Ok(futures_util::future::select_ok(attempts).await?.0)
            }
            Self::Sentinel(client) => {
                let primary = client.lock().await.async_get_client().await?;
                open(primary).await
            }
            Self::Cluster(_) => Err((ErrorKind::InvalidClientConfig, ONE_NODE_AT_A_TIME).into()),
        }
    }

    /// Checks the server's version. If it is a cluster's node, learns the others, so that losing that
    /// one node later does not lose the cluster. Returns whether it is.
    pub(super) async fn survey(&mut self, patience: Duration) -> Result<bool> {
        let mut connection = self.connect(patience).await?;
        let Connection::Single(single) = &mut connection else { return Ok(true) };
        // `HELLO` is open to every user, unlike `INFO`. Its bare form arrived in 6.2.
        let hello = match cmd("HELLO").query_async::<HashMap<String, Value>>(single).await {
            Ok(hello) => hello,
            Err(error) if error.code() == Some("ERR") => {
                return refuse_if_old(single).await.map(|()| false);
            }
            Err(error) => return Err(error.into()),
        };
        let is_cluster = hello.get("mode") == Some(&Value::BulkString(b"cluster".into()));
        match self {
            Self::Nodes { nodes, .. } if is_cluster => {
                let others = cluster_nodes(single, &nodes[0]).await?;
                nodes.extend(others);
            }
            Self::Nodes { .. }
                if hello.get("mode") == Some(&Value::BulkString(b"sentinel".into())) =>
            {
                return Err(
                    "this is a Sentinel: write `redis+sentinel://host:port/<service>`".into()
                );
            }
            Self::Nodes { nodes, .. } if nodes.len() > 1 => {
                return Err(
                    "the URL lists several servers, but they are not a cluster: name one".into()
                );
            }
            _ => {}
        }
        Ok(is_cluster)
    }

    /// For a surveyed cluster: a client that routes each command by its key.
    pub(super) fn into_cluster(self) -> RedisResult<Self> {
        let Self::Nodes { nodes, certificates } = self else { return Ok(self) };
        let mut builder =
            ClusterClient::builder(nodes.iter().map(|node| node.get_connection_info().clone()))
                .tcp_settings(url::tcp_settings())
                // Enough to follow redirects. Longer troubles are for the caller's backoff.
                .retries(4)
                .min_retry_wait(10)
                .max_retry_wait(100);
        if let Some(certificates) = certificates {
            builder = builder.certs(certificates);
        }
        Ok(builder.build().map(Client::from)?.0)
    }
}

/// A server without `HELLO` is old, or it is behind a proxy that knows few commands.
async fn refuse_if_old(connection: &mut MultiplexedConnection) -> Result<()> {
    let info = cmd("INFO").arg("server").query_async::<redis::InfoDict>(connection).await;
    let Some(version) = info.ok().and_then(|info| info.get::<String>("redis_version")) else {
        return Ok(());
    };
    if version.split('.').map_while(|part| part.parse::<u32>().ok()).lt([6, 2]) {
        return Err(format!(
            "the server is Redis {version}, and Clove needs Redis 6.2 or later: upgrade it"
        )
        .into());
    }
    Ok(())
}

async fn cluster_nodes(
    connection: &mut MultiplexedConnection,
    seed: &redis::Client,
) -> Result<Vec<redis::Client>> {
    let ranges: Vec<Vec<Value>> = cmd("CLUSTER").arg("SLOTS").query_async(connection).await?;
    let address = |node: &Value| match node.as_sequence()? {
        [Value::BulkString(host), Value::Int(port), ..] if !host.is_empty() => {
            Some((String::from_utf8(host.clone()).ok()?, u16::try_from(*port).ok()?))
        }
        _ => None,
    };
    let addresses: BTreeSet<_> = ranges.iter().flatten().filter_map(address).collect();
    let seed = seed.get_connection_info();
    let like_seed = |(new_host, new_port)| {
        let mut address = seed.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            (*host, *port) = (new_host, new_port);
        }
        (address != *seed.addr()).then(|| redis::Client::open(seed.clone().set_addr(address)))
    };
    Ok(addresses.into_iter().filter_map(like_seed).collect::<RedisResult<_>>()?)
}
