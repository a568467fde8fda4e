//! JetStream's requests and replies, each with a deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{error, fmt};

use async_nats::connection::State;
use async_nats::{Client, HeaderMap, Request, RequestErrorKind, Subject};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::Result;

/// A stream or consumer that has no leader ignores a question, so it is asked again this often.
const ASK_AGAIN: Duration = Duration::from_secs(1);

/// JetStream's `err_code`s.
pub(super) mod reason {
    pub(in crate::buses::nats) const NO_PEERS: u16 = 10005;
    pub(in crate::buses::nats) const NO_LEADER: u16 = 10008;
    pub(in crate::buses::nats) const NO_RESOURCES: u16 = 10023;
    pub(in crate::buses::nats) const MAX_CONSUMERS: u16 = 10026;
    pub(in crate::buses::nats) const MAX_STREAMS: u16 = 10027;
    pub(in crate::buses::nats) const WRONG_LAST_SEQUENCE: u16 = 10071;
    pub(in crate::buses::nats) const NOT_CLUSTERED: u16 = 10074;
    pub(in crate::buses::nats) const FILTER_NOT_IN_STREAM: u16 = 10093;
    pub(in crate::buses::nats) const WORK_QUEUE_TAKEN: u16 = 10100;
    pub(in crate::buses::nats) const MAX_BYTES_REQUIRED: u16 = 10113;
    pub(in crate::buses::nats) const NO_TIER: u16 = 10120;
    pub(in crate::buses::nats) const ID_IN_PROCESS: u16 = 10158;
    pub(in crate::buses::nats) const SUBJECT_IN_PROCESS: u16 = 10163;
    pub(in crate::buses::nats) const WRONG_LAST_SEQUENCE_IN_PROCESS: u16 = 10164;
}

/// Why a request has no result.
#[derive(Debug)]
pub(super) enum Fault {
    /// No stream or consumer has that subject.
    NoResponders,
    /// It is over the server's `max_payload`, and was not sent.
    TooLarge(usize),
    Refused {
        code: u16,
        /// One of [`reason`], or another `err_code`.
        reason: u16,
        description: String,
    },
    /// A part of the cluster did not answer the server.
    Unavailable(String),
    /// It may have taken effect.
    NoAnswer(String),
}

impl Fault {
    pub(super) fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { code: 404, .. })
    }

    pub(super) fn reason(&self) -> Option<u16> {
        match self {
            Self::Refused { reason, .. } => Some(*reason),
            _ => None,
        }
    }

    /// Whether the request had no effect, and may work in a moment.
    pub(super) fn is_transient(&self) -> bool {
        matches!(self, Self::NoResponders | Self::Unavailable(_))
            || matches!(self.reason(), Some(reason::NO_LEADER | reason::FILTER_NOT_IN_STREAM))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoResponders => {
                f.write_str("JetStream has no stream or consumer there, or it has no leader")
            }
            Self::TooLarge(limit) => write!(
                f,
                "it is too large: with its headers it is over the server's `max_payload` of {limit} bytes"
            ),
            Self::Refused { description, .. } => write!(f, "JetStream refused: {description}"),
            Self::Unavailable(text) | Self::NoAnswer(text) => f.write_str(text),
        }
    }
}

impl error::Error for Fault {}

pub(super) struct Api {
    pub(super) client: Client,
    /// What the subjects of requests begin with.
    prefix: String,
    timeout: Duration,
    /// Locked while a silent connection is being tested.
    probing: Arc<Mutex<()>>,
}

#[derive(Deserialize)]
struct Refusal {
    code: u16,
    #[serde(default)]
    err_code: u16,
    #[serde(default)]
    description: String,
}

/// An ordinary subscriber may answer a publish too. This tells a stream's answer from that.
#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "stream")]
    _stream: IgnoredAny,
    seq: u64,
}

impl Api {
    pub(super) fn new(client: Client, domain: Option<&str>, timeout: Duration) -> Self {
        let prefix = domain.map_or("$JS.API".to_owned(), |domain| format!("$JS.{domain}.API"));
        Self { client, prefix, timeout, probing: Arc::default() }
    }

    pub(super) fn subject(&self, operation: &str) -> String {
        format!("{}.{operation}", self.prefix)
    }

    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    pub(super) fn check_connected(&self) -> Result<()> {
        if self.client.connection_state() == State::Connected {
            Ok(())
        } else {
            Err("the connection to NATS is down".into())
        }
    }

    /// How many times the client has connected. Whatever was on its way is lost at each change.
    pub(super) fn connections(&self) -> u64 {
        self.client.statistics().connects.load(Relaxed)
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        body: Option<Value>,
    ) -> Result<T, Fault> {
        let subject = self.subject(operation);
        let body = Bytes::from(body.map(|body| body.to_string()).unwrap_or_default());
        let deadline = self.deadline();
        let send = || {
            self.request(subject.as_str().into(), Request::new().payload(body.clone()), deadline)
        };
        let is_question = matches!(operation.split('.').nth(1), None | Some("INFO" | "NAMES"));
        let mut requests = FuturesUnordered::from_iter([send()]);
        loop {
            tokio::select! {
                Some(reply) = requests.next() => match reply.and_then(|reply| parse(&reply)) {
                    Err(fault) if is_question
                        && fault.reason() == Some(reason::NO_LEADER)
                        && Instant::now() + ASK_AGAIN < deadline => {}
                    Err(Fault::NoAnswer(text)) => {
                        let hint = format!("If it is up, check that the user may publish to {subject}");
                        return Err(Fault::NoAnswer(format!("{text}. {hint}")));
                    }
                    answered => return answered,
                },
                () = sleep(ASK_AGAIN), if is_question => requests.push(send()),
            }
        }
    }

    /// Like `call`, with `None` for what does not exist.
    pub(super) async fn find<T: DeserializeOwned>(
        &self,
        operation: &str,
        body: Option<Value>,
    ) -> Result<Option<T>, Fault> {
        match self.call(operation, body).await {
            Err(fault) if fault.is_not_found() => Ok(None),
            found => found.map(Some),
        }
    }

    /// Returns the message's sequence in its stream.
    pub(super) async fn store(
        &self,
        subject: &str,
        headers: Option<HeaderMap>,
        body: Bytes,
        deadline: Instant,
    ) -> Result<u64, Fault> {
        let mut request = Request::new().payload(body);
        request.headers = headers;
        let stored: Stored = parse(&self.request(subject.into(), request, deadline).await?)?;
        // NATS 2.10 answers as for a duplicate, with no sequence, where later releases refuse.
        if stored.seq == 0 {
            let description = "an earlier write with this id was not stored".to_owned();
            return Err(Fault::Refused { code: 409, reason: reason::ID_IN_PROCESS, description });
        }
        Ok(stored.seq)
    }

    /// Sends each of these to a delivery's ack subject. A consumer takes them in order, so its answer to
    /// the last covers all.
    pub(super) async fn signal(&self, signals: Vec<(Subject, Bytes)>) -> Result<(), Fault> {
        let (deadline, connections, mut signals) =
            (self.deadline(), self.connections(), signals.into_iter());
        let Some((last_subject, last)) = signals.next_back() else { return Ok(()) };
        let consumer = super::wire::consumer_of(&last_subject);
        let sending = async {
            for (subject, signal) in signals {
                self.client
                    .publish(subject, signal)
                    .await
                    .map_err(|error| Fault::NoAnswer(error.to_string()))?;
            }
            Ok(())
        };
        timeout_at(deadline, sending).await.map_err(|_| self.silence())??;
        match self.request(last_subject, Request::new().payload(last), deadline).await {
            _ if connections != self.connections() => {
                Err(Fault::NoAnswer("the connection to NATS was lost".to_owned()))
            }
            Err(Fault::NoResponders) => self.unless_gone(&consumer.unwrap_or_default()).await,
            answered => answered.map(drop),
        }
    }

    /// A consumer that is gone waits for no ack. One that is electing a leader must be told again.
    async fn unless_gone(&self, consumer: &str) -> Result<(), Fault> {
        let info = self.find::<IgnoredAny>(&format!("CONSUMER.INFO.{consumer}"), None).await?;
        info.map_or(Ok(()), |_| Err(Fault::NoResponders))
    }

    async fn request(
        &self,
        subject: Subject,
        request: Request,
        deadline: Instant,
    ) -> Result<Bytes, Fault> {
        let connections = self.connections();
        let reply =
            timeout_at(deadline, self.client.send_request(subject, request.timeout(None))).await;
        match reply.map(|reply| reply.map_err(|error| (error.kind(), error))) {
            Ok(Ok(message)) => Ok(message.payload),
            Ok(Err((RequestErrorKind::NoResponders, _))) => Err(Fault::NoResponders),
            Ok(Err((RequestErrorKind::MaxPayloadExceeded, _))) => {
                Err(Fault::TooLarge(self.client.max_payload()))
            }
            Ok(Err((_, error))) => {
                Err(Fault::NoAnswer(format!("the request to NATS failed: {error}")))
            }
            Err(_) => {
                self.reconnect_if_silent(connections);
                Err(self.silence())
            }
        }
    }

    /// The client takes minutes to notice a dead link. One slow stream is no reason to drop a live one.
    fn reconnect_if_silent(&self, connections: u64) {
        if connections != self.connections() || self.check_connected().is_err() {
            return;
        }
        let Ok(probing) = Arc::clone(&self.probing).try_lock_owned() else { return };
        let (client, limit) = (self.client.clone(), self.timeout);
        tokio::spawn(async move {
            // The server itself answers at once that nobody listens there.
            if timeout(limit / 2, client.request(client.new_inbox(), Bytes::new())).await.is_err() {
                let _ = timeout(limit, client.force_reconnect()).await;
            }
            drop(probing);
        });
    }

    fn silence(&self) -> Fault {
        Fault::NoAnswer(format!("NATS did not answer within {:?}", self.timeout))
    }
}

fn parse<T: DeserializeOwned>(reply: &[u8]) -> Result<T, Fault> {
    #[derive(Deserialize)]
    struct Failed {
        error: Refusal,
    }
    if let Ok(Failed { error: Refusal { code, err_code, description } }) =
        serde_json::from_slice(reply)
    {
        return Err(Fault::Refused { code, reason: err_code, description });
    }
    serde_json::from_slice(reply)
        .map_err(|_| Fault::NoAnswer("something other than JetStream answered".to_owned()))
}
