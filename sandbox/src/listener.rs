//! A server that can drop one connection, or all of them, and come back on the same port.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{Router, response::Response};
use futures_util::future::BoxFuture;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Mutex,
    task::{JoinHandle, JoinSet},
};
use tokio_util::sync::{CancellationToken, DropGuard};

/// Any free loopback port.
pub(crate) const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

const BACKLOG: u32 = 4096;

type Handler = Arc<dyn Fn(TcpStream) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Clone)]
struct HangUp;

/// A response that is never sent: its connection is closed instead.
pub(crate) fn hang_up() -> Response {
    let mut response = Response::default();
    response.extensions_mut().insert(HangUp);
    response
}

/// Serves until dropped.
pub(crate) struct Listener {
    pub(crate) address: SocketAddr,
    handler: Handler,
    state: Mutex<State>,
}

enum State {
    Up(DropGuard, JoinHandle<()>),
    /// A socket that is bound but not listening refuses connections and keeps the port ours.
    Down(Option<TcpSocket>),
}

impl Listener {
    pub(crate) fn tcp(address: SocketAddr, handler: Handler) -> io::Result<Self> {
        let listener = bind(address)?.listen(BACKLOG)?;
        Ok(Self {
            address: listener.local_addr()?,
            state: Mutex::new(accept(listener, handler.clone())),
            handler,
        })
    }

    pub(crate) fn http(address: SocketAddr, router: Router) -> io::Result<Self> {
        let serve = move |stream| {
            let router = TowerToHyperService::new(router.clone());
            let service = service_fn(move |request| {
                let response = router.call(request);
                async move {
                    let Ok(response) = response.await;
                    match response.extensions().get() {
                        Some(HangUp) => Err(io::Error::from(io::ErrorKind::ConnectionAborted)),
                        None => Ok(response),
                    }
                }
            });
            let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
            Box::pin(async move { drop(connection.await) }) as BoxFuture<'static, ()>
        };
        Self::tcp(address, Arc::new(serve))
    }

    /// Returns once every connection is closed and new ones are refused.
    pub(crate) async fn down(&self) {
        let mut state = self.state.lock().await;
        if let State::Up(stop, stopped) = std::mem::replace(&mut *state, State::Down(None)) {
            drop(stop);
            let _ = stopped.await;
        }
        *state = State::Down(bind(self.address).ok());
    }

    pub(crate) async fn up(&self) -> io::Result<()> {
        let mut state = self.state.lock().await;
        if let State::Down(socket) = &mut *state {
            let socket = socket.take().map_or_else(|| bind(self.address), Ok)?;
            *state = accept(socket.listen(BACKLOG)?, self.handler.clone());
        }
        Ok(())
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn accept(listener: TcpListener, handler: Handler) -> State {
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    let stopped = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((stream, _)) => {
                    let _ = stream.set_nodelay(true);
                    connections.spawn(handler(stream));
                }
                // Out of descriptors, most likely, until some connection ends.
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
        drop(listener);
        connections.shutdown().await;
    });
    State::Up(guard, stopped)
}
