use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Process, eventually, free_port};

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

/// A PostgreSQL of the test's own. `CLOVE_POSTGRES_BIN` names the folder of its programs.
pub struct Postgres {
    port: u16,
    process: Process,
    _directory: TempDir,
}

fn programs() -> PathBuf {
    let debian = || {
        std::fs::read_dir("/usr/lib/postgresql")
            .ok()?
            .flatten()
            .map(|it| it.path().join("bin"))
            .filter(|bin| bin.join("initdb").exists())
            .max()
    };
    std::env::var_os("CLOVE_POSTGRES_BIN")
        .map(PathBuf::from)
        .or_else(debian)
        .unwrap_or_default()
}

impl Postgres {
    pub async fn start() -> Self {
        let (port, directory, is_root) = (
            free_port(),
            TempDir::new().unwrap(),
            rustix::process::geteuid().is_root(),
        );
        let command = |program| {
            let mut command = Command::new(programs().join(program));
            command
                .current_dir(&directory)
                .env("PGDATA", directory.path().join("data"))
                .env("PGPORT", port.to_string());
            command.stdout(Stdio::null()).stderr(Stdio::null());
            if is_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        if is_root {
            chown(&directory, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut initdb = command("initdb");
        initdb.args([
            "--username=test",
            "--auth=trust",
            "--no-sync",
            "--encoding=UTF8",
            "--locale=C",
        ]);
        assert!(Process::spawn(initdb).wait().await.success());
        let mut server = command("postgres");
        server.args(["-h", "127.0.0.1", "-k", "", "-c", "fsync=off"]);
        let process = Process::spawn(server);
        eventually("PostgreSQL", async || {
            command("pg_isready")
                .args(["-h", "127.0.0.1", "-U", "test"])
                .status()
                .unwrap()
                .success()
        })
        .await;
        Self {
            port,
            process,
            _directory: directory,
        }
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port)
    }
}

impl Drop for Postgres {
    /// Its children leave its process group, and it has shared memory to free.
    fn drop(&mut self) {
        self.process.signal(rustix::process::Signal::QUIT);
        (0..500)
            .take_while(|_| self.process.exited().is_none())
            .for_each(|_| std::thread::sleep(super::ms(10)));
    }
}
