//! Counts each subscription's dead letters without reading them all each time.
//!
//! Other programs add letters too, so the counts are not raised where a letter is written. Redis
//! keeps them beside the stream, with how far they reach, and each letter is read once.

use super::{Shared, keys};
use crate::adapter::Subscription;
use crate::buses::redis::fault::Fault;
use crate::buses::redis::link::{Script, script};

static TALLY: Script = script!("scripts/precedes.lua", "scripts/letters.lua", "scripts/tally.lua");

/// A step reads up to 1,000 letters.
const STEPS_PER_SWEEP: usize = 10;
const MAX_RESTARTS: usize = 2;

enum Step {
    Counted(u64),
    Unfinished,
    /// Another program has removed letters.
    Restarted,
}

impl Shared {
    /// `None` if no tally can be kept, as for a user who may only read.
    pub(super) async fn count_dead(&self, owner: &Subscription) -> Result<Option<u64>, Fault> {
        let Some(dead) = self.options.dead_stream() else { return Ok(None) };
        let mut restarts = 0;
        while restarts <= MAX_RESTARTS {
            match self.tally_step(&dead, owner.channel, owner.name).await {
                Ok(Step::Counted(count)) => return Ok(Some(count)),
                Ok(Step::Unfinished) => {}
                Ok(Step::Restarted) => restarts += 1,
                Err(Fault::Refused(_)) => break,
                Err(fault) => return Err(fault),
            }
        }
        Ok(None)
    }

    /// Counts new letters ahead of time. After a failure, `count_dead` has that much more to do.
    pub(super) async fn advance_tally(&self) {
        let Some(dead) = self.options.dead_stream() else { return };
        for _ in 0..STEPS_PER_SWEEP {
            if let Ok(Step::Counted(_)) | Err(_) = self.tally_step(&dead, "", "").await {
                return;
            }
        }
    }

    async fn tally_step(&self, dead: &str, channel: &str, name: &str) -> Result<Step, Fault> {
        let tally = keys::tally(dead);
        let (count, has_restarted): (Option<u64>, bool) =
            self.link.run(&TALLY, 2, |it| it.arg(dead).arg(&tally).arg(channel).arg(name)).await?;
        Ok(match count {
            Some(count) => Step::Counted(count),
            None if has_restarted => Step::Restarted,
            None => Step::Unfinished,
        })
    }
}
