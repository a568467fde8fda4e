use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Process, free_port};

/// Debian's program on the path switches to the system's user and data. This is the one behind it.
const DEBIAN_SERVER: &str = "/usr/lib/rabbitmq/bin/rabbitmq-server";

/// A RabbitMQ of the test's own. `CLOVE_RABBITMQ_SERVER` names another program to run.
pub struct Rabbit {
    pub port: u16,
    pub process: Process,
    _port_mapper: Process,
    _directory: TempDir,
}

impl Rabbit {
    /// `config` is more lines of rabbitmq.conf.
    pub async fn with_config(config: &str) -> Self {
        let (port, mapper_port, directory) = (free_port(), free_port(), TempDir::new().unwrap());
        let path = |name| directory.path().join(name);
        let listeners = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1"
        );
        std::fs::write(path("rabbitmq.conf"), format!("{listeners}\n{config}\n")).unwrap();
        std::fs::write(path("plugins"), "[].").unwrap();

        // Erlang would otherwise start a daemon that outlives the test.
        let mut mapper = Command::new("epmd");
        mapper
            .args(["-address", "127.0.0.1", "-port", &mapper_port.to_string()])
            .stderr(Stdio::null());
        let mut mapper = Process::spawn(mapper);
        mapper.wait_for_port(mapper_port).await;

        let mut command =
            Command::new(std::env::var_os("CLOVE_RABBITMQ_SERVER").unwrap_or(DEBIAN_SERVER.into()));
        command
            .current_dir(&directory)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .stdin(Stdio::null());
        for (name, file) in [
            ("HOME", ""),
            ("RABBITMQ_CONF_ENV_FILE", "none"),
            ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "plugins"),
            ("RABBITMQ_LOG_BASE", "log"),
            ("RABBITMQ_MNESIA_BASE", "data"),
        ] {
            command.env(name, path(file));
        }
        command
            .env("ERL_EPMD_PORT", mapper_port.to_string())
            .env("RABBITMQ_DIST_PORT", (port + 10_000).to_string());
        command.env("RABBITMQ_NODENAME", format!("test{port}@localhost"));
        // Idle schedulers spin by default, and take the cores from the test.
        command.env(
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
            "-start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none",
        );
        let mut process = Process::spawn(command);
        process.wait_for_port(port).await;
        Self { port, process, _port_mapper: mapper, _directory: directory }
    }

    pub fn url(&self) -> String {
        format!("amqp://127.0.0.1:{}", self.port)
    }
}
