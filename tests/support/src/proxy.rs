use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// The state of the network between a client and its broker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Open,
    /// Connections are closed, and new ones too.
    Cut,
    /// Nothing passes, and nothing is closed. A connection that lost bytes never recovers.
    BlackHole,
    /// Requests take effect, and their replies are lost.
    NoReplies,
}

/// A TCP proxy between two loopback ports.
pub struct Proxy {
    pub port: u16,
    link: watch::Sender<Link>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, link, mut task) = (
            listener.local_addr().unwrap().port(),
            watch::Sender::new(Link::Open),
            JoinSet::new(),
        );
        let state = Arc::new(link.subscribe());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, watch::Receiver::clone(&state)));
                while connections.try_join_next().is_some() {}
            }
        });
        Self {
            port,
            link,
            _task: task,
        }
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

async fn relay(
    mut client: TcpStream,
    target: u16,
    link: watch::Receiver<Link>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let mut watched = link.clone();
    tokio::select! {
        biased;
        _ = watched.wait_for(|link| *link == Link::Cut) => Ok(()),
        done = forward(from_client, to_server, || *link.borrow() == Link::BlackHole) => done,
        done = forward(from_server, to_client, || *link.borrow() != Link::Open) => done,
    }
}

async fn forward(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    is_losing: impl Fn() -> bool,
) -> std::io::Result<()> {
    let (mut buffer, mut has_lost) = (vec![0; 64 * 1024], false);
    loop {
        let length = from.read(&mut buffer).await?;
        has_lost |= is_losing();
        match length {
            0 => return Ok(()),
            _ if has_lost => {}
            _ => to.write_all(&buffer[..length]).await?,
        }
    }
}
