//! Makes connections: to the first host that answers, and not too often when none does.

use std::io;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lapin::tcp::{AMQPUriTcpExt, RustlsConnector};
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{Connection, ConnectionProperties, ErrorKind};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::error::{Refusal, from_client, kind_of, with_fix};
use crate::adapter::{Backoff, Tls};
use crate::{BrokerError, BrokerErrorKind, Error, Result};

/// `lapin` logs several lines for each failed login, and a wrong password seldom mends itself.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(3);

type Connect = dyn Fn() -> BoxFuture<'static, lapin::Result<Connection>> + Send + Sync;

pub(super) struct Host {
    /// How errors name it.
    pub(super) name: String,
    pub(super) connect: Box<Connect>,
}

pub(super) struct Dialer {
    hosts: Vec<Host>,
    timeout: Duration,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    /// The host that answered last, which is asked first.
    preferred: usize,
    failures: u32,
    /// The last error, and until when it answers for a new attempt.
    failure: Option<(BrokerError, Instant)>,
}

impl Dialer {
    pub(super) fn new(hosts: Vec<Host>, timeout: Duration) -> Self {
        Self {
            hosts,
            timeout,
            history: Mutex::default(),
        }
    }

    pub(super) async fn dial(&self) -> Result<Connection> {
        let mut history = self.history.lock().await;
        if let Some((cause, until)) = &history.failure
            && Instant::now() < *until
        {
            return Err(cause.clone().into());
        }
        let mut errors = Vec::new();
        let hosts = self.hosts.iter().enumerate().cycle();
        for (index, host) in hosts.skip(history.preferred).take(self.hosts.len()) {
            match self.connect_to(host).await {
                Ok(connection) => {
                    *history = History {
                        preferred: index,
                        ..History::default()
                    };
                    return Ok(connection);
                }
                Err(error) => errors.push(error.context(format!("cannot reach {}", host.name))),
            }
        }

        history.failures = history.failures.saturating_add(1);
        let is_refused_login = |error| Refusal::of(error) == Some(Refusal::AccessRefused);
        let pause = if errors.iter().any(is_refused_login) {
            PAUSE_AFTER_REFUSAL
        } else {
            // A publisher that waits for the broker must get a few tries before its deadline.
            Backoff::RECONNECT
                .delay(history.failures)
                .min(self.timeout / 4)
        };
        let error = combine(errors);
        history.failure = Some((error.clone(), Instant::now() + pause));
        Err(error.into())
    }

    async fn connect_to(&self, host: &Host) -> Result<Connection> {
        let no_answer = || BrokerError::unknown(format!("no answer within {:?}", self.timeout));
        let connected = timeout(self.timeout, (host.connect)())
            .await
            .map_err(|_| no_answer())?;
        connected.map_err(|error| match error.kind() {
            ErrorKind::IOError(cause) if cause.kind() == io::ErrorKind::TimedOut => {
                no_answer().with_source(error).into()
            }
            ErrorKind::IOError(_) => BrokerError::not_sent(&error).with_source(error).into(),
            _ => explain_limit(from_client(error)),
        })
    }
}

fn explain_limit(error: Error) -> Error {
    if Refusal::of(&error) == Some(Refusal::LimitReached) {
        return with_fix(
            error,
            "A bus needs three connections in each process: raise the limit",
        );
    }
    error
}

/// One error for all hosts. Its kind and source are those of a host that answered, if one did.
fn combine(errors: Vec<Error>) -> BrokerError {
    let text = errors
        .iter()
        .map(Error::to_string)
        .collect::<Vec<_>>()
        .join("; ");
    match errors
        .into_iter()
        .max_by_key(|error| kind_of(error) == BrokerErrorKind::Refused)
    {
        Some(error) => BrokerError::new(kind_of(&error), text).with_source(error),
        None => BrokerError::invalid("the URL has no host"),
    }
}

/// The hosts of `amqp[s]://[user:password@]host[:port][,host[:port]..][/vhost]`.
pub(super) fn hosts(url: &str, tls: Option<Tls>, timeout: Duration) -> Result<Vec<Host>> {
    // The parser's own errors can quote the password.
    let uris = parse(url.trim()).ok_or(
        "the RabbitMQ URL is not valid: write `amqp://user:password@host:5672/vhost`, with the \
         password percent-encoded and commas between several hosts",
    )?;
    let is_secure = uris.iter().any(|uri| uri.scheme == AMQPScheme::AMQPS);
    let tls = Tls::for_url(tls, is_secure, "amqps")?.unwrap_or_default();
    // `lapin`'s own TLS setup would install a `rustls` provider for the whole process.
    let connector = if is_secure {
        Some(tls.client_config()?.into())
    } else {
        None
    };
    let host = |mut uri: AMQPUri| {
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        // The broker keeps a vanished client's messages until two of these are missed.
        uri.query
            .heartbeat
            .get_or_insert(timeout.as_secs().clamp(1, 30) as u16 * 2);
        uri.query
            .connection_timeout
            .get_or_insert(timeout.as_millis() as u64);
        let connector = connector.clone();
        Host {
            name: format!("RabbitMQ at {}:{}", uri.authority.host, uri.authority.port),
            connect: Box::new(move || connect(uri.clone(), connector.clone()).boxed()),
        }
    };
    Ok(uris.into_iter().map(host).collect())
}

/// One URI for each host.
fn parse(url: &str) -> Option<Vec<AMQPUri>> {
    let (scheme, rest) = url.split_once("://")?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    // Alone, an empty host means this machine. In a list it is a slip.
    if hosts.contains(',') && hosts.split(',').any(str::is_empty) {
        return None;
    }
    hosts
        .split(',')
        .map(|host| format!("{scheme}://{login}{host}{path}").parse().ok())
        .collect()
}

async fn connect(uri: AMQPUri, tls: Option<RustlsConnector>) -> lapin::Result<Connection> {
    let properties = ConnectionProperties::default().with_connection_name("clove".into());
    let Some(tls) = tls else {
        return Connection::connect_uri(uri, properties).await;
    };
    let limit = Duration::from_millis(uri.query.connection_timeout.unwrap_or(u64::MAX));
    let clock = tokio::runtime::Handle::current();
    let open_socket = async move |uri: AMQPUri, runtime| {
        let handshake = async {
            let plain = AMQPUri {
                scheme: AMQPScheme::AMQP,
                ..uri.clone()
            };
            let host = uri.authority.host.trim_matches(['[', ']']);
            plain
                .connect_async(&runtime)
                .await?
                .into_rustls(&tls, host)
                .await
        };
        // `lapin` runs this on a thread of its own, which would outlive a silent server.
        let limited = {
            let _entered = clock.enter();
            timeout(limit, handshake)
        };
        Ok(limited.await.map_err(io::Error::from)??)
    };
    Connection::connector(
        uri,
        lapin::runtime::default_runtime()?,
        open_socket,
        properties,
    )
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_of_a_list_gets_the_login_and_the_virtual_host() {
        let mut rng = fastrand::Rng::with_seed(21);
        for _ in 0..500 {
            let password = crate::text::noise(&mut rng, "a,:@", 1..6);
            let ports: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.u16(1..)).collect();
            let hosts: Vec<_> = ports
                .iter()
                .map(|port| format!("host{port}:{port}"))
                .collect();
            let url = format!(
                "amqp://app:{password}@{}/a,b@c?heartbeat=7",
                hosts.join(",")
            );
            let uris = parse(&url).unwrap();
            assert_eq!(uris.len(), ports.len());
            for (uri, port) in uris.iter().zip(ports) {
                assert_eq!(uri.authority.host, format!("host{port}"));
                assert_eq!(uri.authority.port, port);
                assert_eq!(uri.authority.userinfo.password, password);
                assert_eq!(
                    (uri.vhost.as_str(), uri.query.heartbeat),
                    ("a,b@c", Some(7))
                );
            }
        }
    }

    #[test]
    fn a_list_with_a_bad_host_is_refused() {
        for url in ["amqp://a,,b", "amqp://a,", "amqp://a,b:port", "a,b"] {
            assert!(parse(url).is_none(), "{url}");
        }
    }
}
