use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};

use super::eventually;

/// A port below the range that outgoing connections use, so it stays free across a restart. The one
/// 10,000 above is free too, for a Redis cluster's bus.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let candidates = std::iter::repeat_with(|| {
        std::process::id()
            .wrapping_mul(499)
            .wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed))
    });
    candidates
        .map(|n| 10_000 + (n % 10_000) as u16)
        .find(|&port| is_free(port) && is_free(port + 10_000))
        .unwrap()
}

/// A child and its own children, killed when this is dropped.
pub struct Process {
    command: Command,
    child: Child,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let child = command.process_group(0).spawn().unwrap_or_else(|error| {
            panic!(
                "cannot run {:?} ({error}): `tests/run --install` installs it",
                command.get_program()
            )
        });
        Self { command, child }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub async fn wait(&mut self) -> ExitStatus {
        eventually("a process to exit", async || self.exited().is_some()).await;
        self.child.wait().unwrap()
    }

    pub async fn wait_for_port(&mut self, port: u16) {
        let what = format!("{:?} to listen", self.command.get_program());
        eventually(&what, async || {
            assert_eq!(self.exited(), None, "while waiting for {what}");
            tokio::net::TcpStream::connect(("127.0.0.1", port))
                .await
                .is_ok()
        })
        .await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// A signal stops threads one by one, and on a busy machine the last can still answer a request.
    pub async fn freeze(&self) {
        kill_process_group(Pid::from_child(&self.child), Signal::STOP).unwrap();
        eventually("every thread to stop", async || !self.has_running_thread()).await;
    }

    pub fn thaw(&self) {
        kill_process_group(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    fn has_running_thread(&self) -> bool {
        let entries = |path: PathBuf| std::fs::read_dir(path).into_iter().flatten().flatten();
        let is_running = |stat: String| {
            // After the name come the state, the parent and the group.
            let fields: Vec<_> = stat.rsplit(") ").next().unwrap().split(' ').collect();
            fields.get(2) == Some(&&*self.id().to_string()) && !"TZX".contains(fields[0])
        };
        entries("/proc".into())
            .flat_map(|process| entries(process.path().join("task")))
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("stat")).ok())
            .any(is_running)
    }

    /// `kill -9`
    pub fn kill(&mut self) {
        if self.exited().is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            self.child.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.kill();
        // Its own children may hold its ports for a moment more.
        let group = Pid::from_child(&self.child);
        (0..500)
            .take_while(|_| test_kill_process_group(group).is_ok())
            .for_each(|_| std::thread::sleep(super::ms(2)));
        self.child = self.command.spawn().unwrap();
    }

    /// Its resident memory, if it is running.
    pub fn memory_kib(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        status.lines().find_map(|line| {
            line.strip_prefix("VmRSS:")?
                .trim()
                .strip_suffix(" kB")?
                .parse()
                .ok()
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
