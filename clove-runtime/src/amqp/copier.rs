//! Writes copies to one queue, and knows for certain whether they arrived.

use bytes::Bytes;
use futures_util::future::try_join_all;
use lapin::options::BasicPublishOptions;
use lapin::{BasicProperties, Channel, Confirmation};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::link::Link;
use crate::Result;

pub(super) struct Copy {
    pub(super) exchange: String,
    pub(super) key: String,
    pub(super) body: Bytes,
    pub(super) properties: BasicProperties,
}

/// `lapin` can pin a returned message on the wrong publish. So copies go in rounds, on a channel of their
/// own, and a round with any return fails as a whole.
#[derive(Default)]
pub(super) struct Copier {
    next_round: Mutex<Vec<(Copy, oneshot::Sender<Result<(), String>>)>>,
    channel: tokio::sync::Mutex<Option<Channel>>,
}

impl Copier {
    pub(super) async fn write(&self, link: &Link, copy: Copy) -> Result<()> {
        let (done, mut result) = oneshot::channel();
        self.next_round.lock().push((copy, done));
        let mut channel = tokio::select! {
            biased;
            result = &mut result => return Ok(result??),
            channel = self.channel.lock() => channel,
        };
        // The copies that are ready beside this one join its round.
        tokio::task::yield_now().await;
        let (copies, waiting): (Vec<_>, Vec<_>) = self.next_round.lock().drain(..).unzip();
        let written = round(link, &mut channel, copies).await.map_err(|error| error.to_string());
        waiting.into_iter().for_each(|done| drop(done.send(written.clone())));
        Ok(result.await??)
    }
}

async fn round(link: &Link, kept: &mut Option<Channel>, copies: Vec<Copy>) -> Result<()> {
    let channel = match kept.take().filter(|channel| channel.status().connected()) {
        Some(channel) => channel,
        None => link.confirming_channel().await?,
    };
    let publish = async |Copy { exchange, key, body, properties }| {
        let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
        channel
            .basic_publish(exchange.into(), key.into(), mandatory, &body, properties)
            .await?
            .await
    };
    for confirmation in link.ask(try_join_all(copies.into_iter().map(publish))).await? {
        match confirmation {
            Confirmation::Ack(None) => {}
            Confirmation::Ack(Some(returned)) => {
                return Err(format!("no queue takes {:?}", returned.routing_key.as_str()).into());
            }
            _ => return Err("RabbitMQ refused it: the queue is full or unavailable".into()),
        }
    }
    *kept = Some(channel);
    Ok(())
}
