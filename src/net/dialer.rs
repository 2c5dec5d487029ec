//! Makes cordon's own connections, directly or through a company's proxy.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::{Host, Proxy, Target, UpstreamNetwork};
use cordon_policy::tls::Trust;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Behind a proxy, questions about outside names often get no answer at all.
const LOOKUP_TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: usize = 16 << 10;

pub struct Dialer {
    network: UpstreamNetwork,
    pub trust: Arc<Trust>,
}

/// What a connection is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Payload {
    Bytes,
    /// One plain HTTP request. A proxy gets that itself, as many allow no tunnel to port 80.
    Request,
}

impl Dialer {
    pub fn new(network: UpstreamNetwork, trust: Arc<Trust>) -> Self {
        Self { network, trust }
    }

    pub fn proxy_for(&self, target: &Target) -> Option<&Proxy> {
        self.network.proxy_for(target)
    }

    /// Connects to a host that the operator chose, rather than a sandbox.
    pub async fn dial(&self, target: &Target) -> io::Result<TcpStream> {
        let addresses = match self.proxy_for(target) {
            Some(_) => Vec::new(),
            None => timeout(CONNECT_TIMEOUT, look_up(target)).await??,
        };
        self.connect(target, &addresses, Payload::Bytes).await
    }

    /// Empty for a name that only the proxy can resolve.
    pub async fn resolve(&self, target: &Target) -> io::Result<Vec<SocketAddr>> {
        if self.proxy_for(target).is_none() {
            return look_up(target).await;
        }
        let found = timeout(LOOKUP_TIMEOUT_BEHIND_PROXY, look_up(target)).await;
        Ok(found.ok().and_then(Result::ok).unwrap_or_default())
    }

    /// `addresses` are those of `target`. A proxy is given the name, since its own rules go by that.
    pub async fn connect(
        &self,
        target: &Target,
        addresses: &[SocketAddr],
        payload: Payload,
    ) -> io::Result<TcpStream> {
        let Some(proxy) = self.proxy_for(target) else {
            return connect_to_any(addresses).await;
        };
        let through_proxy = async {
            let mut stream = connect_to_any(&look_up(&proxy.target).await?).await?;
            if payload == Payload::Bytes {
                open_tunnel(&mut stream, proxy, target).await?;
            }
            io::Result::Ok(stream)
        };
        let outcome = timeout(CONNECT_TIMEOUT * 2, through_proxy).await;
        outcome
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(|error| io::Error::other(format!("the proxy {}: {error}", proxy.target)))
    }

    /// Starts TLS, and verifies that the server is `target`.
    pub async fn secure(
        &self,
        target: &Target,
        stream: TcpStream,
        protocols: &[&[u8]],
    ) -> io::Result<TlsStream<TcpStream>> {
        let handshake = super::tls::secure(
            target.host.to_string(),
            stream,
            self.trust.store(),
            protocols,
        );
        timeout(CONNECT_TIMEOUT, handshake).await?
    }
}

async fn look_up(target: &Target) -> io::Result<Vec<SocketAddr>> {
    match &target.host {
        Host::Address(address) => Ok(vec![SocketAddr::new(*address, target.port)]),
        Host::Name(name) => Ok(tokio::net::lookup_host((name.as_str(), target.port))
            .await?
            .collect()),
    }
}

async fn connect_to_any(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    // Each address gets its share of the time, so a dead IPv6 route leaves IPv4 a chance.
    let share = CONNECT_TIMEOUT / addresses.len().clamp(1, 4) as u32;
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in addresses {
        outcome = timeout(share, TcpStream::connect(address))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        if outcome.is_ok() {
            break;
        }
    }
    let stream = outcome?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn open_tunnel(stream: &mut TcpStream, proxy: &Proxy, target: &Target) -> io::Result<()> {
    let login = proxy
        .authorization()
        .map(|value| format!("Proxy-Authorization: {value}\r\n"));
    let request = format!(
        "CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n",
        login.unwrap_or_default()
    );
    stream.write_all(request.as_bytes()).await?;

    // A byte at a time, because what follows the answer is the server's. SSH speaks first.
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\n")
        && !answer.ends_with(b"\n\n")
        && answer.len() < MAX_ANSWER_BYTES
    {
        answer.push(stream.read_u8().await?);
    }
    // Only the status is passed on. The rest could repeat the password.
    let status = String::from_utf8_lossy(&answer)
        .split_whitespace()
        .nth(1)
        .and_then(|status| status.parse().ok());
    Err(io::Error::other(match status {
        Some(200..=299_u16) => return Ok(()),
        Some(407) => "it wants a valid user and password (HTTP 407); the operator can put them in \
                      `proxy` under [network]"
            .into(),
        Some(status) => format!("it opens no tunnel (HTTP {status})"),
        None => "its answer is not HTTP".into(),
    }))
}
