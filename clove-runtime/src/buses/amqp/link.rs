//! A connection that has deadlines, and replaces itself when it fails.

use std::sync::Arc;
use std::time::Duration;

use lapin::options::{ConfirmSelectOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Connection, ErrorKind, ExchangeKind, Queue};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use super::dial::Dialer;
use super::error::{Refusal, from_client, is_missing, with_fix};
use crate::buses::shared::Reconnecting;
use crate::{BrokerError, Error, Result};

const BLOCK_POLL: Duration = Duration::from_millis(20);
const CHANNELS_NEEDED: &str = "Clove needs 5 for each subscription, and 10 more";
const BLOCKED: &str = "RabbitMQ is blocking publishers: it is short of memory or disk";

/// Clones share the connection.
#[derive(Clone)]
pub(super) struct Link {
    dialer: Arc<Dialer>,
    pub(super) timeout: Duration,
    connection: Arc<Reconnecting<Connection>>,
    /// Kept between looks at a queue or an exchange, which come often.
    spare_channel: Arc<Mutex<Option<Channel>>>,
    /// Drives the socket and the heartbeats, so that no handler can stop them.
    runtime: Handle,
}

impl Link {
    pub(super) fn new(dialer: Dialer, timeout: Duration, runtime: Handle) -> Self {
        Self {
            dialer: Arc::new(dialer),
            timeout,
            connection: Arc::default(),
            spare_channel: Arc::default(),
            runtime,
        }
    }

    /// A link to the same broker, with a connection of its own.
    pub(super) fn another(&self) -> Self {
        Self {
            connection: Arc::default(),
            spare_channel: Arc::default(),
            ..self.clone()
        }
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// The broker closes a channel on any error, so each job has its own. Dropping it closes it.
    pub(super) async fn channel(&self) -> Result<Channel> {
        // A task, so that a dead host is found and left even if every caller gives up sooner.
        let opened = self.runtime.spawn(self.clone().open_channel()).await;
        opened.map_err(|error| BrokerError::not_sent("the bus has closed").with_source(error))?
    }

    /// Any other request can be slow because of one queue. Opening a channel involves none, so this is
    /// the only deadline that condemns the whole connection.
    async fn open_channel(self) -> Result<Channel> {
        self.connection
            .forget_if(|connection| !connection.status().connected());
        let connection = self.connection.get(|| self.dialer.dial()).await?;
        let Ok(opened) = timeout(self.timeout, connection.create_channel()).await else {
            self.check_unblocked()?;
            self.connection
                .forget_if(|current| std::ptr::eq(current, &*connection));
            // Its channels keep it open otherwise. This marks them closed at once.
            let limit = self.timeout;
            tokio::spawn(
                async move { timeout(limit, connection.close(200, "no answer".into())).await },
            );
            return Err(self.no_answer());
        };
        opened.map_err(|error| explain_limit(&connection, error))
    }

    pub(super) async fn confirming_channel(&self) -> Result<Channel> {
        self.check_unblocked()?;
        let channel = self.channel().await?;
        self.request(channel.confirm_select(ConfirmSelectOptions::default()))
            .await?;
        Ok(channel)
    }

    /// Waits for the broker's answer, up to the deadline.
    pub(super) async fn request<T>(
        &self,
        request: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T> {
        timeout(self.timeout, request)
            .await
            .map_err(|_| self.no_answer())?
            .map_err(from_client)
    }

    /// Gives several requests one deadline.
    pub(super) async fn with_timeout<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(self.timeout, work)
            .await
            .map_err(|_| self.no_answer())?
    }

    /// If it is missing, the broker closes the channel.
    pub(super) async fn find_queue(&self, channel: &Channel, queue: &str) -> Result<Queue> {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let found =
            self.request(channel.queue_declare(queue.into(), passive, FieldTable::default()));
        found
            .await
            .map_err(|error| error.context(format!("the queue {queue:?} cannot be used")))
    }

    /// How many messages wait in the queue, once it has had what `channel` sent before.
    pub(super) async fn length(&self, channel: &Channel, queue: &str) -> Result<u32> {
        Ok(self.find_queue(channel, queue).await?.message_count())
    }

    pub(super) async fn queue_length(&self, queue: &str) -> Result<u32> {
        let channel = self.spare_channel().await?;
        self.keep_spare(self.length(&channel, queue).await, channel)
    }

    /// `None` if the queue does not exist.
    pub(super) async fn length_if_present(&self, queue: &str) -> Result<Option<u32>> {
        if_present(self.queue_length(queue).await)
    }

    pub(super) async fn has_queue(&self, queue: &str) -> Result<bool> {
        Ok(self.length_if_present(queue).await?.is_some())
    }

    pub(super) async fn consumer_count(&self, queue: &str) -> Result<u32> {
        let channel = self.spare_channel().await?;
        Ok(self
            .keep_spare(self.find_queue(&channel, queue).await, channel)?
            .consumer_count())
    }

    pub(super) async fn find_exchange(&self, name: &str) -> Result<()> {
        let channel = self.spare_channel().await?;
        let passive = ExchangeDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let kind = ExchangeKind::Topic;
        let find = channel.exchange_declare(name.into(), kind, passive, FieldTable::default());
        let found = self.request(find).await;
        self.keep_spare(found, channel)
    }

    pub(super) async fn has_exchange(&self, name: &str) -> Result<bool> {
        Ok(if_present(self.find_exchange(name).await)?.is_some())
    }

    async fn spare_channel(&self) -> Result<Channel> {
        let spare = self.spare_channel.lock().take();
        match spare {
            Some(channel) if channel.status().connected() => Ok(channel),
            _ => self.channel().await,
        }
    }

    fn keep_spare<T>(&self, answer: Result<T>, channel: Channel) -> Result<T> {
        if answer.is_ok() {
            *self.spare_channel.lock() = Some(channel);
        }
        answer
    }

    /// `None` if heartbeats are off, or there is no connection.
    pub(super) fn heartbeat(&self) -> Option<Duration> {
        let seconds = self.connection.current()?.configuration().heartbeat();
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }

    /// Whether the broker has stopped reading from this connection, because of an alarm.
    pub(super) fn is_blocked(&self) -> bool {
        let connection = self.connection.current();
        connection.is_some_and(|it| {
            it.status().blocked() && (it.status().connected() || it.status().closing())
        })
    }

    /// Gives up on `work`, with `None`, once the connection is blocked.
    pub(super) async fn unless_blocked<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let blocked = async {
            while !self.is_blocked() {
                sleep(BLOCK_POLL).await;
            }
        };
        tokio::select! {
            biased;
            () = blocked => None,
            result = work => Some(result),
        }
    }

    pub(super) fn check_unblocked(&self) -> Result<()> {
        if self.is_blocked() {
            return Err(BrokerError::refused(BLOCKED).into());
        }
        Ok(())
    }

    /// The error for a missed deadline.
    pub(super) fn no_answer(&self) -> Error {
        if self.is_blocked() {
            return BrokerError::unknown(BLOCKED).into();
        }
        BrokerError::unknown(format!("RabbitMQ did not answer within {:?}", self.timeout)).into()
    }

    pub(super) async fn close(&self) {
        let Some(connection) = self.connection.current() else {
            return;
        };
        self.unless_blocked(self.request(connection.close(200, "shutting down".into())))
            .await;
        self.connection.forget_if(|_| true);
    }
}

fn if_present<T>(found: Result<T>) -> Result<Option<T>> {
    match found {
        Err(error) if is_missing(&error) => Ok(None),
        found => found.map(Some),
    }
}

fn explain_limit(connection: &Connection, error: lapin::Error) -> Error {
    if matches!(error.kind(), ErrorKind::ChannelsLimitReached) {
        let most = connection.configuration().channel_max();
        let fix = format!("RabbitMQ's `channel_max` is {most}, and {CHANNELS_NEEDED}: raise it");
        return with_fix(from_client(error), &fix);
    }
    let error = from_client(error);
    if Refusal::of(&error) == Some(Refusal::LimitReached) {
        return with_fix(error, &format!("{CHANNELS_NEEDED}: raise the limit"));
    }
    error
}
