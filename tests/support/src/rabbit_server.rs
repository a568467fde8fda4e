use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use tempfile::TempDir;

use super::{Process, free_port};

/// Debian's program on the path switches to the system's user and data. This is the one behind it.
const DEBIAN_SERVER: &str = "/usr/lib/rabbitmq/bin/rabbitmq-server";
/// Idle schedulers spin by default, and take the cores from the test.
const ERLANG_FLAGS: &str = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} \
                            +sbwt none +sbwtdcpu none +sbwtdio none";
/// RabbitMQ waits three minutes by default before it repeats a move between queues that failed.
const RESEND_SOON: &str = "-rabbit dead_letter_worker_publisher_confirm_timeout 5000";

/// A RabbitMQ of the test's own. `CLOVE_RABBITMQ_SERVER` names another program to run.
pub struct Rabbit {
    pub port: u16,
    pub process: Process,
    erlang: Arc<Erlang>,
}

impl Rabbit {
    /// `config` is more lines of rabbitmq.conf.
    pub async fn with_config(config: &str) -> Self {
        let mut node = Self::spawn(Erlang::start().await, free_port(), config, "");
        node.process.wait_for_port(node.port).await;
        node
    }

    fn spawn(erlang: Arc<Erlang>, port: u16, config: &str, flags: &str) -> Self {
        let directory = erlang.home.path().join(port.to_string());
        std::fs::create_dir(&directory).unwrap();
        let listeners = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1"
        );
        std::fs::write(
            directory.join("rabbitmq.conf"),
            format!("{listeners}\n{config}\n"),
        )
        .unwrap();
        std::fs::write(directory.join("plugins"), "[].").unwrap();

        let mut command = erlang.command(&server_program(), port);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        for (name, file) in [
            ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "plugins"),
            ("RABBITMQ_LOG_BASE", "log"),
            ("RABBITMQ_MNESIA_BASE", "data"),
        ] {
            command.env(name, directory.join(file));
        }
        command.env("RABBITMQ_DIST_PORT", (port + 10_000).to_string());
        let flags = format!("{ERLANG_FLAGS} {flags}");
        command.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", flags);
        Self {
            port,
            process: Process::spawn(command),
            erlang,
        }
    }

    pub fn url(&self) -> String {
        format!("amqp://127.0.0.1:{}", self.port)
    }

    /// Runs `rabbitmqctl` on this node, and returns what it printed.
    pub async fn ctl(&self, arguments: &[&str]) -> String {
        let program = server_program().with_file_name("rabbitmqctl");
        let mut command = self.erlang.command(&program, self.port);
        command
            .env("RABBITMQ_CTL_ERL_ARGS", ERLANG_FLAGS)
            .arg("--silent")
            .args(arguments);
        let output = tokio::task::spawn_blocking(move || command.output())
            .await
            .unwrap()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout).into_owned();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "rabbitmqctl {arguments:?}: {printed}{errors}"
        );
        printed
    }

    /// Raises or clears the disk alarm, during which no node of the cluster reads from a publisher.
    pub async fn set_alarm(&self, raised: bool) {
        let least_free = if raised { "1000000GB" } else { "1MB" };
        self.ctl(&["set_disk_free_limit", least_free]).await;
    }
}

/// Three nodes in one cluster.
pub struct RabbitCluster {
    pub nodes: Vec<Rabbit>,
}

impl RabbitCluster {
    pub async fn start() -> Self {
        let erlang = Erlang::start().await;
        let ports = [free_port(), free_port(), free_port()];
        let mut discovery = "cluster_formation.peer_discovery_backend = classic_config".to_owned();
        for port in ports {
            let name = node_name(port);
            discovery += &format!("\ncluster_formation.classic_config.nodes.{port} = {name}");
        }

        // Nodes that start together can each form a cluster of their own.
        let mut nodes = Vec::new();
        for port in ports {
            let config = if nodes.is_empty() { "" } else { &discovery };
            let mut node = Rabbit::spawn(Arc::clone(&erlang), port, config, RESEND_SOON);
            node.process.wait_for_port(port).await;
            nodes.push(node);
        }
        nodes[0].ctl(&["await_online_nodes", "3"]).await;
        Self { nodes }
    }

    /// With all three hosts.
    pub fn url(&self) -> String {
        let hosts: Vec<_> = self
            .nodes
            .iter()
            .map(|it| format!("127.0.0.1:{}", it.port))
            .collect();
        format!("amqp://guest:guest@{}/", hosts.join(","))
    }

    /// The running node that leads the most queues.
    pub async fn leader(&self) -> usize {
        let running = self.running().await;
        let leaders = self.nodes[running[0]].ctl(&["list_queues", "leader"]).await;
        let led_by = |node: &usize| leaders.matches(&node_name(self.nodes[*node].port)).count();
        running.into_iter().max_by_key(led_by).unwrap()
    }

    /// `kill -9`
    pub fn kill(&mut self, node: usize) {
        self.nodes[node].process.kill();
    }

    /// Shuts the node down in good order, as for a planned restart.
    pub async fn stop(&mut self, node: usize) {
        self.nodes[node].process.terminate();
        self.nodes[node].process.wait().await;
    }

    /// Starts a node that was killed or stopped, and returns once it has rejoined.
    pub async fn revive(&mut self, node: usize) {
        let node = &mut self.nodes[node];
        node.process.restart();
        node.process.wait_for_port(node.port).await;
        node.ctl(&["await_startup"]).await;
    }

    /// Raises or clears the disk alarm on every running node.
    pub async fn refuse_writes(&mut self, refuse: bool) {
        for node in self.running().await {
            self.nodes[node].set_alarm(refuse).await;
        }
    }

    async fn running(&self) -> Vec<usize> {
        let mut running = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            if tokio::net::TcpStream::connect(("127.0.0.1", node.port))
                .await
                .is_ok()
            {
                running.push(index);
            }
        }
        running
    }
}

/// What the nodes of a cluster and their tools share: a port mapper, and a home with the cookie.
struct Erlang {
    mapper_port: u16,
    _mapper: Process,
    home: TempDir,
}

impl Erlang {
    /// Erlang would otherwise start a port mapper that outlives the test.
    async fn start() -> Arc<Self> {
        let mapper_port = free_port();
        let mut command = Command::new("epmd");
        command.args(["-address", "127.0.0.1", "-port", &mapper_port.to_string()]);
        command.stderr(Stdio::null());
        let mut mapper = Process::spawn(command);
        mapper.wait_for_port(mapper_port).await;
        Arc::new(Self {
            mapper_port,
            _mapper: mapper,
            home: TempDir::new().unwrap(),
        })
    }

    /// `program`, set up for the node that listens on `port`.
    fn command(&self, program: &Path, port: u16) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.home)
            .stdin(Stdio::null())
            .env("HOME", self.home.path())
            .env("LANG", "C.UTF-8")
            .env("ERL_EPMD_PORT", self.mapper_port.to_string())
            .env("RABBITMQ_CONF_ENV_FILE", self.home.path().join("none"))
            .env("RABBITMQ_NODENAME", node_name(port));
        command
    }
}

fn server_program() -> PathBuf {
    std::env::var_os("CLOVE_RABBITMQ_SERVER")
        .unwrap_or(DEBIAN_SERVER.into())
        .into()
}

fn node_name(port: u16) -> String {
    format!("test{port}@localhost")
}
