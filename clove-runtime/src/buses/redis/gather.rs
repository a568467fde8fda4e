//! Sends concurrent publishes together, so that they share one write and one read.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::{Cmd, Pipeline, Value};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::fault::{self, Fault};
use super::link::{Link, retry_pause};

const MAX_BATCH: usize = 256;
/// Enough to keep Redis busy. With more, the batches are smaller.
const MAX_IN_FLIGHT: usize = 3;

struct Request {
    command: Cmd,
    deadline: Instant,
    reply: oneshot::Sender<Result<Value, Fault>>,
}

impl Request {
    fn answer(self, result: Result<Value, Fault>) {
        let _ = self.reply.send(result);
    }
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

    /// Waits out a reconnect or a failover, up to `deadline`.
    pub(super) async fn send(&self, command: Cmd, deadline: Instant) -> Result<Value, Fault> {
        if self.link.is_cluster() {
            return Box::pin(self.link.send_patiently(&command, deadline)).await;
        }
        let (reply, replied) = oneshot::channel();
        let _ = self.requests.send(Request { command, deadline, reply });
        replied.await.unwrap_or_else(|_| {
            Err(Fault::NoAnswer("the runtime that the bus was made on has stopped".to_owned()))
        })
    }
}

async fn serve(link: Arc<Link>, mut queue: mpsc::UnboundedReceiver<Request>) {
    let mut in_flight = FuturesUnordered::new();
    let mut batch = Vec::new();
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

/// Answers every request by its own deadline, and sends again those that had no effect.
async fn send_batch(link: &Link, mut batch: Vec<Request>) {
    batch.sort_by_key(|request| request.deadline);
    let mut batch = VecDeque::from(batch);
    let mut setback = None;
    for failures in 0.. {
        let Some(deadline) = batch.back().map(|last| last.deadline) else { return };
        let unsent = || setback.clone().unwrap_or_else(|| link.too_late());
        let connecting = async {
            if failures > 0 {
                sleep(retry_pause(failures)).await;
            }
            link.connect(deadline).await
        };
        if let Err(fault) = answer_late_during(connecting, &mut batch, unsent).await {
            answer_late(&mut batch, unsent);
            setback = Some(fault);
            continue;
        }
        answer_late(&mut batch, unsent);
        // A caller that has given up would not expect its message to appear later.
        batch.retain(|request| !request.reply.is_closed());
        setback = send_once(link, &mut batch).await;
    }
}

/// Leaves in `batch` the requests to send again, and returns the reason for one of them.
async fn send_once(link: &Link, batch: &mut VecDeque<Request>) -> Option<Fault> {
    let deadline = batch.back()?.deadline;
    let sent = batch.len();
    let mut pipeline = Pipeline::with_capacity(sent + 1);
    for request in batch.iter_mut() {
        pipeline.add_command(std::mem::take(&mut request.command));
    }
    let sending = link.publish_all(&mut pipeline, deadline);
    let replies = answer_late_during(sending, batch, || link.silence()).await;

    let answered = sent - batch.len();
    let mut replies = replies.map(|replies| replies.into_iter().skip(answered));
    let mut setback = None;
    for (request, command) in
        std::mem::take(batch).into_iter().zip(pipeline.cmd_iter().skip(answered))
    {
        let result = match replies.as_mut().map(Iterator::next) {
            Ok(Some(reply)) => fault::check(reply),
            Ok(None) => Err(Fault::NoAnswer("Redis sent too few replies".to_owned())),
            Err(fault) => Err(fault.clone()),
        };
        match result {
            Err(fault) if fault.will_pass() => {
                batch.push_back(Request { command: command.clone(), ..request });
                setback = Some(fault);
            }
            result => request.answer(result),
        }
    }
    setback
}

async fn answer_late_during<T>(
    work: impl Future<Output = T>,
    batch: &mut VecDeque<Request>,
    fault: impl Fn() -> Fault,
) -> T {
    let mut work = pin!(work);
    while let Some(first) = batch.front() {
        match timeout_at(first.deadline, &mut work).await {
            Ok(output) => return output,
            Err(_) => answer_late(batch, &fault),
        }
    }
    work.await
}

/// Fails the requests whose deadline has passed. `batch` is in the order of their deadlines.
fn answer_late(batch: &mut VecDeque<Request>, fault: impl Fn() -> Fault) {
    let now = Instant::now();
    let late = batch.partition_point(|request| request.deadline <= now);
    for request in batch.drain(..late) {
        request.answer(Err(fault()));
    }
}
