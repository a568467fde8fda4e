//! Refuses a server that makes room by deleting Clove's keys.

use redis::{InfoDict, Value, cmd};

use crate::buses::redis::link::Link;
use crate::{BrokerError, Result};

/// A server that does not answer `INFO` is accepted.
pub(super) async fn refuse(link: &Link) -> Result<(), BrokerError> {
    let Some(policy) = memory_reports(link)
        .await
        .into_iter()
        .find_map(evicting_policy)
    else {
        return Ok(());
    };
    Err(BrokerError::invalid(format!(
        "{} has `maxmemory-policy {policy}`, so when it is full it deletes messages and dead letters. \
         Set that to `noeviction` or a `volatile-*` policy, or accept the loss with \
         `allow_eviction()` on the bus",
        link.server().describe()
    )))
}

/// One from each server that answers.
async fn memory_reports(link: &Link) -> Vec<Value> {
    let mut command = cmd("INFO");
    let command = &*command.arg("memory");
    if let Some(reports) = link
        .server()
        .send_to_every_node(command, link.timeout())
        .await
    {
        return reports;
    }
    match link.query(command).await {
        // The `redis` crate's cluster client asks every primary.
        Ok(Value::Map(reports)) => reports.into_iter().map(|(_, report)| report).collect(),
        Ok(report) => vec![report],
        Err(_) => Vec::new(),
    }
}

/// The `volatile-*` policies evict only keys that expire, and Clove's do not.
fn evicting_policy(report: Value) -> Option<String> {
    let info: InfoDict = redis::from_redis_value(report).ok()?;
    let is_limited = info.get::<u64>("maxmemory") != Some(0);
    info.get::<String>("maxmemory_policy")
        .filter(|it| is_limited && it.starts_with("allkeys"))
}
