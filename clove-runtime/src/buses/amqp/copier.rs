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

type Done = oneshot::Sender<Result<(), String>>;

/// `lapin` can pin a returned message on the wrong publish. So copies go in rounds, on a channel of their
/// own, and a round with any return fails as a whole.
#[derive(Default)]
pub(super) struct Copier {
    next_round: Mutex<Vec<(Copy, Done)>>,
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
        let mut results = round(link, &mut channel, copies)
            .await
            .map(Vec::into_iter)
            .map_err(|error| error.to_string());
        for done in waiting {
            let _ = done.send(match results.as_mut().map(Iterator::next) {
                Ok(Some(true)) => Ok(()),
                Ok(_) => Err("RabbitMQ refused it: the queue is full or unavailable".to_owned()),
                Err(cause) => Err(cause.clone()),
            });
        }
        Ok(result.await??)
    }
}

/// Says of each copy whether its queue took it.
async fn round(link: &Link, kept: &mut Option<Channel>, copies: Vec<Copy>) -> Result<Vec<bool>> {
    link.check_unblocked()?;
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
    let mut confirming = std::pin::pin!(try_join_all(copies.into_iter().map(publish)));
    let confirmations = loop {
        match link.ask(&mut confirming).await {
            // They arrive when the block ends, and so would any repeat of them.
            Err(_) if link.check_unblocked().is_err() && channel.status().connected() => {}
            confirmed => break confirmed?,
        }
    };
    if let Some(Confirmation::Ack(Some(returned))) =
        confirmations.iter().find(|it| matches!(it, Confirmation::Ack(Some(_))))
    {
        return Err(format!("no queue takes {:?}", returned.routing_key.as_str()).into());
    }
    *kept = Some(channel.clone());
    Ok(confirmations.iter().map(Confirmation::is_ack).collect())
}
