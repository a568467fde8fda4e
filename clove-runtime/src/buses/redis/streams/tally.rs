//! Counts each subscription's dead letters without reading them all each time.
//!
//! Other programs add letters too, so the counts are not raised where a letter is written. Redis
//! keeps them beside the stream, with how far they reach, and each letter is read once.

use super::keys;
use crate::BrokerError;
use crate::adapter::Subscription;
use crate::buses::redis::error::ErrorCode;
use crate::buses::redis::link::Link;
use crate::buses::redis::script::{Script, script};

static TALLY: Script = script!(
    "scripts/common.lua",
    "scripts/letters.lua",
    "scripts/tally.lua"
);

/// A step reads up to 1,000 letters.
const STEPS_PER_SWEEP: usize = 10;
const MAX_RESTARTS: usize = 2;

enum Step {
    Counted(u64),
    Unfinished,
    /// Another program has removed letters.
    Restarted,
}

/// `None` if no tally can be kept, as for a user who may only read.
pub(super) async fn count(
    link: &Link,
    dead: &str,
    owner: &Subscription,
) -> Result<Option<u64>, BrokerError> {
    let mut restarts = 0;
    while restarts <= MAX_RESTARTS {
        match step(link, dead, owner.channel, owner.name).await {
            Ok(Step::Counted(count)) => return Ok(Some(count)),
            Ok(Step::Unfinished) => {}
            Ok(Step::Restarted) => restarts += 1,
            Err(error) if error.code().is_some() => break,
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// Counts new letters ahead of time. After a failure, [`count`] has that much more to do.
pub(super) async fn advance(link: &Link, dead: &str) {
    for _ in 0..STEPS_PER_SWEEP {
        if let Ok(Step::Counted(_)) | Err(_) = step(link, dead, "", "").await {
            return;
        }
    }
}

async fn step(link: &Link, dead: &str, channel: &str, name: &str) -> Result<Step, BrokerError> {
    let (count, has_restarted): (Option<u64>, bool) = link
        .run(&TALLY, &[dead, &keys::tally(dead)], (channel, name))
        .await?;
    Ok(match count {
        Some(count) => Step::Counted(count),
        None if has_restarted => Step::Restarted,
        None => Step::Unfinished,
    })
}
