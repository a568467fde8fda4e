//! Idempotent handling. A message can arrive twice, so a handler records its id in the same transaction
//! as its effects: both are committed, or neither is.

use std::collections::HashSet;

use clove_runtime::prelude::*;
use sqlx::{Any, Transaction};

use crate::sql;

/// Records the messages as handled, and says of each whether that is news. A replica that is handling
/// one of them right now makes this wait for its outcome.
pub async fn claim(
    transaction: &mut Transaction<'_, Any>,
    messages: &[Message],
) -> Result<Vec<bool>> {
    let ids: Option<Vec<_>> = messages.iter().map(Message::id).collect();
    let ids =
        ids.ok_or_else(|| reject("the message has no id, so a repeat of it could not be told"))?;
    // In one order everywhere, or two replicas could wait for each other.
    let mut sorted = ids.clone();
    sorted.sort_unstable();
    let insert = "INSERT INTO handled (subscription, message_id) VALUES ? ON CONFLICT DO NOTHING RETURNING message_id";
    let insert = sqlx::query_scalar(sql::with_rows(insert, ids.len(), 2));
    let insert = sorted
        .into_iter()
        .fold(insert, |insert, id| insert.bind(messages[0].subscription()).bind(id));
    let mut new: HashSet<String> =
        insert.fetch_all(&mut **transaction).await?.into_iter().collect();
    Ok(ids.into_iter().map(|id| new.remove(id)).collect())
}
