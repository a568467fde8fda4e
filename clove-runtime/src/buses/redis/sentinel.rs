//! Asks the Sentinels which server is the primary, and notices when that changes.
//!
//! Only the Sentinel that leads a failover knows of it at first, so every one of them is asked.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::sentinel::SentinelClient;
use redis::{ConnectionAddr, ConnectionInfo, Pipeline, Value, cmd};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::error;
use super::node::{Dialer, Node, at_address};
use crate::buses::shared::{Reconnecting, with_timeout};
use crate::{BrokerError, BrokerErrorKind, Result};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PATIENCE: Duration = Duration::from_secs(2);

/// What Sentinel says about one server.
type Record = HashMap<String, String>;

/// A primary and its replicas, as the application names them.
pub(super) struct Service {
    pub(super) name: String,
    /// Never empty.
    pub(super) sentinels: Vec<ConnectionInfo>,
    /// How to log in to the primary. Its address is not used.
    pub(super) primary: ConnectionInfo,
}

impl Service {
    /// The client does not tell its service's name, so that is found by its primary's address.
    pub(super) async fn of(client: &mut SentinelClient) -> Result<Self> {
        let primary = client
            .async_get_client()
            .await?
            .get_connection_info()
            .clone();
        let sentinel = client
            .async_get_sentinel_client()
            .await?
            .get_connection_info()
            .clone();
        let node = Dialer::default().open(&sentinel).await?;
        let services: Vec<Record> = node.query(cmd("SENTINEL").arg("MASTERS")).await?;
        let is_ours = |record: &Record| {
            server_in(record, &primary).is_some_and(|it| it.addr() == primary.addr())
        };
        let name = services
            .into_iter()
            .find(is_ours)
            .and_then(|mut it| it.remove("name"));
        let name = name.ok_or_else(|| {
            BrokerError::not_sent("the Sentinels disagree on the primary: try again")
        })?;
        Ok(Self {
            name,
            sentinels: vec![sentinel],
            primary,
        })
    }
}

/// The service, as the Sentinels see it.
#[derive(Clone)]
pub(super) struct View {
    pub(super) primary: ConnectionInfo,
    /// A replica is being promoted, and may have stopped following `primary` already.
    pub(super) is_failing_over: bool,
    pub(super) replicas: u64,
    /// Each failover raises it.
    epoch: u64,
}

pub(super) struct Sentinels {
    group: Arc<Group>,
    _polling: AbortOnDropHandle<()>,
}

impl Sentinels {
    /// `own_client` is asked for another Sentinel when none that is known answers.
    pub(super) async fn watch(
        service: Service,
        own_client: Option<Box<SentinelClient>>,
        dialer: &Dialer,
        timeout: Duration,
    ) -> Result<Self> {
        let group = Arc::new(Group {
            members: Mutex::new(service.sentinels.iter().cloned().map(Member::new).collect()),
            service,
            // Sentinels have a login of their own.
            dialer: Dialer {
                credentials: None,
                ..dialer.clone()
            },
            patience: MAX_PATIENCE.min(timeout / 3),
            latest: watch::Sender::new(None),
        });
        group.query(group.all()).await?;
        group.discover().await;
        let polling = tokio::spawn(Arc::clone(&group).poll(own_client));
        Ok(Self {
            group,
            _polling: AbortOnDropHandle::new(polling),
        })
    }

    /// Asks those that have been answering. `None` if none does.
    pub(super) async fn view(&self) -> Option<View> {
        self.group.query(self.group.answering()).await.ok()
    }

    pub(super) async fn primary(&self) -> Result<ConnectionInfo> {
        let view = match self.view().await {
            Some(view) => view,
            None => self.group.query(self.group.all()).await?,
        };
        if view.is_failing_over {
            return Err(BrokerError::not_sent("a failover is under way").into());
        }
        Ok(view.primary)
    }

    /// As of the latest answer.
    pub(super) fn replicas(&self) -> u64 {
        self.group
            .latest
            .borrow()
            .as_ref()
            .map_or(0, |view| view.replicas)
    }

    /// As of the latest answer.
    pub(super) fn has_replaced(&self, primary: &ConnectionAddr) -> bool {
        self.group
            .latest
            .borrow()
            .as_ref()
            .is_some_and(|view| view.primary.addr() != primary)
    }

    pub(super) async fn replaced(&self, primary: &ConnectionAddr) {
        let mut answers = self.group.latest.subscribe();
        while !self.has_replaced(primary) && answers.changed().await.is_ok() {}
    }
}

struct Group {
    service: Service,
    dialer: Dialer,
    patience: Duration,
    /// Those that the application named, and those that they know.
    members: Mutex<Vec<Arc<Member>>>,
    latest: watch::Sender<Option<View>>,
}

struct Member {
    server: ConnectionInfo,
    connection: Reconnecting<Node>,
    /// Until it answers a poll again, nobody else waits for it.
    is_silent: AtomicBool,
}

impl Member {
    fn new(server: ConnectionInfo) -> Arc<Self> {
        Arc::new(Self {
            server,
            connection: Reconnecting::default(),
            is_silent: false.into(),
        })
    }
}

impl Group {
    fn all(&self) -> Vec<Arc<Member>> {
        self.members.lock().clone()
    }

    fn answering(&self) -> Vec<Arc<Member>> {
        let mut members = self.all();
        members.retain(|member| !member.is_silent.load(Ordering::Relaxed));
        members
    }

    async fn poll(self: Arc<Self>, mut own_client: Option<Box<SentinelClient>>) {
        loop {
            sleep(POLL_INTERVAL).await;
            if self.query(self.all()).await.is_ok() {
                self.discover().await;
            } else if let Some(client) = &mut own_client
                && let Ok(found) =
                    with_timeout(MAX_PATIENCE * 2, client.async_get_sentinel_client()).await
            {
                self.add([found.get_connection_info().clone()]);
            }
        }
    }

    /// The newest view that any of them has.
    async fn query(&self, members: Vec<Arc<Member>>) -> Result<View> {
        let answers = join_all(members.iter().map(|member| self.query_one(member))).await;
        let views = answers.iter().flatten();
        let Some(newest) =
            views.max_by_key(|view| (view.epoch, view.is_failing_over, view.replicas))
        else {
            let errors: Vec<_> = answers.into_iter().filter_map(Result::err).collect();
            let kind = errors
                .first()
                .map_or(BrokerErrorKind::NotSent, error::kind_of);
            let causes: Vec<_> = errors.iter().map(ToString::to_string).collect();
            let text = format!("no Sentinel answered: {}", causes.join("; "));
            return Err(BrokerError::new(kind, text).into());
        };
        self.latest.send_replace(Some(newest.clone()));
        Ok(newest.clone())
    }

    async fn query_one(&self, member: &Member) -> Result<View> {
        let mut commands = redis::pipe();
        for command in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            commands
                .cmd("SENTINEL")
                .arg(command)
                .arg(&self.service.name);
        }
        let (record, (host, port)): (Record, (String, u16)) =
            error::parse(Value::Array(self.send(member, &commands).await?))?;
        let number = |name| {
            record
                .get(name)
                .and_then(|text| text.parse().ok())
                .unwrap_or(0)
        };
        let primary = at_address(&self.service.primary, &host, port);
        // The record names the old primary until every replica follows the new one.
        let is_promoted =
            server_in(&record, &primary).is_some_and(|it| it.addr() != primary.addr());
        let is_flagged = record
            .get("flags")
            .is_some_and(|it| it.contains("failover_in_progress"));
        Ok(View {
            primary,
            is_failing_over: is_flagged && !is_promoted,
            replicas: number("num-slaves"),
            epoch: number("config-epoch"),
        })
    }

    /// Learns of the Sentinels that the application did not name, and forgets those that have left.
    async fn discover(&self) {
        let mut command = redis::pipe();
        command
            .cmd("SENTINEL")
            .arg("SENTINELS")
            .arg(&self.service.name);
        let answering = self.answering();
        let answers = join_all(answering.iter().map(|member| self.send(member, &command))).await;
        let lists = answers
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(error::parse::<Vec<Record>>);
        let named = &self.service.sentinels;
        let mut known: Vec<_> = lists
            .flatten()
            .filter_map(|it| server_in(&it, &named[0]))
            .collect();
        known.extend(
            named
                .iter()
                .chain(answering.iter().map(|member| &member.server))
                .cloned(),
        );
        self.members
            .lock()
            .retain(|member| known.iter().any(|it| it.addr() == member.server.addr()));
        self.add(known);
    }

    fn add(&self, servers: impl IntoIterator<Item = ConnectionInfo>) {
        let mut members = self.members.lock();
        for server in servers {
            if members
                .iter()
                .all(|member| member.server.addr() != server.addr())
            {
                members.push(Member::new(server));
            }
        }
    }

    async fn send(&self, member: &Member, commands: &Pipeline) -> Result<Vec<Value>> {
        let exchange = async {
            let node = member
                .connection
                .get(|| self.dialer.open(&member.server))
                .await?;
            Result::<_>::Ok(node.send_all(commands).await?)
        };
        let replies = with_timeout(self.patience, exchange).await;
        member.is_silent.store(replies.is_err(), Ordering::Relaxed);
        if replies.is_err() {
            member.connection.forget_if(|_| true);
        }
        Ok(replies?
            .into_iter()
            .map(error::check)
            .collect::<Result<_, _>>()?)
    }
}

/// The server that `record` is about, with the login and settings of `like`.
fn server_in(record: &Record, like: &ConnectionInfo) -> Option<ConnectionInfo> {
    Some(at_address(
        like,
        record.get("ip")?,
        record.get("port")?.parse().ok()?,
    ))
}
