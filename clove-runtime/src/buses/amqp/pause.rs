//! An operator's pause, stored as an empty exchange, which no policy or alarm affects.
//!
//! A subscription is paused while `<name>:paused` exists. The broker logs an error for each look at a
//! missing exchange, so one that is not paused has `<name>:running` for its replicas to look at.

use std::sync::Arc;

use lapin::ExchangeKind;
use parking_lot::Mutex;

use super::broker::Broker;
use super::declare::Declarer;
use super::error::Refusal;
use super::topology::{Lane, Queues};
use crate::{BrokerError, Result};

pub(super) struct PauseFlag {
    broker: Arc<Broker>,
    paused: String,
    running: String,
    last_seen: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Paused,
    /// Neither exchange exists, and Clove may not declare one.
    NotSetUp,
}

impl PauseFlag {
    pub(super) fn new(broker: &Arc<Broker>, queues: &Queues) -> Self {
        let name = queues.of(Lane::Main);
        Self {
            broker: Arc::clone(broker),
            paused: format!("{name}:paused"),
            running: format!("{name}:running"),
            last_seen: Mutex::new(State::Running),
        }
    }

    pub(super) async fn is_set(&self) -> Result<bool> {
        let link = &self.broker.consuming;
        let last_seen = *self.last_seen.lock();
        let state = match last_seen {
            State::NotSetUp => last_seen,
            State::Running if link.has_exchange(&self.running).await? => last_seen,
            _ if link.has_exchange(&self.paused).await? => State::Paused,
            _ if self.broker.options.declare => self.mark_running().await?,
            // A resume creates this one first.
            _ if link.has_exchange(&self.running).await? => State::Running,
            _ => State::NotSetUp,
        };
        *self.last_seen.lock() = state;
        Ok(state == State::Paused)
    }

    pub(super) async fn set(&self, is_paused: bool) -> Result<()> {
        self.is_set().await?;
        if *self.last_seen.lock() == State::NotSetUp {
            let problem = format!(
                "with `declare(false)`, pausing needs the exchange {:?}: create it, and restart \
                 the consumers",
                self.running
            );
            return Err(BrokerError::refused(problem).into());
        }
        let (new, old) = if is_paused {
            (&self.paused, &self.running)
        } else {
            (&self.running, &self.paused)
        };
        let declarer = self.declarer().await?;
        declarer.exchange(new, ExchangeKind::Fanout, None).await?;
        declarer.delete_exchange(old).await
    }

    async fn mark_running(&self) -> Result<State> {
        let declarer = self.declarer().await?;
        match declarer
            .exchange(&self.running, ExchangeKind::Fanout, None)
            .await
        {
            // Such a user goes on looking for the other exchange.
            Err(error) if Refusal::of(&error) == Some(Refusal::AccessRefused) => {
                return Ok(State::Running);
            }
            declared => declared?,
        }
        // It would hide a pause that has begun meanwhile.
        if self.broker.consuming.has_exchange(&self.paused).await? {
            declarer.delete_exchange(&self.running).await?;
            return Ok(State::Paused);
        }
        Ok(State::Running)
    }

    async fn declarer(&self) -> Result<Declarer<'_>> {
        Declarer::open(&self.broker.consuming, true).await
    }
}
