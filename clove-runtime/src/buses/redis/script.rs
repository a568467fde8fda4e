//! Lua scripts. Unlike `redis::Script`, these are plain commands, so Clove's deadlines apply to them.

use std::sync::LazyLock;

use redis::{Cmd, cmd};

/// The most entry ids to give one script, which keeps it short and under Lua's limit on arguments.
pub(super) const MAX_IDS: usize = 1000;

pub(super) struct Script {
    source: &'static str,
    hash: LazyLock<String>,
}

/// A script made of these files, one after the other.
macro_rules! script {
    ($($file:literal),+) => {{
        const SOURCE: &str = concat!($(include_str!($file)),+);
        Script::new(SOURCE, || redis::Script::new(SOURCE).get_hash().into())
    }};
}
pub(super) use script;

impl Script {
    pub(super) const fn new(source: &'static str, hash: fn() -> String) -> Self {
        Self {
            source,
            hash: LazyLock::new(hash),
        }
    }

    /// A command that runs it if the server has it. Its arguments may follow.
    pub(super) fn by_hash(&self, keys: &[&str]) -> Cmd {
        let mut command = cmd("EVALSHA");
        command.arg(&*self.hash).arg(keys.len()).arg(keys);
        command
    }

    /// A command that runs it in any case. Its arguments may follow.
    pub(super) fn by_source(&self, keys: &[&str]) -> Cmd {
        let mut command = cmd("EVAL");
        command.arg(self.source).arg(keys.len()).arg(keys);
        command
    }
}
