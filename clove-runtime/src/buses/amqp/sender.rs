//! Publishes on one channel, and tells each caller what became of its own message.

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::BasicPublishOptions;
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::error::from_client;
use crate::{BrokerError, Result};

/// A message, and where it goes.
#[derive(Clone)]
pub(super) struct Publish {
    pub(super) exchange: ShortString,
    pub(super) key: ShortString,
    pub(super) body: Bytes,
    pub(super) properties: BasicProperties,
    /// Without this, RabbitMQ confirms a message that no queue takes as if it had stored it.
    pub(super) mandatory: bool,
}

impl Publish {
    pub(super) fn new(exchange: &str, key: &str, body: Bytes, properties: BasicProperties) -> Self {
        let exchange = ShortString::truncated(exchange);
        let key = ShortString::truncated(key);
        Self {
            exchange,
            key,
            body,
            properties,
            mandatory: true,
        }
    }

    pub(super) fn to_queue(queue: &str, body: Bytes, properties: BasicProperties) -> Self {
        Self::new("", queue, body, properties)
    }

    /// An empty message that no queue need take.
    pub(super) fn empty(queue: &str, properties: BasicProperties) -> Self {
        Self {
            mandatory: false,
            ..Self::to_queue(queue, Bytes::new(), properties)
        }
    }
}

pub(super) enum Answer {
    Stored,
    /// No queue is bound for it. It comes back with its properties.
    Unrouted(Box<BasicProperties>),
    /// A queue is full or unavailable. Others may have taken it.
    Refused,
}

struct Request {
    message: Publish,
    answer: oneshot::Sender<lapin::Result<Answer>>,
}

/// Dropping it closes its channel.
pub(super) struct Sender {
    pub(super) opened_at: Instant,
    channel: Channel,
    requests: mpsc::UnboundedSender<Request>,
}

impl Sender {
    /// The channel must have confirms on, and no other publisher.
    pub(super) fn new(channel: Channel) -> Self {
        let (requests, receiver) = mpsc::unbounded_channel();
        tokio::spawn(serve(channel.clone(), receiver));
        Self {
            opened_at: Instant::now(),
            channel,
            requests,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.channel.status().connected() && !self.requests.is_closed()
    }

    /// The caller sets the deadline.
    pub(super) async fn send(&self, message: Publish) -> Result<Answer> {
        let (answer, answered) = oneshot::channel();
        // If the task is gone, so is `answer`, and the wait below fails.
        let _ = self.requests.send(Request { message, answer });
        let answer = answered
            .await
            .map_err(|_| BrokerError::unknown("the channel has closed"))?;
        answer.map_err(from_client)
    }
}

/// `lapin` attaches a returned message to whichever confirm comes next, which is its own or an earlier
/// one. So one task collects every confirm that is ready, and only then looks for each one's return.
async fn serve(channel: Channel, mut requests: mpsc::UnboundedReceiver<Request>) {
    let mut unconfirmed = FuturesUnordered::new();
    let mut returns = Vec::new();
    loop {
        let first = tokio::select! {
            biased;
            Some(first) = unconfirmed.next() => first,
            request = requests.recv() => {
                let Some(request) = request else { return };
                unconfirmed.push(publish(&channel, request));
                continue;
            }
        };
        let mut confirmed = vec![first];
        confirmed.extend(std::iter::from_fn(|| unconfirmed.next().now_or_never()?));
        for (_, confirmation) in &mut confirmed {
            if let Ok(Confirmation::Ack(returned) | Confirmation::Nack(returned)) = confirmation {
                returns.extend(returned.take().map(|returned| returned.delivery));
            }
        }
        for (sent, confirmation) in confirmed {
            let returned = returns.iter().position(|returned| sent.is(returned));
            let answer = confirmation.map(|confirmation| match returned {
                Some(index) => Answer::Unrouted(Box::new(returns.remove(index).properties)),
                None if confirmation.is_ack() => Answer::Stored,
                None => Answer::Refused,
            });
            let _ = sent.answer.send(answer);
        }
    }
}

/// What a return is recognised by.
struct Sent {
    key: ShortString,
    id: Option<ShortString>,
    body: Bytes,
    answer: oneshot::Sender<lapin::Result<Answer>>,
}

impl Sent {
    fn is(&self, returned: &Delivery) -> bool {
        self.id == *returned.properties.message_id()
            && self.key == returned.routing_key
            && self.body == returned.data
    }
}

async fn publish(channel: &Channel, request: Request) -> (Sent, lapin::Result<Confirmation>) {
    let Publish {
        exchange,
        key,
        body,
        properties,
        mandatory,
    } = request.message;
    let id = properties.message_id().clone();
    let options = BasicPublishOptions {
        mandatory,
        immediate: false,
    };
    let written = channel
        .basic_publish(exchange, key.clone(), options, &body, properties)
        .await;
    let confirmation = async { written?.await }.await;
    (
        Sent {
            key,
            id,
            body,
            answer: request.answer,
        },
        confirmation,
    )
}
