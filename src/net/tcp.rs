//! Options for a TCP connection that may last for hours.

use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::TcpStream;

/// A peer that vanishes without a word is given up after about this long, which cancels its calls.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(60);

pub fn tune(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, DEAD_PEER_TIMEOUT / 2)?;
    sockopt::set_tcp_keepintvl(stream, DEAD_PEER_TIMEOUT / 6)?;
    Ok(sockopt::set_tcp_user_timeout(
        stream,
        DEAD_PEER_TIMEOUT.as_millis() as u32,
    )?)
}
