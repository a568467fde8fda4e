//! Adds a message to its channel, creating the channel if need be.

use redis::Value;
use tokio::time::Instant;

use super::{RedisStreams, entry, keys};
use crate::adapter::Outgoing;
use crate::buses::redis::fault::{self, Fault};
use crate::buses::redis::link::{Script, script};

static CREATE: Script = script!("scripts/mark.lua", "scripts/create.lua");

impl RedisStreams {
    pub(super) async fn add(&self, message: &Outgoing) -> Result<(), Fault> {
        let options = &self.shared.options;
        let stream = keys::stream(&options.prefix, message.channel());
        let deadline = self.shared.link.deadline();
        loop {
            let command = entry::add_command(&stream, &options.body_field, message);
            let reply = self.gather.send(command, deadline).await;
            // Also after a refusal, since trimming may be what a full server needs.
            self.shared.trim_soon(&stream);
            match reply? {
                Value::BulkString(_) | Value::SimpleString(_) => return Ok(()),
                Value::Nil => Box::pin(self.create(&stream, deadline)).await?,
                _ => return Err(fault::unexpected_reply()),
            }
        }
    }

    async fn create(&self, stream: &str, deadline: Instant) -> Result<(), Fault> {
        let mut command = CREATE.command(2);
        command.arg(stream).arg(keys::mark(stream));
        match self.gather.send(command, deadline).await {
            // Whatever became of the stream, the message was not added.
            Err(Fault::NoAnswer(cause)) => Err(Fault::Unreachable(cause)),
            Ok(_) if Instant::now() >= deadline => Err(self.shared.link.too_late()),
            created => created.map(drop),
        }
    }
}
