use std::process::{Command, Stdio};

use redis::{FromRedisValue, ToRedisArgs, Value};
use tempfile::TempDir;

use super::{Process, eventually, free_port};

/// A Redis of the test's own. `CLOVE_REDIS_SERVER` names another program to run, such as Valkey.
pub struct Redis {
    pub port: u16,
    pub process: Process,
    _directory: TempDir,
}

/// A stream entry, as text.
#[derive(Clone, Debug)]
pub struct Entry {
    pub id: String,
    pub fields: Vec<String>,
}

impl Entry {
    pub fn get(&self, name: &str) -> &str {
        let pair = self.fields.chunks(2).rfind(|pair| pair[0] == name);
        &pair.unwrap_or_else(|| panic!("no field {name:?} in {self:?}"))[1]
    }
}

impl Redis {
    pub async fn start() -> Self {
        Self::with_config("").await
    }

    /// `config` is lines of redis.conf.
    pub async fn with_config(config: &str) -> Self {
        Self::launch(
            "CLOVE_REDIS_SERVER",
            "redis-server",
            &format!("save \"\"\nrepl-diskless-sync no\n{config}"),
        )
        .await
    }

    pub async fn sentinel(config: &str) -> Self {
        Self::launch("CLOVE_REDIS_SENTINEL", "redis-sentinel", config).await
    }

    async fn launch(variable: &str, default: &str, config: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let file = directory.path().join("redis.conf");
        std::fs::write(&file, format!("bind 127.0.0.1\nport {port}\n{config}")).unwrap();
        let program = std::env::var_os(variable).or_else(|| std::env::var_os("CLOVE_REDIS_SERVER"));
        let mut command = Command::new(program.unwrap_or(default.into()));
        command
            .arg(file)
            .args((default == "redis-sentinel").then_some("--sentinel"));
        command.current_dir(&directory).stdout(Stdio::null());
        let mut redis = Self {
            port,
            process: Process::spawn(command),
            _directory: directory,
        };
        redis.wait_until_up().await;
        redis
    }

    async fn wait_until_up(&mut self) {
        eventually("Redis to start", async || {
            assert_eq!(self.process.exited(), None, "Redis exited");
            self.try_call::<()>("PING")
                .await
                .err()
                .is_none_or(|error| error.code() == Some("NOAUTH"))
        })
        .await;
    }

    /// After `kill -9`. Its data survives only with `appendonly yes`.
    pub async fn restart(&mut self) {
        self.process.restart();
        self.wait_until_up().await;
    }

    /// Makes a node with `cluster-enabled yes` a whole cluster.
    pub async fn own_every_slot(&self) {
        let slots = Vec::from_iter(0..16384);
        self.send::<()>(redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots))
            .await
            .unwrap();
        eventually("the cluster", async || {
            self.call::<String>("CLUSTER INFO")
                .await
                .contains("cluster_state:ok")
        })
        .await;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// `words` is a command, split at spaces.
    pub async fn call<T: FromRedisValue>(&self, words: &str) -> T {
        self.try_call(words)
            .await
            .unwrap_or_else(|error| panic!("{words}: {error}"))
    }

    pub async fn try_call<T: FromRedisValue>(&self, words: &str) -> redis::RedisResult<T> {
        self.send(redis::Cmd::new().arg(words.split(' ').collect::<Vec<_>>()))
            .await
    }

    pub async fn send<T: FromRedisValue>(&self, command: &redis::Cmd) -> redis::RedisResult<T> {
        command.query_async(&mut self.connection().await?).await
    }

    pub async fn connection(&self) -> redis::RedisResult<redis::aio::MultiplexedConnection> {
        let config = redis::AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_connection_timeout(None);
        redis::Client::open(self.url())?
            .get_multiplexed_async_connection_with_config(&config)
            .await
    }

    /// As a producer that is not Clove would.
    pub async fn add(&self, stream: &str, fields: impl ToRedisArgs) -> String {
        self.send(redis::cmd("XADD").arg(stream).arg("*").arg(fields))
            .await
            .unwrap()
    }

    pub async fn entries(&self, stream: &str) -> Vec<Entry> {
        let entries: Vec<(String, Vec<Value>)> = self.call(&format!("XRANGE {stream} - +")).await;
        let text = |value| {
            String::from_utf8_lossy(&Vec::<u8>::from_redis_value(value).unwrap()).into_owned()
        };
        entries
            .into_iter()
            .map(|(id, fields)| Entry {
                id,
                fields: fields.into_iter().map(text).collect(),
            })
            .collect()
    }

    pub async fn len(&self, stream: &str) -> usize {
        self.call(&format!("XLEN {stream}")).await
    }

    pub async fn wait_for_entries(&self, stream: &str, count: usize) -> Vec<Entry> {
        eventually(&format!("{count} entries in {stream}"), async || {
            self.len(stream).await >= count
        })
        .await;
        self.entries(stream).await
    }

    /// Each pending entry's consumer and delivery count.
    pub async fn pending(&self, stream: &str, group: &str) -> Vec<(String, u32)> {
        let pending: Vec<(String, String, u64, u32)> = self
            .call(&format!("XPENDING {stream} {group} - + 100000"))
            .await;
        pending
            .into_iter()
            .map(|(_, consumer, _, deliveries)| (consumer, deliveries))
            .collect()
    }

    pub async fn wait_until_acked(&self, stream: &str, group: &str) {
        eventually("every ack", async || {
            self.pending(stream, group).await.is_empty()
        })
        .await;
    }
}
