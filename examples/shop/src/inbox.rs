//! Idempotent handling. A message can arrive twice, so a handler records its id in the same transaction
//! as its effects: both are committed, or neither is.

use std::collections::HashSet;

use clove_runtime::prelude::*;
use sqlx::{Any, Transaction};

use crate::sql;

/// Refuses a message whose repeat could not be told from it.
pub fn require_id(message: &Message) -> Result<()> {
    message
        .id()
        .map(drop)
        .ok_or_else(|| reject("the message has no id"))
}

/// Records the messages as handled, and says of each whether that is news: never, for one without an id.
/// A replica that is handling one of them right now makes this wait for its outcome.
pub async fn claim(
    transaction: &mut Transaction<'_, Any>,
    messages: &[Message],
) -> Result<Vec<bool>> {
    let mut ids: Vec<_> = messages.iter().filter_map(Message::id).collect();
    if ids.is_empty() {
        return Ok(vec![false; messages.len()]);
    }
    // In one order everywhere, or two replicas could wait for each other.
    ids.sort_unstable();
    let insert = "INSERT INTO handled (subscription, message_id) VALUES ? ON CONFLICT DO NOTHING RETURNING message_id";
    let insert = sqlx::query_scalar(sql::with_rows(insert, ids.len(), 2));
    let insert = ids.into_iter().fold(insert, |insert, id| {
        insert.bind(messages[0].subscription()).bind(id)
    });
    let mut new: HashSet<String> = insert
        .fetch_all(&mut **transaction)
        .await?
        .into_iter()
        .collect();
    Ok(messages
        .iter()
        .map(|message| message.id().is_some_and(|id| new.remove(id)))
        .collect())
}
