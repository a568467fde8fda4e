use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::Nats;
use crate::{eventually, free_port, http};

/// Three NATS servers in one JetStream cluster. They are numbered from 0.
pub struct NatsCluster {
    nodes: Vec<Node>,
}

struct Node {
    server: Nats,
    monitoring_port: u16,
}

impl NatsCluster {
    pub async fn start() -> Self {
        let route_ports = [free_port(), free_port(), free_port()];
        let routes = route_ports.map(|port| format!("nats://127.0.0.1:{port}"));
        let mut nodes = Vec::new();
        for (node, route_port) in route_ports.into_iter().enumerate() {
            let monitoring_port = free_port();
            let config = format!(
                "server_name: n{node}\nhttp: \"127.0.0.1:{monitoring_port}\"\n\
                 cluster {{ name: test, listen: \"127.0.0.1:{route_port}\", routes: {routes:?} }}"
            );
            nodes.push(Node {
                server: Nats::with_config(&config).await,
                monitoring_port,
            });
        }
        let cluster = Self { nodes };
        for node in 0..3 {
            cluster.wait_until_healthy(node).await;
        }
        // The leader may not have heard from every node yet.
        cluster
            .api(
                "STREAM.CREATE.PROBE",
                r#"{"name":"PROBE","num_replicas":3}"#,
            )
            .await;
        cluster.api("STREAM.DELETE.PROBE", "").await;
        cluster
    }

    /// Has all three hosts.
    pub fn url(&self) -> String {
        self.nodes
            .iter()
            .map(|node| node.server.url())
            .collect::<Vec<_>>()
            .join(",")
    }

    /// The node that leads the most streams and consumers.
    pub async fn leader(&self) -> usize {
        let mut listings = self.api("STREAM.LIST", "").await;
        let names = self.api("STREAM.NAMES", "").await;
        for stream in names.split('"').filter(|word| word.starts_with("CLOVE")) {
            listings += &self.api(&format!("CONSUMER.LIST.{stream}"), "").await;
        }
        (0..3)
            .max_by_key(|node| listings.matches(&format!(r#""leader":"n{node}""#)).count())
            .unwrap()
    }

    /// `kill -9`
    pub fn kill(&mut self, node: usize) {
        self.nodes[node].server.process.kill();
    }

    /// Stops it as a planned restart would.
    pub async fn stop(&mut self, node: usize) {
        let process = &mut self.nodes[node].server.process;
        process.terminate();
        process.wait().await;
    }

    /// Returns once it has rejoined and caught up.
    pub async fn revive(&mut self, node: usize) {
        self.nodes[node].server.process.restart();
        self.wait_until_healthy(node).await;
    }

    /// Takes the retry and dead-letter streams' subjects away, or gives them back. A write then fails
    /// before any copy of the stream sees it, so this is safe under load.
    pub async fn refuse_writes(&mut self, refuse: bool) {
        for (stream, token) in [("CLOVE-RETRY", "retry"), ("CLOVE-DEAD", "dead")] {
            let subjects = format!(r#"["_CLOVE.{token}.>"]"#);
            let unused = format!(r#"["unused.{token}.>"]"#);
            let config = self.config(stream).await;
            let config = if refuse {
                config.replace(&subjects, &unused)
            } else {
                config.replace(&unused, &subjects)
            };
            self.api(&format!("STREAM.UPDATE.{stream}"), &config).await;
        }
    }

    /// Limits the retry and dead-letter streams to as many messages as they hold, or lifts that limit.
    /// Each server gets the change at another moment, so under load their copies come to differ.
    pub async fn set_full(&mut self, is_full: bool) {
        for stream in ["CLOVE-RETRY", "CLOVE-DEAD"] {
            if !is_full {
                self.set_limits(stream, -1, -1).await;
                continue;
            }
            // A count under what the stream holds would delete messages, so it must stop growing first.
            self.set_limits(stream, -1, 1).await;
            let info = self.api(&format!("STREAM.INFO.{stream}"), "").await;
            let held: i64 = between(&info, r#""messages":"#, ",").parse().unwrap();
            self.set_limits(stream, held.max(1), -1).await;
        }
    }

    async fn config(&self, stream: &str) -> String {
        let info = self.api(&format!("STREAM.INFO.{stream}"), "").await;
        let config = between(&info, r#""config":{"#, r#"},"created""#);
        format!("{{{config}}}")
    }

    async fn set_limits(&self, stream: &str, max_msgs: i64, max_msg_size: i64) {
        let mut config = self.config(stream).await;
        for (name, limit) in [("max_msgs", max_msgs), ("max_msg_size", max_msg_size)] {
            let key = format!("\"{name}\":");
            let old = format!("{key}{}", between(&config, &key, ","));
            config = config.replace(&old, &format!("{key}{limit}"));
        }
        self.api(&format!("STREAM.UPDATE.{stream}"), &config).await;
    }

    async fn wait_until_healthy(&self, node: usize) {
        let port = self.nodes[node].monitoring_port;
        eventually("a NATS node to catch up", async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            http(port, "GET /healthz", "")
                .await
                .is_ok_and(|(status, _)| status == 200)
        })
        .await;
    }

    /// Asks the nodes in turn until one answers without an error.
    async fn api(&self, operation: &str, body: &str) -> String {
        let mut nodes = self.nodes.iter().cycle();
        let mut reply = String::new();
        eventually(&format!("NATS to accept {operation}"), async || {
            let asking = request(nodes.next().unwrap().server.port, operation, body);
            let Ok(Ok(answer)) = tokio::time::timeout(Duration::from_secs(5), asking).await else {
                return false;
            };
            reply = answer;
            // An earlier try may have done the deleting.
            let is_deleted = operation.contains("DELETE") && reply.contains("not found");
            is_deleted || !reply.contains(r#""error":"#)
        })
        .await;
        reply
    }
}

async fn request(port: u16, operation: &str, body: &str) -> std::io::Result<String> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).await?;
    let inbox = format!("_INBOX.{}", socket.local_addr()?.port());
    let lines = format!(
        "CONNECT {{\"verbose\":false}}\r\nSUB {inbox} 1\r\nPUB $JS.API.{operation} {inbox} {}\r\n{body}\r\n",
        body.len()
    );
    socket.write_all(lines.as_bytes()).await?;
    let mut lines = BufReader::new(socket).lines();
    while let Some(line) = lines.next_line().await? {
        if line.starts_with('{') {
            return Ok(line);
        }
    }
    Err(std::io::ErrorKind::UnexpectedEof.into())
}

fn between<'a>(text: &'a str, before: &str, after: &str) -> &'a str {
    text.split_once(before)
        .unwrap()
        .1
        .split_once(after)
        .unwrap()
        .0
}
