//! A connection that has deadlines, and replaces itself when it fails.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use lapin::options::ConfirmSelectOptions;
use lapin::{Channel, Connection};
use tokio::time::timeout;

use crate::buses::shared::{Reconnecting, with_timeout};
use crate::{Error, Result};

pub(super) type Dial = dyn Fn() -> BoxFuture<'static, lapin::Result<Connection>> + Send + Sync;

pub(super) struct Link {
    dial: Arc<Dial>,
    place: String,
    timeout: Duration,
    connection: Reconnecting<Connection>,
}

impl Link {
    pub(super) fn new(dial: Arc<Dial>, place: String, timeout: Duration) -> Self {
        Self { dial, place, timeout, connection: Reconnecting::default() }
    }

    /// The broker closes a channel on any error, so each job has its own. Dropping it closes it.
    pub(super) async fn channel(&self) -> Result<Channel> {
        self.connection.forget_if(|connection| !connection.status().connected());
        let dialled =
            with_timeout(self.timeout, self.connection.get(|| async { Ok((self.dial)().await?) }))
                .await;
        let connection =
            dialled.map_err(|cause| format!("cannot reach {}: {cause}", self.place))?;
        self.ask(connection.create_channel()).await
    }

    pub(super) async fn confirming_channel(&self) -> Result<Channel> {
        let channel = self.channel().await?;
        self.ask(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        Ok(channel)
    }

    /// Waits for the broker's answer, up to the deadline.
    pub(super) async fn ask<T, E: Into<Error>>(
        &self,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        timeout(self.timeout, request).await.map_err(|_| self.give_up())?.map_err(Into::into)
    }

    pub(super) fn check_unblocked(&self) -> Result<()> {
        match self
            .connection
            .current()
            .is_some_and(|it| it.status().connected() && it.status().blocked())
        {
            true => {
                Err(format!("{} is blocking publishers: it is short of memory or disk", self.place)
                    .into())
            }
            false => Ok(()),
        }
    }

    /// After a missed deadline: drops the connection, unless the broker has said why it is waiting.
    pub(super) fn give_up(&self) -> Error {
        if let Err(blocked) = self.check_unblocked() {
            return blocked;
        }
        let current = self.connection.current();
        self.connection.forget_if(|_| true);
        // Its channels keep it open otherwise. This marks them closed at once.
        if let Some(connection) = current {
            let limit = self.timeout;
            tokio::spawn(
                async move { timeout(limit, connection.close(200, "no answer".into())).await },
            );
        }
        format!("{} did not answer within {:?}", self.place, self.timeout).into()
    }

    pub(super) async fn close(&self) {
        if let Some(connection) = self.connection.current() {
            self.connection.forget_if(|_| true);
            let _ = timeout(self.timeout, connection.close(200, "shutting down".into())).await;
        }
    }
}
