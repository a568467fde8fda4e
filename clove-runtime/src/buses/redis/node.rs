//! A connection to one server, and how to open one.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_ok};
use redis::aio::{MultiplexedConnection, PubSub};
use redis::io::tcp::socket2::SockRef;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, Pipeline,
    RedisResult, Value,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::credentials::Credentials;
use super::error;
use crate::{BrokerError, Result};

/// It closes when dropped. Callers set the deadlines.
pub(super) struct Node {
    pub(super) address: ConnectionAddr,
    connection: MultiplexedConnection,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Node {
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, BrokerError> {
        error::check(self.send_unchecked(command).await?)
    }

    /// The reply may be an error.
    pub(super) async fn send_unchecked(&self, command: &Cmd) -> Result<Value, BrokerError> {
        let mut connection = self.connection.clone();
        reply_to(connection.send_packed_command(command)).await
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, BrokerError> {
        error::parse(self.send(command).await?)
    }

    /// One reply for each command, which may be an error.
    pub(super) async fn send_all(&self, pipeline: &Pipeline) -> Result<Vec<Value>, BrokerError> {
        let mut connection = self.connection.clone();
        reply_to(connection.send_packed_commands(pipeline, 0, pipeline.len())).await
    }
}

/// A request that fails without waiting found the connection closed, so it was not sent.
async fn reply_to<T>(request: impl Future<Output = RedisResult<T>>) -> Result<T, BrokerError> {
    let mut request = pin!(request);
    match request.as_mut().now_or_never() {
        Some(Err(error)) if error.is_connection_dropped() => {
            Err(BrokerError::not_sent("the connection to Redis has closed").with_source(error))
        }
        Some(reply) => reply.map_err(error::command_failed),
        None => request.await.map_err(error::command_failed),
    }
}

/// Opens connections.
///
/// Its futures are boxed, since the client's nest deeper than an application's default recursion limit.
#[derive(Clone, Default)]
pub(super) struct Dialer {
    /// For a URL with TLS. The `redis` crate's own TLS would choose the whole process's `rustls`
    /// provider, or panic if two are compiled in.
    pub(super) tls: Option<TlsConnector>,
    pub(super) credentials: Option<Credentials>,
}

impl Dialer {
    pub(super) fn open<'a>(&'a self, server: &'a ConnectionInfo) -> BoxFuture<'a, Result<Node>> {
        Box::pin(async move {
            let server = self.with_current_login(server).await?;
            let address = server.addr().clone();
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let mut tasks = Vec::new();
            let connection = if let Some(stream) = self.open_tls(&server).await? {
                let (connection, driver) =
                    MultiplexedConnection::new_with_config(server.redis_settings(), stream, config)
                        .await?;
                tasks.push(AbortOnDropHandle::new(tokio::spawn(driver)));
                connection
            } else {
                let client = redis::Client::open(server)?;
                client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await?
            };
            if let Some(credentials) = self.credentials.clone() {
                let renewing = credentials.keep_logged_in(connection.clone());
                tasks.push(AbortOnDropHandle::new(tokio::spawn(renewing)));
            }
            Ok(Node {
                address,
                connection,
                _tasks: tasks,
            })
        })
    }

    /// Connects to whichever answers first. `servers` must not be empty.
    pub(super) async fn open_any(&self, servers: &[ConnectionInfo]) -> Result<Node> {
        let attempts: Vec<_> = servers.iter().map(|server| self.open(server)).collect();
        Ok(select_ok(attempts).await?.0)
    }

    pub(super) fn open_pubsub<'a>(
        &'a self,
        server: &'a ConnectionInfo,
    ) -> BoxFuture<'a, Result<PubSub>> {
        Box::pin(async move {
            let server = self.with_current_login(server).await?;
            Ok(match self.open_tls(&server).await? {
                Some(stream) => PubSub::new(server.redis_settings(), stream).await?,
                None => redis::Client::open(server)?.get_async_pubsub().await?,
            })
        })
    }

    async fn with_current_login(&self, server: &ConnectionInfo) -> Result<ConnectionInfo> {
        let Some(credentials) = &self.credentials else {
            return Ok(server.clone());
        };
        let (user, password) = credentials.fetch().await?;
        let settings = server
            .redis_settings()
            .clone()
            .set_username(user)
            .set_password(password);
        Ok(server.clone().set_redis_settings(settings))
    }

    /// `None` where the `redis` crate opens the socket.
    async fn open_tls(&self, server: &ConnectionInfo) -> Result<Option<TlsStream<TcpStream>>> {
        let Some(tls) = &self.tls else {
            return Ok(None);
        };
        let ConnectionAddr::TcpTls {
            host,
            port,
            insecure: false,
            ..
        } = server.addr()
        else {
            return Ok(None);
        };
        let socket = TcpStream::connect((host.as_str(), *port)).await?;
        socket.set_nodelay(server.tcp_settings().nodelay())?;
        if let Some(keepalive) = server.tcp_settings().keepalive() {
            SockRef::from(&socket).set_tcp_keepalive(keepalive)?;
        }
        Ok(Some(tls.connect(host.clone().try_into()?, socket).await?))
    }
}

/// The same login and settings, for another server of the deployment.
pub(super) fn at_address(server: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut address = server.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
        &mut address
    {
        new_host.clone_into(host);
        *port = new_port;
    }
    server.clone().set_addr(address)
}
