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

struct Request {
    command: Cmd,
    deadline: Instant,
    reply: oneshot::Sender<Result<Value, BrokerError>>,
}

impl Request {
    fn answer(self, result: Result<Value, BrokerError>) {
        let _ = self.reply.send(result);
    }
}

/// Its task ends when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Batcher {
    link: Arc<Link>,
    /// Bounded by the callers, each of which waits for its reply.
    requests: mpsc::UnboundedSender<Request>,
}

impl Batcher {
    pub(super) fn for_streams(link: Arc<Link>) -> Self {
        Self::start(link, Some(FailoverGuard::default()))
    }

    /// Pub/Sub stores nothing that a failover could lose.
    pub(super) fn for_pubsub(link: Arc<Link>) -> Self {
        Self::start(link, None)
    }

    fn start(link: Arc<Link>, guard: Option<FailoverGuard>) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(Sender { link: Arc::clone(&link), guard }.serve(queue));
        Self { link, requests }
    }

    /// Waits out a reconnect or a failover, up to `deadline`.
    pub(super) async fn send(&self, command: Cmd, deadline: Instant) -> Result<Value, BrokerError> {
        if self.link.server().is_cluster() {
            return Box::pin(self.send_alone(&command, deadline)).await;
        }
        let (reply, replied) = oneshot::channel();
        let _ = self.requests.send(Request { command, deadline, reply });
        replied.await.unwrap_or_else(|_| {
            Err(BrokerError::unknown("the runtime that the bus was made on has stopped"))
        })
    }

    /// For a cluster, where the commands of a batch would belong to different nodes.
    async fn send_alone(&self, command: &Cmd, deadline: Instant) -> Result<Value, BrokerError> {
        let mut failures = 0;
        loop {
            let reply = self.link.send(command, deadline).await;
            if !reply.as_ref().is_err_and(BrokerError::is_transient) {
                return reply;
            }
            failures += 1;
            let pause = retry_pause(failures);
            if Instant::now() + pause >= deadline {
                return reply;
            }
            sleep(pause).await;
        }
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

    /// Answers every request by its own deadline, and sends again those that had no effect.
    async fn send_batch(&self, mut batch: Vec<Request>) {
        let link = &self.link;
        batch.sort_by_key(|request| request.deadline);
        let mut batch = VecDeque::from(batch);
        let mut last_error = None;
        for failures in 0.. {
            let Some(deadline) = batch.back().map(|last| last.deadline) else { return };
            let unsent = || last_error.clone().unwrap_or_else(|| link.expired_unsent());
            let connecting = async {
                if failures > 0 {
                    sleep(retry_pause(failures)).await;
                }
                link.connect(deadline).await
            };
            if let Err(error) = expire_during(connecting, &mut batch, unsent).await {
                expire(&mut batch, unsent);
                last_error = Some(error);
                continue;
            }
            expire(&mut batch, unsent);
            // A caller that has given up would not expect its message to appear later.
            batch.retain(|request| !request.reply.is_closed());
            last_error = self.send_once(&mut batch).await;
        }
    }

    /// Leaves in `batch` the requests to send again, and returns the reason for one of them.
    async fn send_once(&self, batch: &mut VecDeque<Request>) -> Option<BrokerError> {
        let deadline = batch.back()?.deadline;
        let sent = batch.len();
        let mut pipeline = Pipeline::with_capacity(sent + 1);
        for request in batch.iter_mut() {
            pipeline.add_command(std::mem::take(&mut request.command));
        }
        let sending = self.send_pipeline(&mut pipeline, deadline);
        let replies = expire_during(sending, batch, || self.link.unanswered()).await;

        let answered = sent - batch.len();
        let mut replies = replies.map(|replies| replies.into_iter().skip(answered));
        let mut last_error = None;
        for (request, command) in
            std::mem::take(batch).into_iter().zip(pipeline.cmd_iter().skip(answered))
        {
            let result = match replies.as_mut().map(Iterator::next) {
                Ok(Some(reply)) => error::check(reply),
                Ok(None) => Err(BrokerError::unknown("Redis sent too few replies")),
                Err(error) => Err(error.clone()),
            };
            match result {
                Err(error) if error.is_transient() => {
                    batch.push_back(Request { command: command.clone(), ..request });
                    last_error = Some(error);
                }
                result => request.answer(result),
            }
        }
        last_error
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
            let Connection::Single(node) = &*connection else { return Ok(Vec::new()) };
            let mut replies = node.send_all(pipeline).await?;
            if let Some(((guard, sentinels), wait)) = guarded.zip(wait.as_ref()) {
                guard.confirm(sentinels, &node.address, wait, replies.pop()).await?;
            }
            // So that those which are sent again go to a demoted primary's successor.
            let mut errors = replies.iter().filter(|it| matches!(it, Value::ServerError(_)));
            if errors.any(|it| error::check(it.clone()).is_err_and(|it| it.needs_reconnect())) {
                self.link.forget(&connection);
            }
            Ok(replies)
        };
        self.link.exchange(deadline, send).await
    }
}

/// How long a publish waits before it is sent again.
fn retry_pause(failures: u32) -> Duration {
    Backoff::RECONNECT.delay(failures).min(Duration::from_millis(250))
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
    for request in batch.drain(..late) {
        request.answer(Err(error()));
    }
}
