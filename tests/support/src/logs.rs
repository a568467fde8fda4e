use std::io::Write;
use std::sync::{Arc, Mutex, Once};

use tracing_subscriber::util::SubscriberInitExt;

/// What is logged on this thread, and on the threads of the buses that it connects, for as long as
/// this lives.
pub struct Logs {
    captured: Captured,
    _subscriber: tracing::subscriber::DefaultGuard,
}

#[derive(Clone, Default)]
struct Captured(Arc<Mutex<String>>);

impl Logs {
    /// A test that sets a subscriber of its own calls this first too: while there is only one,
    /// `tracing` can switch off an event for every thread.
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            tracing_subscriber::fmt()
                .with_ansi(false)
                .with_test_writer()
                .init()
        });
        let captured = Captured::default();
        let writer = captured.clone();
        let lines = tracing_subscriber::fmt()
            .with_ansi(false)
            .with_writer(move || writer.clone());
        Self {
            captured,
            _subscriber: lines.finish().set_default(),
        }
    }

    pub fn text(&self) -> String {
        self.captured.0.lock().unwrap().clone()
    }

    pub fn lines_with(&self, part: &str) -> Vec<String> {
        self.text()
            .lines()
            .filter(|line| line.contains(part))
            .map(str::to_owned)
            .collect()
    }
}

impl Write for Captured {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        // The test runner shows this when a test fails.
        print!("{text}");
        self.0.lock().unwrap().push_str(&text);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
