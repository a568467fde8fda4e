use std::sync::{Arc, Mutex};

use clove_runtime::prelude::*;

#[derive(Default)]
pub struct Log {
    lines: Mutex<Vec<String>>,
    /// The value whose factory fails.
    pub broken: &'static str,
    /// The value whose teardown panics, or never ends.
    pub panics: &'static str,
    pub hangs: &'static str,
}

#[service]
fn log() -> Log {
    Log::default()
}

impl Log {
    pub fn with(change: impl FnOnce(&mut Self)) -> Arc<Self> {
        let mut log = Self::default();
        change(&mut log);
        Arc::new(log)
    }

    pub fn add(&self, line: impl Into<String>) {
        self.lines.lock().unwrap().push(line.into());
    }

    /// Takes the lines so far.
    pub fn take(&self) -> String {
        std::mem::take(&mut *self.lines.lock().unwrap()).join(" ")
    }

    pub fn track(self: Arc<Self>, name: &'static str, hooks: &Hooks) -> Result<()> {
        if self.broken == name {
            return Err("cannot reach postgres://app:hunter2@db/shop".into());
        }
        self.add(format!("+{name}"));
        hooks.on_destroy(move || async move {
            assert_ne!(self.panics, name);
            if self.hangs == name {
                std::future::pending::<()>().await;
            }
            self.add(format!("-{name}"));
        });
        Ok(())
    }
}
