use std::cell::RefCell;
use std::io::Write;
use std::sync::Once;

thread_local!(static CAPTURED: RefCell<String> = const { RefCell::new(String::new()) });

/// What is logged on this thread, which is all of a single-threaded test.
pub struct Logs;

impl Logs {
    /// Installs the subscriber for the whole process. A test that sets one for its own thread calls this
    /// first too: while there is only one, `tracing` can switch off an event for every thread.
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL
            .call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(|| Logs).init());
        CAPTURED.take();
        Self
    }

    pub fn text(&self) -> String {
        CAPTURED.with_borrow(String::clone)
    }

    pub fn lines_with(&self, part: &str) -> Vec<String> {
        self.text().lines().filter(|line| line.contains(part)).map(str::to_owned).collect()
    }
}

impl Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        // The test runner shows this when a test fails.
        print!("{text}");
        CAPTURED.with_borrow_mut(|captured| captured.push_str(&text));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
