//! A TCP proxy that misbehaves on request.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{mpsc, watch},
    time::Instant,
};

use crate::{
    listener::{LOOPBACK, Listener},
    lock,
};

const CHUNK_BYTES: usize = 16 << 10;
const CHUNKS_IN_FLIGHT: usize = 64;

/// A loopback TCP proxy. It stops when dropped.
pub struct Proxy {
    listener: Listener,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    targets: Mutex<Vec<SocketAddr>>,
    stalled: watch::Sender<bool>,
    latency: Mutex<Duration>,
    trigger: Mutex<Option<Vec<u8>>>,
    dropped: AtomicUsize,
}

impl Proxy {
    /// Forwards each connection to `target`.
    pub async fn start(target: SocketAddr) -> io::Result<Self> {
        let proxy = Self::balancer().await?;
        proxy.add_target(target);
        Ok(proxy)
    }

    /// Forwards connections to its targets in turn, and closes them while it has none.
    pub async fn balancer() -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let proxy = shared.clone();
        let listener = Listener::tcp(
            LOOPBACK,
            Arc::new(move |client| {
                let proxy = proxy.clone();
                Box::pin(async move { drop(proxy.relay(client).await) })
            }),
        )?;
        Ok(Self { listener, shared })
    }

    /// Gives `target` a share of new connections.
    pub fn add_target(&self, target: SocketAddr) {
        lock(&self.shared.targets).push(target);
    }

    /// Gives `target` no more new connections.
    pub fn remove_target(&self, target: SocketAddr) {
        lock(&self.shared.targets).retain(|other| *other != target);
    }

    /// Where to connect.
    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// Closes every connection, and refuses new ones until [`resume`](Self::resume).
    pub async fn cut(&self) {
        self.listener.down().await;
    }

    /// Keeps connections open but passes no bytes until [`resume`](Self::resume).
    pub fn stall(&self) {
        self.shared.stalled.send_replace(true);
    }

    /// Ends a cut or a stall.
    pub async fn resume(&self) -> io::Result<()> {
        self.shared.stalled.send_replace(false);
        self.listener.up().await
    }

    /// Delays bytes by this much in each direction.
    pub fn set_latency(&self, one_way: Duration) {
        *lock(&self.shared.latency) = one_way;
    }

    /// Delivers the next request that contains `bytes`, and closes its connection when the reply starts.
    pub fn drop_reply_to(&self, bytes: impl AsRef<[u8]>) {
        *lock(&self.shared.trigger) = Some(bytes.as_ref().into());
    }

    /// How many replies were dropped.
    pub fn dropped_replies(&self) -> usize {
        self.shared.dropped.load(SeqCst)
    }
}

impl Shared {
    fn next_target(&self) -> io::Result<SocketAddr> {
        let mut targets = lock(&self.targets);
        let target = *targets.first().ok_or(io::ErrorKind::NotConnected)?;
        targets.rotate_left(1);
        Ok(target)
    }

    async fn relay(&self, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(self.next_target()?).await?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let doomed = AtomicBool::new(false);
        let mut window = Vec::new();
        let requests = self.pump(from_client, to_server, |chunk| {
            doomed.fetch_or(self.triggers(&mut window, chunk), SeqCst);
            true
        });
        let replies = self.pump(from_server, to_client, |_| {
            let doomed = doomed.load(SeqCst);
            self.dropped.fetch_add(doomed.into(), SeqCst);
            !doomed
        });
        tokio::try_join!(requests, replies).map(drop)
    }

    /// `window` carries the end of the previous chunk, since the trigger may straddle two.
    fn triggers(&self, window: &mut Vec<u8>, chunk: &[u8]) -> bool {
        let mut trigger = lock(&self.trigger);
        let Some(wanted) = &*trigger else {
            window.clear();
            return false;
        };
        window.drain(..window.len().saturating_sub(wanted.len().saturating_sub(1)));
        window.extend(chunk);
        trigger.take_if(|wanted| memchr::memmem::find(window, wanted).is_some()).is_some()
    }

    /// Reading runs ahead of writing, so that latency does not add up from chunk to chunk.
    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        mut passes: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<()> {
        let (queue, mut queued) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let read = async move {
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                let length = from.read(&mut buffer).await?;
                if length > 0 && !passes(&buffer[..length]) {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                let latency = *lock(&self.latency);
                let due = (!latency.is_zero()).then(|| Instant::now() + latency);
                if queue.send((due, buffer[..length].to_vec())).await.is_err() || length == 0 {
                    return Ok(());
                }
            }
        };
        let write = async {
            while let Some((due, chunk)) = queued.recv().await {
                if let Some(due) = due {
                    tokio::time::sleep_until(due).await;
                }
                let _ = self.stalled.subscribe().wait_for(|stalled| !stalled).await;
                to.write_all(&chunk).await?;
            }
            to.shutdown().await
        };
        tokio::try_join!(read, write).map(drop)
    }
}
