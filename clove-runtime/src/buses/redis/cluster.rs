//! Sends each command to the cluster node that has its key.
//!
//! The `redis` crate's cluster client cannot be given a TLS stream, and connects to every node. This
//! one connects to a node only when another redirects it there.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use redis::cluster_routing::Slot;
use redis::{Arg, Cmd, ConnectionAddr, ConnectionInfo, RedisError, Value, cmd};

use super::error;
use super::node::{Dialer, Node, at_address};
use crate::buses::shared::Reconnecting;
use crate::{BrokerError, Result};

const MAX_REDIRECTS: usize = 5;

/// A host and a port.
type Address = (String, u16);

pub(super) struct Router {
    dialer: Dialer,
    /// The nodes known at boot. Never empty.
    seeds: Vec<ConnectionInfo>,
    /// Under `None` is whichever seed answered first. It is asked about slots whose owner is unknown.
    nodes: Mutex<HashMap<Option<Address>, Arc<Reconnecting<Node>>>>,
    owners: Mutex<HashMap<Slot, Address>>,
}

impl Router {
    pub(super) fn new(dialer: Dialer, seeds: Vec<ConnectionInfo>) -> Self {
        Self {
            dialer,
            seeds,
            nodes: Mutex::default(),
            owners: Mutex::default(),
        }
    }

    /// All of the command's keys must be on one slot.
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, BrokerError> {
        let slot = Slot::for_key(first_key(command));
        let mut address = self.owners.lock().get(&slot).cloned();
        let mut is_asking = false;
        for _ in 0..MAX_REDIRECTS {
            let (node, reply) = match self.send_to(address, is_asking, command).await {
                Ok(answer) => answer,
                Err(error) => {
                    // Its replica may have taken over.
                    self.owners.lock().remove(&slot);
                    return Err(error);
                }
            };
            let Some((next, is_for_one_command)) = redirect_in(&reply, &node.address) else {
                return error::check(reply);
            };
            is_asking = is_for_one_command;
            if !is_asking {
                self.owners.lock().insert(slot, next.clone());
            }
            address = Some(next);
        }
        Err(BrokerError::not_sent(
            "the Redis cluster's nodes disagree on which has a key",
        ))
    }

    /// Fails only if there is no reply.
    async fn send_to(
        &self,
        address: Option<Address>,
        is_asking: bool,
        command: &Cmd,
    ) -> Result<(Arc<Node>, Value), BrokerError> {
        let connection = Arc::clone(self.nodes.lock().entry(address.clone()).or_default());
        let node = connection
            .get(|| self.dial(address))
            .await
            .map_err(|cause| {
                BrokerError::not_sent("cannot reach a node of the Redis cluster").with_source(cause)
            })?;
        let reply = if is_asking {
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(command.clone());
            node.send_all(&both)
                .await
                .map(|mut replies| replies.pop().unwrap_or(Value::Nil))
        } else {
            node.send_unchecked(command).await
        };
        if reply.is_err() {
            connection.forget_if(|current| std::ptr::eq(current, &*node));
        }
        Ok((node, reply?))
    }

    async fn dial(&self, address: Option<Address>) -> Result<Node> {
        match address {
            Some((host, port)) => {
                self.dialer
                    .open(&at_address(&self.seeds[0], &host, port))
                    .await
            }
            None => self.dialer.open_any(&self.seeds).await,
        }
    }
}

/// The cluster's other nodes, so that losing `seed` later does not lose the cluster.
pub(super) async fn other_nodes(node: &Node, seed: &ConnectionInfo) -> Result<Vec<ConnectionInfo>> {
    let ranges: Vec<Vec<Value>> = node.query(cmd("CLUSTER").arg("SLOTS")).await?;
    let address = |node: &Value| match node.as_sequence()? {
        [Value::BulkString(host), Value::Int(port), ..] if !host.is_empty() => Some((
            String::from_utf8(host.clone()).ok()?,
            u16::try_from(*port).ok()?,
        )),
        _ => None,
    };
    let addresses: BTreeSet<Address> = ranges.iter().flatten().filter_map(address).collect();
    let nodes = addresses
        .iter()
        .map(|(host, port)| at_address(seed, host, *port));
    Ok(nodes.filter(|node| node.addr() != seed.addr()).collect())
}

/// For the commands that Clove sends. A wrong answer would only cost a redirect.
fn first_key(command: &Cmd) -> &[u8] {
    let mut words = command.args_iter().map(|word| match word {
        Arg::Simple(bytes) => bytes,
        _ => &[],
    });
    let key = match words.next().unwrap_or_default() {
        b"EVAL" | b"EVALSHA" => words.nth(2),
        // It ends with its streams, and then a `>` for each.
        b"XREADGROUP" => words.filter(|word| *word != b">").last(),
        b"XREAD" => words.skip_while(|word| *word != b"STREAMS").nth(1),
        _ => words.next(),
    };
    key.unwrap_or_default()
}

/// Where a reply redirects to, and whether only this one command, while its slot moves.
fn redirect_in(reply: &Value, sender: &ConnectionAddr) -> Option<(Address, bool)> {
    let Value::ServerError(refusal) = reply else {
        return None;
    };
    let refusal = RedisError::from(refusal.clone());
    let (address, _slot) = refusal.redirect_node()?;
    Some((
        parse_address(address, sender)?,
        refusal.code() == Some("ASK"),
    ))
}

/// `host:port`, from a redirect. With no host, it is that of the node that sent it.
fn parse_address(text: &str, sender: &ConnectionAddr) -> Option<Address> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match (host.trim_matches(['[', ']']), sender) {
        ("", ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. }) => host,
        (host, _) => host,
    };
    Some((host.to_owned(), port.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_key_of_each_kind_of_command() {
        for words in [
            "XADD key NOMKSTREAM * d 1",
            "XREAD COUNT 1 BLOCK 5 STREAMS key other 1-0 2-0",
            "EVALSHA abc 2 key other argument",
            "XREADGROUP GROUP STREAMS me COUNT 1 BLOCK 5 STREAMS other key > >",
            "XREADGROUP GROUP group me COUNT 1 STREAMS key >",
        ] {
            let mut command = Cmd::new();
            command.arg(Vec::from_iter(words.split(' ')));
            assert_eq!(first_key(&command), b"key", "{words}");
        }
    }

    #[test]
    fn reads_back_any_address() {
        let sender = ConnectionAddr::Tcp("sender".to_owned(), 1);
        let mut rng = fastrand::Rng::with_seed(22);
        for _ in 0..1000 {
            let host = crate::text::noise(&mut rng, "a1.:-", 0..6);
            let port = rng.u16(..);
            let expected = if host.is_empty() { "sender" } else { &host };
            for text in [format!("{host}:{port}"), format!("[{host}]:{port}")] {
                assert_eq!(
                    parse_address(&text, &sender),
                    Some((expected.to_owned(), port))
                );
            }
        }
        assert_eq!(parse_address("no port", &sender), None);
    }
}
