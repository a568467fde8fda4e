//! JetStream's requests and replies, each with a deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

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

use super::error::{self, Refusal};
use crate::{BrokerError, BrokerErrorKind, Result};

/// A stream or consumer that has no leader ignores a query, so it is sent again this often.
const REPEAT_QUERY: Duration = Duration::from_secs(1);

/// One connection to JetStream. Clones share it.
#[derive(Clone)]
pub(super) struct Api {
    client: Client,
    /// What the subjects of requests begin with.
    prefix: String,
    timeout: Duration,
    can_deduplicate: bool,
    /// Locked while a silent connection is being tested.
    probing: Arc<Mutex<()>>,
}

impl Api {
    pub(super) fn new(client: Client, domain: Option<&str>, timeout: Duration) -> Self {
        let prefix = domain.map_or("$JS.API".to_owned(), |domain| format!("$JS.{domain}.API"));
        let can_deduplicate =
            client.server_info().cluster.is_none() || client.is_server_compatible(2, 10, 14);
        Self {
            client,
            prefix,
            timeout,
            can_deduplicate,
            probing: Arc::default(),
        }
    }

    pub(super) fn client(&self) -> &Client {
        &self.client
    }

    /// In older clusters each server drops repeats by itself, and one that restarts forgets the ids of
    /// deleted messages. It then stores what the others drop, and their copies of the stream differ.
    pub(super) fn can_deduplicate(&self) -> bool {
        self.can_deduplicate
    }

    pub(super) fn subject(&self, operation: &str) -> String {
        format!("{}.{operation}", self.prefix)
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    pub(super) fn check_connected(&self) -> Result<()> {
        if self.client.connection_state() != State::Connected {
            return Err(BrokerError::not_sent("the connection to NATS is down").into());
        }
        Ok(())
    }

    /// How many times the client has connected.
    pub(super) fn connections(&self) -> u64 {
        self.client.statistics().connects.load(Relaxed)
    }

    /// Fails if the client has connected again, which loses whatever was on its way.
    pub(super) fn check_same_connection(&self, connections: u64) -> Result<()> {
        if connections != self.connections() {
            return Err(BrokerError::unknown("the connection to NATS was lost").into());
        }
        Ok(())
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        body: Option<Value>,
    ) -> Result<T> {
        let subject = self.subject(operation);
        let body = Bytes::from(body.map(|body| body.to_string()).unwrap_or_default());
        let deadline = self.deadline();
        let send = || {
            self.request(
                subject.as_str().into(),
                Request::new().payload(body.clone()),
                deadline,
            )
        };
        let is_query = matches!(operation.split('.').nth(1), None | Some("INFO" | "NAMES"));
        let mut requests = FuturesUnordered::from_iter([send()]);
        loop {
            tokio::select! {
                Some(reply) = requests.next() => match reply.and_then(|reply| parse(&reply)) {
                    Err(error) if is_query
                        && error::code(&error) == Some(error::NO_LEADER)
                        && Instant::now() + REPEAT_QUERY < deadline => {}
                    Err(error) if error::kind(&error) == BrokerErrorKind::Unknown => {
                        let fix = format!("If it is up, check that the user may publish to {subject}");
                        return Err(error::with_fix(error, &fix));
                    }
                    answered => return answered,
                },
                () = sleep(REPEAT_QUERY), if is_query => requests.push(send()),
            }
        }
    }

    /// Like `call`, for a reply that says only whether it worked.
    pub(super) async fn command(&self, operation: &str, body: Value) -> Result<()> {
        self.call::<IgnoredAny>(operation, Some(body))
            .await
            .map(drop)
    }

    /// Like `call`, with `None` for what does not exist.
    pub(super) async fn find<T: DeserializeOwned>(
        &self,
        operation: &str,
        body: Option<Value>,
    ) -> Result<Option<T>> {
        match self.call(operation, body).await {
            Err(error) if error.find::<Refusal>().is_some_and(|it| it.code == 404) => Ok(None),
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
    ) -> Result<u64> {
        /// An ordinary subscriber may answer a publish too, but not with these fields.
        #[derive(Deserialize)]
        struct PubAck {
            #[serde(rename = "stream")]
            _stream: IgnoredAny,
            seq: u64,
        }
        let mut request = Request::new().payload(body);
        request.headers = headers;
        let stored: PubAck = parse(&self.request(subject.into(), request, deadline).await?)?;
        // NATS 2.10 answers as for a duplicate, with no sequence, where later releases refuse.
        if stored.seq == 0 {
            let description = "an earlier write with this id was not stored".to_owned();
            let refusal = Refusal {
                code: 409,
                err_code: error::ID_IN_PROCESS,
                description,
            };
            return Err(refusal.into_error());
        }
        Ok(stored.seq)
    }

    /// Fails as `NotSent` if nothing listens on the subject, and as `Invalid` if it is too large.
    pub(super) async fn request(
        &self,
        subject: Subject,
        request: Request,
        deadline: Instant,
    ) -> Result<Bytes> {
        let connections = self.connections();
        let sending = self.client.send_request(subject, request.timeout(None));
        let cause = match timeout_at(deadline, sending).await {
            Ok(Ok(reply)) => return Ok(reply.payload),
            Ok(Err(cause)) => cause,
            Err(_) => {
                self.reconnect_if_silent(connections);
                let text = format!("NATS did not answer within {:?}", self.timeout);
                return Err(BrokerError::unknown(text).into());
            }
        };
        let error = match cause.kind() {
            RequestErrorKind::NoResponders => BrokerError::not_sent(
                "JetStream has no stream or consumer there, or it has no leader",
            ),
            RequestErrorKind::MaxPayloadExceeded => BrokerError::invalid(format_args!(
                "it is too large: with its headers it is over the server's `max_payload` of {} bytes",
                self.client.max_payload()
            )),
            _ => BrokerError::unknown("the request to NATS failed"),
        };
        Err(error.with_source(cause).into())
    }

    /// The client takes minutes to notice a dead link. One slow stream is no reason to drop a live one.
    fn reconnect_if_silent(&self, connections: u64) {
        if connections != self.connections() || self.check_connected().is_err() {
            return;
        }
        let Ok(probing) = Arc::clone(&self.probing).try_lock_owned() else {
            return;
        };
        let client = self.client.clone();
        let limit = self.timeout;
        tokio::spawn(async move {
            // The server itself answers at once that nobody listens there.
            if timeout(limit / 2, client.request(client.new_inbox(), Bytes::new()))
                .await
                .is_err()
            {
                let _ = timeout(limit, client.force_reconnect()).await;
            }
            drop(probing);
        });
    }
}

fn parse<T: DeserializeOwned>(reply: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Failed {
        error: Refusal,
    }
    if let Ok(Failed { error }) = serde_json::from_slice(reply) {
        return Err(error.into_error());
    }
    serde_json::from_slice(reply)
        .map_err(|_| BrokerError::unknown("something other than JetStream answered").into())
}
