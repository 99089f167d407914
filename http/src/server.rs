//! Accepting connections.

use std::{pin::Pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// The most open connections on one listener. One more is answered 503 and closed.
pub const MAX_CONNECTIONS: usize = 4096;

/// The most bytes in a request's line and headers. More is answered 431.
pub const MAX_HEADER_BYTES: usize = 32 << 10;

/// How long a connection may take to send its next request's headers.
pub const HEADER_TIMEOUT: Duration = Duration::from_secs(15);

/// How long what a refused sender is still sending is read and dropped.
const LINGER: Duration = Duration::from_secs(2);

const BUSY: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

/// What one listener takes. Together they bound the memory that strangers can make it hold.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The most open connections, up to [`MAX_CONNECTIONS`].
    pub connections: usize,
    /// The most bytes in a request's line and headers, which must be at least 8 KiB.
    pub header_bytes: usize,
}

/// Serves `router` until `shutdown`, then lets the requests in flight finish. It raises the process's
/// soft limit on open files if that is too low for [`MAX_CONNECTIONS`].
pub async fn serve(listener: TcpListener, router: Router, shutdown: CancellationToken) {
    let limits = Limits { connections: MAX_CONNECTIONS, header_bytes: MAX_HEADER_BYTES };
    serve_within(limits, listener, router, shutdown).await;
}

/// The same as [`serve`], within lower limits.
pub async fn serve_within(
    limits: Limits,
    listener: TcpListener,
    router: Router,
    shutdown: CancellationToken,
) {
    let (connections, in_flight) =
        (Arc::new(Semaphore::new(connection_cap().min(limits.connections))), TaskTracker::new());
    let service = TowerToHyperService::new(router.with_state(()));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(limits.header_bytes);

    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        let mut stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Out of file descriptors, most likely. Trying again at once would only spin.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let Ok(place) = connections.clone().try_acquire_owned() else {
            drop(stream.into_std().and_then(|mut stream| std::io::Write::write(&mut stream, BUSY)));
            continue;
        };
        drop(stream.set_nodelay(true));
        // A peer that stops reading its answers would otherwise keep its place for ever.
        #[cfg(target_os = "linux")]
        drop(socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(2 * HEADER_TIMEOUT)));
        let (http, service) = (http.clone(), service.clone());
        let (serving, shutdown) = (in_flight.token(), shutdown.child_token());
        tokio::spawn(async move {
            let mut connection = http.serve_connection(TokioIo::new(&mut stream), service);
            if shutdown.run_until_cancelled(&mut connection).await.is_none() {
                Pin::new(&mut connection).graceful_shutdown();
                drop((&mut connection).await);
            }
            drop((connection, serving));
            drop(tokio::time::timeout(LINGER, linger(stream)).await);
            drop(place);
        });
    }
    drop(listener);
    in_flight.close();
    in_flight.wait().await;
}

/// A listener gets at most a quarter of the open files, so that callers cannot starve the database pool of them.
fn connection_cap() -> usize {
    #[cfg(unix)]
    {
        use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
        if let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE) {
            let wanted = hard.min(4 * MAX_CONNECTIONS as nix::libc::rlim_t);
            let files =
                if soft >= wanted || setrlimit(RLIMIT_NOFILE, wanted, hard).is_ok() { wanted } else { soft };
            return files as usize / 4;
        }
    }
    MAX_CONNECTIONS
}

/// Closing with bytes unread resets the connection, and a sender in mid-body would never see its refusal.
async fn linger(mut stream: TcpStream) -> std::io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}
