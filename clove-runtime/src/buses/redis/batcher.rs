//! Sends concurrent publishes together, so that they share one write and one read.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::{Cmd, Pipeline, Value};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::error::{self, ErrorCode};
use super::failover::FailoverGuard;
use super::link::Link;
use super::server::Connection;
use crate::BrokerError;
use crate::adapter::Backoff;

const MAX_BATCH: usize = 256;
/// Enough to keep Redis busy. With more, the batches are smaller.
const MAX_IN_FLIGHT: usize = 3;
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(250);

struct Request {
    command: Cmd,
    deadline: Instant,
    reply: oneshot::Sender<Result<Value, BrokerError>>,
}

/// Its task ends when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Batcher {
    link: Arc<Link>,
    /// Bounded by the callers, each of which waits for its reply.
    requests: mpsc::UnboundedSender<Request>,
}

impl Batcher {
    /// `guard` is for a bus that stores what it publishes.
    pub(super) fn start(link: Arc<Link>, guard: Option<FailoverGuard>) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(
            Sender {
                link: Arc::clone(&link),
                guard,
            }
            .serve(queue),
        );
        Self { link, requests }
    }

    /// Sends `command()` until it has had an effect, has failed for good, or is out of time. So it
    /// waits out a reconnect or a failover.
    pub(super) async fn send(
        &self,
        command: impl Fn() -> Cmd,
        deadline: Instant,
    ) -> Result<Value, BrokerError> {
        let mut failures = 0;
        loop {
            let reply = self.send_once(command(), deadline).await;
            if !reply.as_ref().is_err_and(BrokerError::is_transient) {
                return reply;
            }
            failures += 1;
            let pause = Backoff::RECONNECT.delay(failures).min(MAX_RETRY_PAUSE);
            if Instant::now() + pause >= deadline {
                return reply;
            }
            Box::pin(sleep(pause)).await;
        }
    }

    async fn send_once(&self, command: Cmd, deadline: Instant) -> Result<Value, BrokerError> {
        // The commands of a batch would belong to different nodes.
        if self.link.server().is_cluster() {
            return Box::pin(self.link.send(&command, deadline)).await;
        }
        let (reply, replied) = oneshot::channel();
        let _ = self.requests.send(Request {
            command,
            deadline,
            reply,
        });
        replied
            .await
            .map_err(|_| BrokerError::unknown("the runtime that the bus was made on has stopped"))?
    }
}

/// The task behind a [`Batcher`].
struct Sender {
    link: Arc<Link>,
    guard: Option<FailoverGuard>,
}

impl Sender {
    async fn serve(self, mut queue: mpsc::UnboundedReceiver<Request>) {
        let mut in_flight = FuturesUnordered::new();
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = in_flight.next() => {}
                received = queue.recv_many(&mut batch, MAX_BATCH), if in_flight.len() < MAX_IN_FLIGHT => match received {
                    0 => return,
                    _ => in_flight.push(self.send_batch(std::mem::take(&mut batch))),
                },
            }
        }
    }

    /// Answers every request by its own deadline.
    async fn send_batch(&self, mut batch: Vec<Request>) {
        batch.sort_by_key(|request| request.deadline);
        let mut batch = VecDeque::from(batch);
        let Some(deadline) = batch.back().map(|last| last.deadline) else {
            return;
        };
        let unsent = || self.link.expired_unsent();
        if let Err(error) = expire_during(self.link.connect(deadline), &mut batch, unsent).await {
            return fail(batch, &error);
        }
        expire(&mut batch, unsent);
        // A caller that has given up would not expect its message to appear later.
        batch.retain(|request| !request.reply.is_closed());
        if batch.is_empty() {
            return;
        }

        let sent = batch.len();
        let mut pipeline = Pipeline::with_capacity(sent + 1);
        for request in &mut batch {
            pipeline.add_command(std::mem::take(&mut request.command));
        }
        let sending = self.send_pipeline(&mut pipeline, deadline);
        match expire_during(sending, &mut batch, || self.link.unanswered()).await {
            Ok(replies) if replies.len() == sent => {
                let expired = sent - batch.len();
                for (request, reply) in batch.into_iter().zip(replies.into_iter().skip(expired)) {
                    let _ = request.reply.send(error::check(reply));
                }
            }
            Ok(_) => fail(batch, &error::unexpected_reply()),
            Err(error) => fail(batch, &error),
        }
    }

    /// One reply for each command, which may be an error.
    async fn send_pipeline(
        &self,
        pipeline: &mut Pipeline,
        deadline: Instant,
    ) -> Result<Vec<Value>, BrokerError> {
        let guarded = self.guard.as_ref().zip(self.link.server().sentinels());
        let wait = &guarded.map(|(guard, sentinels)| guard.add_wait(sentinels, pipeline));
        let pipeline = &*pipeline;
        let send = |connection: Arc<Connection>| async move {
            let Connection::Single(node) = &*connection else {
                return Ok(Vec::new());
            };
            let mut replies = node.send_all(pipeline).await?;
            if let Some(((guard, sentinels), wait)) = guarded.zip(wait.as_ref()) {
                guard
                    .confirm(sentinels, &node.address, wait, replies.pop())
                    .await?;
            }
            // So that those which are sent again go to a demoted primary's successor.
            let mut errors = replies
                .iter()
                .filter(|it| matches!(it, Value::ServerError(_)));
            if errors.any(|it| error::check(it.clone()).is_err_and(|it| it.needs_reconnect())) {
                self.link.forget(&connection);
            }
            Ok(replies)
        };
        self.link.exchange(deadline, send).await
    }
}

/// Runs `work`, and meanwhile fails each request whose deadline passes.
async fn expire_during<T>(
    work: impl Future<Output = T>,
    batch: &mut VecDeque<Request>,
    error: impl Fn() -> BrokerError,
) -> T {
    let mut work = pin!(work);
    while let Some(first) = batch.front() {
        match timeout_at(first.deadline, &mut work).await {
            Ok(output) => return output,
            Err(_) => expire(batch, &error),
        }
    }
    work.await
}

/// Fails the requests whose deadline has passed. `batch` is in the order of their deadlines.
fn expire(batch: &mut VecDeque<Request>, error: impl Fn() -> BrokerError) {
    let now = Instant::now();
    let late = batch.partition_point(|request| request.deadline <= now);
    if late > 0 {
        fail(batch.drain(..late), &error());
    }
}

fn fail(requests: impl IntoIterator<Item = Request>, error: &BrokerError) {
    for request in requests {
        let _ = request.reply.send(Err(error.clone()));
    }
}
