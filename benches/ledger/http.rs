//! Just enough HTTP/1.1 to load a server and to be its sink, at little cost to the shared cores.

use std::{
    io::Write,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::meter::crowd;

/// A request's bytes.
pub fn request<'a>(
    method: &str,
    (host, path): (SocketAddr, &str),
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(body.len() + 768);
    write!(bytes, "{method} {path} HTTP/1.1\r\nhost: {host}\r\ncontent-length: {}\r\n", body.len())?;
    for (name, value) in headers {
        write!(bytes, "{name}: {value}\r\n")?;
    }
    bytes.extend(b"\r\n");
    bytes.extend(body);
    Ok(bytes)
}

/// A keep-alive connection with one message in flight. Every message must state its length.
pub struct Connection {
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, buffer: Vec::with_capacity(16 << 10) })
    }

    pub async fn open(address: SocketAddr) -> Result<Self> {
        Self::new(TcpStream::connect(address).await?)
    }

    /// The next message's head and body.
    pub async fn read(&mut self) -> Result<(&[u8], &[u8])> {
        self.buffer.clear();
        let mut lengths = None;
        loop {
            ensure!(self.stream.read_buf(&mut self.buffer).await? > 0, "the connection was closed");
            if lengths.is_none()
                && let Some(end) = memmem::find(&self.buffer, b"\r\n\r\n")
            {
                let length = header(&self.buffer[..end], "content-length").context("no content-length")?;
                lengths = Some((end + 4, length.parse::<usize>()?));
            }
            if let Some((head, _)) = lengths.filter(|(head, body)| self.buffer.len() >= head + body) {
                return Ok(self.buffer.split_at(head));
            }
        }
    }

    pub async fn write(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(message).await?)
    }

    /// Sends a request, and returns the body of its answer, which must be a success.
    pub async fn call(&mut self, request: &[u8]) -> Result<&[u8]> {
        self.write(request).await?;
        let (head, body) = self.read().await?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(1000)]).into_owned();
        ensure!(head.starts_with(b"HTTP/1.1 2"), "the answer was {}{}", text(head), text(body));
        Ok(body)
    }
}

pub fn header<'a>(head: &'a [u8], name: &str) -> Option<&'a str> {
    let mut fields = str::from_utf8(head).ok()?.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

/// Sends each request once from `clients` connections, and returns the latencies. The connections
/// share one thread, which spares the cores any hand-over between threads.
pub async fn load(address: SocketAddr, clients: usize, requests: Arc<Vec<Vec<u8>>>) -> Result<Vec<Duration>> {
    let all = crowd(clients, requests.len(), move |numbers| {
        let requests = requests.clone();
        async move {
            let (mut connection, mut latencies) = (Connection::open(address).await?, Vec::new());
            for n in numbers {
                let started = Instant::now();
                connection.call(&requests[n]).await?;
                latencies.push(started.elapsed());
            }
            Ok(latencies)
        }
    });
    let run = || tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(all);
    tokio::task::spawn_blocking(run).await?
}
