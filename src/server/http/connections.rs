//! Accepts connections, and bounds them in number and in time.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::Endpoint;
use crate::api::{Code, Result};
use crate::net::tune;

/// When there are more, the oldest is closed. So strangers can't keep a valid client out.
const MAX_STRANGERS: usize = 512;
const BACKLOG: i32 = 1024;
const MAX_PER_OWNER: usize = 1024;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Connection {
    pub peer: IpAddr,
    /// Fires when a request on it has shown a valid token.
    logged_in: CancellationToken,
    closed: CancellationToken,
}

/// The open connections of each client.
#[derive(Default)]
pub struct ClientConnections(Mutex<HashMap<String, Vec<Connection>>>);

impl ClientConnections {
    /// A connection that is refused stays a stranger's, and so is soon closed.
    pub fn take(&self, owner: &str, connection: &Connection) -> Result<()> {
        if connection.logged_in.is_cancelled() {
            return Ok(());
        }
        let mut all = self.0.lock();
        let connections = all.entry(owner.to_owned()).or_default();
        connections.retain(|seated| !seated.closed.is_cancelled());
        if connections.len() == MAX_PER_OWNER {
            let error =
                format!("this token has {MAX_PER_OWNER} connections open, which is the limit");
            return Err(Code::Busy.because(error).fix("close some"));
        }
        connections.push(connection.clone());
        connection.logged_in.cancel();
        Ok(())
    }
}

/// The address need not be up yet, as at boot. `[::]` stands for every address, IPv4's too.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    ) {
        // This kernel has no IPv6.
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        other => other?,
    };
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    match socket.bind(&address.into()) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            tracing::warn!(
                "{} is not one of this machine's addresses yet; clients can connect once it is",
                address.ip()
            );
            // IPv6 sockets obey this option too.
            socket.set_freebind_v4(true)?;
            socket.bind(&address.into())?;
        }
        other => other?,
    }
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub async fn accept(listener: TcpListener, endpoint: Arc<Endpoint>, router: Router) {
    let mut strangers = VecDeque::<Connection>::new();
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("can't accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        strangers.retain(|connection| {
            !connection.logged_in.is_cancelled() && !connection.closed.is_cancelled()
        });
        if strangers.len() == MAX_STRANGERS {
            strangers
                .pop_front()
                .inspect(|oldest| oldest.closed.cancel());
        }
        let connection = Connection {
            peer: peer.ip().to_canonical(),
            logged_in: CancellationToken::new(),
            closed: CancellationToken::new(),
        };
        strangers.push_back(connection.clone());
        tokio::spawn(serve(
            stream,
            connection,
            Arc::clone(&endpoint),
            router.clone(),
        ));
    }
}

async fn serve(stream: TcpStream, connection: Connection, endpoint: Arc<Endpoint>, router: Router) {
    if let Err(error) = tune(&stream) {
        tracing::debug!("can't set options on a connection: {error}");
    }
    let router = router.layer(Extension(connection.clone()));
    let conversation = async {
        let Some(tls) = endpoint.identity().tls.clone() else {
            return serve_http(stream, router).await;
        };
        match tls.accept(stream).await {
            Ok(stream) => serve_http(stream, router).await,
            // A port scan ends in other ways. This is a client that spoke TLS and was refused, or
            // refused us.
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                endpoint
                    .logins
                    .audit_failure(
                        "",
                        &format!("the TLS handshake failed: {error}"),
                        connection.peer,
                    )
                    .await;
            }
            Err(_) => {}
        }
    };
    tokio::select! {
        () = conversation => {}
        () = connection.closed.cancelled() => {}
        Err(_) = tokio::time::timeout(LOGIN_TIMEOUT, connection.logged_in.cancelled()) => {}
    }
    connection.closed.cancel();
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut server = hyper::server::conn::http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(64 << 10);
    if let Err(error) = server
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .await
    {
        tracing::debug!("a connection ended badly: {error}");
    }
}
