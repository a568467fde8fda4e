use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Sends one request, such as `POST /orders` with a JSON body, and returns the status and the body.
pub async fn http(port: u16, request: &str, body: &str) -> std::io::Result<(u16, String)> {
    let (mut socket, mut response) = (
        TcpStream::connect(("127.0.0.1", port)).await?,
        String::new(),
    );
    let head = format!(
        "{request} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    socket
        .write_all(format!("{head}\r\n\r\n{body}").as_bytes())
        .await?;
    socket.read_to_string(&mut response).await?;
    let (head, body) = response
        .split_once("\r\n\r\n")
        .ok_or(std::io::ErrorKind::UnexpectedEof)?;
    Ok((head[9..12].parse().unwrap(), body.to_owned()))
}
