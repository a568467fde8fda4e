//! A connection that has deadlines, and replaces itself when it fails.

use std::sync::Arc;
use std::time::Duration;

use lapin::options::ConfirmSelectOptions;
use lapin::{Channel, Connection, ErrorKind};
use tokio::time::{sleep, timeout};

use super::dial::Dialer;
use crate::buses::shared::Reconnecting;
use crate::{Error, Result};

const BLOCK_POLL: Duration = Duration::from_millis(20);
const CHANNELS_NEEDED: &str = "Clove needs 5 for each subscription, and 10 more";

/// Clones share the connection.
#[derive(Clone)]
pub(super) struct Link {
    dialer: Arc<Dialer>,
    pub(super) timeout: Duration,
    connection: Arc<Reconnecting<Connection>>,
}

impl Link {
    pub(super) fn new(dialer: Arc<Dialer>, timeout: Duration) -> Self {
        Self { dialer, timeout, connection: Arc::default() }
    }

    /// A link to the same broker, with a connection of its own.
    pub(super) fn another(&self) -> Self {
        Self::new(Arc::clone(&self.dialer), self.timeout)
    }

    /// The broker closes a channel on any error, so each job has its own. Dropping it closes it.
    pub(super) async fn channel(&self) -> Result<Channel> {
        // A task, so that a dead host is found and left even if every caller gives up sooner.
        tokio::spawn(self.clone().open_channel()).await?
    }

    /// Any other request can be slow because of one queue. Opening a channel involves none, so this is
    /// the only deadline that condemns the whole connection.
    async fn open_channel(self) -> Result<Channel> {
        self.connection.forget_if(|connection| !connection.status().connected());
        let connection = self.connection.get(|| self.dialer.dial()).await?;
        let Ok(opened) = timeout(self.timeout, connection.create_channel()).await else {
            self.check_unblocked()?;
            self.connection.forget_if(|current| std::ptr::eq(current, &*connection));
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
        self.ask(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        Ok(channel)
    }

    /// Waits for the broker's answer, up to the deadline.
    pub(super) async fn ask<T, E: Into<Error>>(
        &self,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        timeout(self.timeout, request).await.map_err(|_| self.no_answer())?.map_err(Into::into)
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
            return Err("RabbitMQ is blocking publishers: it is short of memory or disk".into());
        }
        Ok(())
    }

    /// The error for a missed deadline.
    pub(super) fn no_answer(&self) -> Error {
        let silent = || format!("RabbitMQ did not answer within {:?}", self.timeout).into();
        self.check_unblocked().err().unwrap_or_else(silent)
    }

    pub(super) async fn close(&self) {
        let Some(connection) = self.connection.current() else { return };
        self.unless_blocked(self.ask(connection.close(200, "shutting down".into()))).await;
        self.connection.forget_if(|_| true);
    }
}

fn explain_limit(connection: &Connection, error: lapin::Error) -> Error {
    if matches!(error.kind(), ErrorKind::ChannelsLimitReached) {
        let most = connection.configuration().channel_max();
        format!("RabbitMQ's `channel_max` is {most} channels, and {CHANNELS_NEEDED}: raise it")
            .into()
    } else if error.to_string().contains("number of channels") {
        format!("{error}. {CHANNELS_NEEDED}: raise the limit").into()
    } else {
        error.into()
    }
}
