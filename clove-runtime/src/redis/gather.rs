//! Sends concurrent publishes together, so that they share one write and one read.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use redis::{Cmd, Pipeline, Value};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::fault::Fault;
use super::link::Link;

const MAX_BATCH: usize = 256;
/// Enough to keep Redis busy. With more, the batches are smaller.
const MAX_IN_FLIGHT: usize = 3;

struct Request {
    command: Cmd,
    deadline: Instant,
    reply: oneshot::Sender<Result<(), Fault>>,
}

/// Its task ends when it is dropped.
pub(super) struct Gather {
    link: Arc<Link>,
    /// Bounded by the callers, each of which waits for its reply.
    requests: mpsc::UnboundedSender<Request>,
}

impl Gather {
    pub(super) fn new(link: Arc<Link>) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(serve(Arc::clone(&link), queue));
        Self { link, requests }
    }

    /// Waits out a reconnect or a failover, up to the link's timeout.
    pub(super) async fn send(&self, command: Cmd) -> Result<(), Fault> {
        let deadline = Instant::now() + self.link.timeout;
        if self.link.is_cluster() {
            return Box::pin(self.link.send_patiently(&command, deadline)).await.map(drop);
        }
        let (reply, replied) = oneshot::channel();
        let _ = self.requests.send(Request { command, deadline, reply });
        replied.await.unwrap_or_else(|_| {
            Err(Fault::NoAnswer("the runtime that the bus was made on has stopped".to_owned()))
        })
    }
}

async fn serve(link: Arc<Link>, mut queue: mpsc::UnboundedReceiver<Request>) {
    let (mut in_flight, mut batch) = (FuturesUnordered::new(), Vec::new());
    loop {
        tokio::select! {
            biased;
            Some(()) = in_flight.next() => {}
            received = queue.recv_many(&mut batch, MAX_BATCH), if in_flight.len() < MAX_IN_FLIGHT => match received {
                0 => return,
                _ => in_flight.push(send_batch(&link, std::mem::take(&mut batch))),
            },
        }
    }
}

async fn send_batch(link: &Link, mut batch: Vec<Request>) {
    let now = Instant::now();
    // Those that ran out of time in the queue, or whose callers have gone, are certainly not sent.
    for late in batch.extract_if(.., |it| it.reply.is_closed() || it.deadline <= now) {
        let _ = late.reply.send(Err(Fault::Unreachable(format!(
            "{} did not answer earlier publishes",
            link.target.describe()
        ))));
    }
    if batch.is_empty() {
        return;
    }
    let mut pipeline = Pipeline::with_capacity(batch.len());
    for request in &mut batch {
        pipeline.add_command(std::mem::take(&mut request.command));
    }
    let mut replies = link.send_all(&pipeline, batch[0].deadline).await.map(Vec::into_iter);
    let mut again = Vec::new();
    for (Request { deadline, reply, .. }, command) in batch.into_iter().zip(pipeline.cmd_iter()) {
        let result = match replies.as_mut().map(Iterator::next) {
            Ok(Some(Value::ServerError(error))) => Err(redis::RedisError::from(error).into()),
            Ok(Some(_)) => Ok(()),
            Ok(None) => Err(Fault::NoAnswer("Redis sent too few replies".to_owned())),
            Err(fault) => Err(fault.clone()),
        };
        match result {
            Err(fault) if fault.will_pass() && Instant::now() < deadline => {
                again.push(Box::pin(send_again(link, command, deadline, reply)));
            }
            result => drop(reply.send(result)),
        }
    }
    join_all(again).await;
}

async fn send_again(
    link: &Link,
    command: &Cmd,
    deadline: Instant,
    mut reply: oneshot::Sender<Result<(), Fault>>,
) {
    // A caller that has given up would not expect its message to appear later.
    let result = tokio::select! {
        result = link.send_patiently(command, deadline) => result.map(drop),
        () = reply.closed() => return,
    };
    let _ = reply.send(result);
}
