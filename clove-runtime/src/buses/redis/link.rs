//! The connection that a bus's commands share. It has deadlines, and replaces itself when it fails.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::{Cmd, FromRedisValue, Pipeline, Value, cmd};
use tokio::time::{Instant, sleep, timeout_at};

use super::credentials::Credentials;
use super::failover::FailoverGuard;
use super::fault::{self, Fault};
use super::server::{Client, Connection, Deployment, Purpose, Target};
use crate::adapter::{Backoff, Subscription};
use crate::buses::shared::{Reconnecting, with_timeout};
use crate::{Error, Result};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// A Lua script.
pub(super) struct Script {
    source: &'static str,
    hash: LazyLock<String>,
}

/// A script made of these files, one after the other.
macro_rules! script {
    ($($file:literal),+) => {{
        const SOURCE: &str = concat!($(include_str!($file)),+);
        $crate::buses::redis::link::Script::new(SOURCE, || redis::Script::new(SOURCE).get_hash().into())
    }};
}
pub(super) use script;

impl Script {
    pub(super) const fn new(source: &'static str, hash: fn() -> String) -> Self {
        Self { source, hash: LazyLock::new(hash) }
    }

    /// A command that runs it whether or not the server has it. `keys` keys must follow.
    pub(super) fn command(&self, keys: usize) -> Cmd {
        let mut command = cmd("EVAL");
        command.arg(self.source).arg(keys);
        command
    }
}

pub(super) struct Link {
    pub(super) target: Target,
    pub(super) timeout: Duration,
    shared: Reconnecting<Connection>,
    /// `None` for Pub/Sub, which stores nothing.
    guard: Option<FailoverGuard>,
    /// What looks like one server has refused keys of different slots, so it is a sharding proxy.
    is_proxy: AtomicBool,
}

impl Link {
    /// Fails if the server cannot be reached or used.
    pub(super) fn open(
        client: Client,
        credentials: Option<Credentials>,
        purpose: Purpose,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Self>> {
        // Boxed, so that the client is compiled here and not in each application.
        Box::pin(async move {
            let place = client.describe();
            let found =
                with_timeout(timeout, Target::find(client, credentials, purpose, timeout)).await;
            let link = Self {
                target: found.map_err(|error| format!("cannot use {place}: {error}"))?,
                timeout,
                shared: Reconnecting::default(),
                guard: (purpose == Purpose::Streams).then(FailoverGuard::default),
                is_proxy: false.into(),
            };
            link.connect(link.deadline()).await?;
            Ok(link)
        })
    }

    /// For a command that begins now.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.target.deployment, Deployment::Cluster(_) | Deployment::ClusterClient(_))
    }

    /// Whether a script is known to reach the keys of only one slot.
    pub(super) fn is_sharded(&self) -> bool {
        self.is_cluster() || self.is_proxy.load(Ordering::Relaxed)
    }

    /// A connection of the caller's own, for commands that block for up to `block`.
    pub(super) async fn dedicated(&self, block: Duration) -> Result<Connection, Fault> {
        let connected = with_timeout(self.timeout, self.target.connect(block + self.timeout)).await;
        connected.map_err(|cause| {
            Fault::Unreachable(format!("cannot reach {}: {cause}", self.target.describe()))
        })
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Fault> {
        let reply = self.send(command, self.deadline()).await;
        if reply.as_ref().is_err_and(Fault::is_cross_slot) {
            self.is_proxy.store(true, Ordering::Relaxed);
        }
        fault::parse(reply?)
    }

    /// `arguments` adds the keys, of which there are `keys`, and then the script's arguments.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: usize,
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, Fault> {
        match self.query(arguments(cmd("EVALSHA").arg(&*script.hash).arg(keys))).await {
            Err(fault) if fault.code() == Some("NOSCRIPT") => {
                self.query(arguments(&mut script.command(keys))).await
            }
            result => result,
        }
    }

    pub(super) async fn send(&self, command: &Cmd, deadline: Instant) -> Result<Value, Fault> {
        self.exchange(deadline, |connection| async move { connection.send(command).await }).await
    }

    /// One reply for each command, which may be an error. Not for a cluster.
    pub(super) async fn publish_all(
        &self,
        pipeline: &mut Pipeline,
        deadline: Instant,
    ) -> Result<Vec<Value>, Fault> {
        let guarded = self.guard.as_ref().zip(self.target.sentinels());
        let wait = &guarded.map(|(guard, sentinels)| guard.add_wait(sentinels, pipeline));
        let pipeline = &*pipeline;
        let send = |connection: Arc<Connection>| async move {
            let Connection::Single(node) = &*connection else { return Ok(Vec::new()) };
            let mut replies = node.send_all(pipeline).await?;
            if let Some(((guard, sentinels), wait)) = guarded.zip(wait.as_ref()) {
                guard.confirm(sentinels, &node.address, wait, replies.pop()).await?;
            }
            // So that those which are sent again go to a demoted primary's successor.
            let mut errors = replies.iter().filter(|it| matches!(it, Value::ServerError(_)));
            if errors.any(|it| fault::check(it.clone()).is_err_and(|it| it.spoils_connection())) {
                self.forget(&connection);
            }
            Ok(replies)
        };
        self.exchange(deadline, send).await
    }

    /// Sends until the command has had an effect, has failed for good, or is out of time.
    pub(super) async fn send_patiently(
        &self,
        command: &Cmd,
        deadline: Instant,
    ) -> Result<Value, Fault> {
        let mut failures = 0;
        loop {
            match self.send(command, deadline).await {
                Err(fault) if fault.will_pass() => {
                    failures += 1;
                    let pause = retry_pause(failures);
                    if Instant::now() + pause >= deadline {
                        return Err(fault);
                    }
                    sleep(pause).await;
                }
                result => return result,
            }
        }
    }

    /// The shared connection, opened if there is none.
    pub(super) async fn connect(&self, deadline: Instant) -> Result<Arc<Connection>, Fault> {
        if let Some(sentinels) = self.target.sentinels() {
            self.shared.forget_if(|it| it.address().is_some_and(|at| sentinels.has_replaced(at)));
        }
        if let Some(connection) = self.shared.current() {
            return Ok(connection);
        }
        let dial = || async { Ok(self.dedicated(Duration::ZERO).await?) };
        match timeout_at(deadline, Box::pin(self.shared.get(dial))).await {
            Ok(connected) => connected.map_err(|error| Fault::Unreachable(error.to_string())),
            Err(_) => Err(self.too_late()),
        }
    }

    /// Makes the next command connect afresh.
    pub(super) fn disconnect(&self) {
        self.shared.forget_if(|_| true);
    }

    /// For a command that was sent and ran out of time.
    pub(super) fn silence(&self) -> Fault {
        Fault::NoAnswer(format!(
            "{} did not answer within {:?}",
            self.target.describe(),
            self.timeout
        ))
    }

    /// For a command that ran out of time before it was sent.
    pub(super) fn too_late(&self) -> Fault {
        Fault::Unreachable(self.silence().to_string())
    }

    async fn exchange<T, F>(
        &self,
        deadline: Instant,
        send: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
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
                return Err(self.silence());
            };
            if reply.as_ref().is_err_and(|fault| connection.is_spoiled_by(fault)) {
                self.forget(&connection);
            }
            match reply {
                // It had closed while idle, so nothing was sent.
                Err(Fault::Unreachable(_)) if is_first_try => is_first_try = false,
                reply => return reply,
            }
        }
    }

    fn forget(&self, failed: &Arc<Connection>) {
        self.shared.forget_if(|current| std::ptr::eq(current, &**failed));
    }
}

/// How long a publish waits before it is sent again.
pub(super) fn retry_pause(failures: u32) -> Duration {
    Backoff::RECONNECT.delay(failures).min(Duration::from_millis(250))
}

/// For a boot at which the shared connection opened and a subscription's did not. A server at its limit
/// closes the connection so soon that its reason is often lost.
pub(super) fn no_connection_for(subscription: &Subscription, cause: &Error) -> Error {
    let most = subscription.siblings.len().max(1) + 1;
    format!(
        "{cause}. The bus needs one connection and one for each subscription, up to {most} for each          replica: check that the server's `maxclients` leaves room for them"
    )
    .into()
}
