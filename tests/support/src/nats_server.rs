mod cluster;

use std::process::{Command, Stdio};

pub use cluster::NatsCluster;
use tempfile::TempDir;

use super::{Process, free_port};

/// A NATS server of the test's own, with JetStream. `CLOVE_NATS_SERVER` names another program to run.
pub struct Nats {
    pub port: u16,
    pub process: Process,
    _directory: TempDir,
}

impl Nats {
    /// `config` is more lines for its configuration file.
    pub async fn with_config(config: &str) -> Self {
        Self::with_jetstream_config("", config).await
    }

    /// `jetstream` is more settings for that block of the file.
    pub async fn with_jetstream_config(jetstream: &str, config: &str) -> Self {
        let port = free_port();
        let directory = TempDir::new().unwrap();
        let file = directory.path().join("nats.conf");
        let store = format!(
            "jetstream {{ store_dir: {:?}, max_file_store: 4GB\n{jetstream}\n}}",
            directory.path()
        );
        std::fs::write(
            &file,
            format!("listen: \"127.0.0.1:{port}\"\n{store}\n{config}"),
        )
        .unwrap();
        let mut command =
            Command::new(std::env::var_os("CLOVE_NATS_SERVER").unwrap_or("nats-server".into()));
        command.arg("-c").arg(file).stderr(Stdio::null());
        let mut process = Process::spawn(command);
        process.wait_for_port(port).await;
        Self {
            port,
            process,
            _directory: directory,
        }
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }
}
