//! The connection that a bus's commands share. It has deadlines, and replaces itself when it fails.

use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::{Cmd, FromRedisValue, Pipeline, RedisResult, Value, cmd};
use tokio::time::{Instant, sleep, timeout_at};

use super::fault::Fault;
use super::server::{Client, Connection, Target};
use crate::Result;
use crate::adapter::{Backoff, Redial, within};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// A Lua script.
pub(super) struct Script {
    source: &'static str,
    hash: LazyLock<String>,
}

macro_rules! script {
    ($file:literal) => {
        $crate::redis::link::Script::new(include_str!($file), || {
            redis::Script::new(include_str!($file)).get_hash().into()
        })
    };
}
pub(super) use script;

impl Script {
    pub(super) const fn new(source: &'static str, hash: fn() -> String) -> Self {
        Self { source, hash: LazyLock::new(hash) }
    }
}

pub(super) struct Link {
    pub(super) target: Target,
    pub(super) timeout: Duration,
    shared: Redial<Connection>,
}

impl Link {
    /// Fails if the server cannot be reached or used. `by_key` routes a cluster's commands by key.
    pub(super) fn open(
        client: Client,
        limit: Duration,
        by_key: bool,
    ) -> BoxFuture<'static, Result<Self>> {
        // Boxed, so that the client is compiled here and not in each application.
        Box::pin(Self::connect(client, limit, by_key))
    }

    async fn connect(Client(mut target): Client, limit: Duration, by_key: bool) -> Result<Self> {
        let place = target.describe();
        let surveyed = within(limit, target.survey(limit)).await;
        if surveyed.map_err(|error| format!("cannot use {place}: {error}"))? && by_key {
            target = target.into_cluster()?;
        }
        let link = Self { target, timeout: limit, shared: Redial::default() };
        link.shared(Instant::now() + limit).await?;
        Ok(link)
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.target, Target::Cluster(_))
    }

    /// A connection of the caller's own, for commands that block for up to `block`.
    pub(super) async fn dedicated(&self, block: Duration) -> Result<Connection, Fault> {
        let connected = within(self.timeout, self.target.connect(block + self.timeout)).await;
        connected.map_err(|cause| {
            Fault::Unreachable(format!("cannot reach {}: {cause}", self.target.describe()))
        })
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Fault> {
        let reply = self.send(command, Instant::now() + self.timeout).await?;
        let unexpected =
            |_| Fault::NoAnswer("Redis sent a reply of an unexpected shape".to_owned());
        T::from_redis_value(reply).map_err(unexpected)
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
                self.query(arguments(cmd("EVAL").arg(script.source).arg(keys))).await
            }
            result => result,
        }
    }

    pub(super) async fn send(&self, command: &Cmd, deadline: Instant) -> Result<Value, Fault> {
        self.exchange(deadline, |mut connection| async move { connection.send(command).await })
            .await
    }

    /// One reply for each command. Not for a cluster, whose client would resend all of them when one
    /// is redirected.
    pub(super) async fn send_all(
        &self,
        pipeline: &Pipeline,
        deadline: Instant,
    ) -> Result<Vec<Value>, Fault> {
        let send = |connection| async move {
            let Connection::Single(mut connection) = connection else { return Ok(Vec::new()) };
            connection.send_packed_commands(pipeline, 0, pipeline.len()).await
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
                    let pause = Backoff::RECONNECT.delay(failures).min(Duration::from_millis(250));
                    if Instant::now() + pause >= deadline {
                        return Err(fault);
                    }
                    sleep(pause).await;
                }
                result => return result,
            }
        }
    }

    /// Makes the next command connect afresh.
    pub(super) fn disconnect(&self) {
        self.shared.forget_if(|_| true);
    }

    async fn exchange<T, F>(
        &self,
        deadline: Instant,
        send: impl Fn(Connection) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = RedisResult<T>>,
    {
        loop {
            let connection = self.shared(deadline).await?;
            let mut reply = pin!(send(Connection::clone(&connection)));
            let reply = match reply.as_mut().now_or_never() {
                // It had closed while idle, so nothing was sent.
                Some(Err(error)) if error.is_connection_dropped() && Instant::now() < deadline => {
                    self.forget(&connection);
                    continue;
                }
                Some(reply) => reply.map_err(Fault::from),
                None => timeout_at(deadline, reply)
                    .await
                    .map_or_else(|_| Err(self.silence()), |it| Ok(it?)),
            };
            if reply.as_ref().is_err_and(Fault::spoils_connection) {
                self.forget(&connection);
            }
            return reply;
        }
    }

    fn silence(&self) -> Fault {
        Fault::NoAnswer(format!(
            "{} did not answer within {:?}",
            self.target.describe(),
            self.timeout
        ))
    }

    fn forget(&self, failed: &Arc<Connection>) {
        self.shared.forget_if(|current| std::ptr::eq(current, &**failed));
    }

    async fn shared(&self, deadline: Instant) -> Result<Arc<Connection>, Fault> {
        if let Some(connection) = self.shared.current() {
            return Ok(connection);
        }
        let dial = || async { Ok(self.dedicated(Duration::ZERO).await?) };
        match timeout_at(deadline, Box::pin(self.shared.get(dial))).await {
            Ok(connected) => connected.map_err(|error| Fault::Unreachable(error.to_string())),
            Err(_) => Err(Fault::Unreachable(self.silence().to_string())),
        }
    }
}
