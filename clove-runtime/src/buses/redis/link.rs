//! A connection that many commands share. It has deadlines, and replaces itself when it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::{Cmd, FromRedisValue, ToRedisArgs, Value};
use tokio::time::{Instant, timeout_at};

use super::credentials::Credentials;
use super::error::{self, ErrorCode};
use super::script::Script;
use super::server::{Client, Connection, Purpose, Server};
use crate::buses::shared::{Reconnecting, check_durations, with_timeout};
use crate::{BrokerError, BrokerErrorKind, Error, Result, Tls};

/// The options that both buses have.
pub(super) struct ConnectOptions {
    pub(super) timeout: Duration,
    pub(super) tls: Option<Tls>,
    pub(super) credentials: Option<Credentials>,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(5),
            tls: None,
            credentials: None,
        }
    }
}

/// The connection belongs to the runtime of whichever caller finds it missing.
pub(super) struct Link {
    server: Arc<Server>,
    timeout: Duration,
    connection: Reconnecting<Connection>,
    /// What looks like one server has refused keys of different slots, so it is a sharding proxy.
    is_proxy: AtomicBool,
}

impl Link {
    /// Fails if the server cannot be reached or used.
    pub(super) fn open(
        client: Client,
        options: ConnectOptions,
        purpose: Purpose,
    ) -> BoxFuture<'static, Result<Self>> {
        // Boxed, so that the client is compiled here and not in each application.
        Box::pin(async move {
            let ConnectOptions {
                timeout,
                tls,
                credentials,
            } = options;
            check_durations(&[("command_timeout", timeout)])?;
            Tls::refuse_for_own_client(tls.as_ref()).map_err(BrokerError::invalid)?;
            let problem = format!("cannot use {}", client.describe());
            let opening = async {
                let server = Server::find(client, credentials, purpose, timeout).await?;
                let link = Self::new(Arc::new(server), timeout);
                link.connection.get(|| link.server.connect(timeout)).await?;
                Result::<_>::Ok(link)
            };
            let opened = with_timeout(timeout, opening).await;
            opened.map_err(|cause| {
                BrokerError::new(error::kind_of(&cause), problem)
                    .with_source(cause)
                    .into()
            })
        })
    }

    /// A link to the same server, which connects when it is first used.
    pub(super) fn another(&self) -> Self {
        Self::new(Arc::clone(&self.server), self.timeout)
    }

    fn new(server: Arc<Server>, timeout: Duration) -> Self {
        Self {
            server,
            timeout,
            connection: Reconnecting::default(),
            is_proxy: false.into(),
        }
    }

    pub(super) fn server(&self) -> &Server {
        &self.server
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// For a command that begins now.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// Whether a script is known to reach the keys of only one slot.
    pub(super) fn is_sharded(&self) -> bool {
        self.server.is_cluster() || self.is_proxy.load(Ordering::Relaxed)
    }

    /// A connection of the caller's own, for commands that block for up to `block`.
    pub(super) async fn dedicated(&self, block: Duration) -> Result<Connection, BrokerError> {
        let connected = with_timeout(self.timeout, self.server.connect(block + self.timeout)).await;
        connected.map_err(|cause| self.server.unreachable(cause))
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, BrokerError> {
        let reply = self.send(command, self.deadline()).await;
        if reply.as_ref().is_err_and(BrokerError::is_cross_slot) {
            self.is_proxy.store(true, Ordering::Relaxed);
        }
        error::parse(reply?)
    }

    /// Sends the script's source only if the server does not have it.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[&str],
        arguments: impl ToRedisArgs,
    ) -> Result<T, BrokerError> {
        match self.query(script.by_hash(keys).arg(&arguments)).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                self.query(script.by_source(keys).arg(&arguments)).await
            }
            result => result,
        }
    }

    pub(super) async fn send(
        &self,
        command: &Cmd,
        deadline: Instant,
    ) -> Result<Value, BrokerError> {
        self.exchange(deadline, |connection| async move {
            connection.send(command).await
        })
        .await
    }

    /// Runs `send` on the connection, and drops the connection if the result shows that it is bad.
    pub(super) async fn exchange<T, F>(
        &self,
        deadline: Instant,
        send: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, BrokerError>
    where
        F: Future<Output = Result<T, BrokerError>>,
    {
        let mut is_first_try = true;
        loop {
            let connection = self.connect(deadline).await?;
            let sent_at = Instant::now();
            let Ok(reply) = timeout_at(deadline, send(Arc::clone(&connection))).await else {
                // A caller that came with little time left says nothing about the connection.
                if sent_at.elapsed() >= self.timeout / 2 {
                    self.forget(&connection);
                }
                return Err(self.unanswered());
            };
            let Err(error) = reply else { return reply };
            if connection.is_broken_by(&error) {
                self.forget(&connection);
            }
            // A connection that closed while it was idle sent nothing, so a new one gets a try.
            if error.kind() != BrokerErrorKind::NotSent || !is_first_try {
                return Err(error);
            }
            is_first_try = false;
        }
    }

    /// The connection, opened if there is none.
    pub(super) async fn connect(&self, deadline: Instant) -> Result<Arc<Connection>, BrokerError> {
        if let Some(sentinels) = self.server.sentinels() {
            self.connection
                .forget_if(|it| it.address().is_some_and(|at| sentinels.has_replaced(at)));
        }
        if let Some(connection) = self.connection.current() {
            return Ok(connection);
        }
        let dial = || async { Ok(self.dedicated(Duration::ZERO).await?) };
        match timeout_at(deadline, Box::pin(self.connection.get(dial))).await {
            Ok(connected) => connected.map_err(|cause| self.server.unreachable(cause)),
            Err(_) => Err(self.expired_unsent()),
        }
    }

    /// Makes the next command connect afresh.
    pub(super) fn disconnect(&self) {
        self.connection.forget_if(|_| true);
    }

    /// Like [`disconnect`](Self::disconnect), unless `failed` has been replaced already.
    pub(super) fn forget(&self, failed: &Connection) {
        self.connection
            .forget_if(|current| std::ptr::eq(current, failed));
    }

    /// For a command that was sent and ran out of time.
    pub(super) fn unanswered(&self) -> BrokerError {
        let server = self.server.describe();
        BrokerError::unknown(format!("{server} did not answer within {:?}", self.timeout))
    }

    /// For a command that ran out of time before it was sent.
    pub(super) fn expired_unsent(&self) -> BrokerError {
        BrokerError::not_sent(self.unanswered())
    }
}

/// For a boot at which the first connection opened and a subscription's did not. A server at its limit
/// answers `ERR`, and closes the connection so soon that even this is often lost.
pub(super) fn advise_on_maxclients(cause: Error) -> Error {
    if cause
        .find()
        .and_then(BrokerError::code)
        .is_some_and(|code| code != "ERR")
    {
        return cause;
    }
    let advice = format!(
        "{cause}. In each replica the bus needs up to two connections, and one for each \
         subscription: check that the server's `maxclients` leaves room for them"
    );
    BrokerError::new(error::kind_of(&cause), advice)
        .with_source(cause)
        .into()
}
