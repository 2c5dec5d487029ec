//! Asks the host's name servers for the records that the C library's look-up does not give.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::net::rules::names::Inquiry;

const PORT: u16 = 53;
/// For each server. The program that has asked gives up after about five seconds.
const PATIENCE: Duration = Duration::from_secs(2);

/// The message that answers `inquiry`.
pub async fn look_up(inquiry: Inquiry) -> Option<Vec<u8>> {
    let settings = tokio::fs::read("/etc/resolv.conf")
        .await
        .unwrap_or_default();
    let (settings, _) = resolv_conf::Config::parse_with_errors(&settings);
    for server in settings.get_nameservers_or_local() {
        if let Ok(Ok(reply)) = timeout(PATIENCE, ask(server.into(), &inquiry)).await
            && let Ok(reply) = Packet::parse(&reply)
            && matches!(reply.rcode(), RCODE::NoError | RCODE::NameError)
        {
            return inquiry.answer(Some(reply));
        }
    }
    inquiry.answer(None)
}

async fn ask(server: IpAddr, inquiry: &Inquiry) -> io::Result<Vec<u8>> {
    let id = getrandom::u32().map_err(io::Error::other)? as u16;
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new_unchecked(&inquiry.name);
    query.questions.push(Question::new(
        name,
        inquiry.kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let query = query.build_bytes_vec().map_err(io::Error::other)?;

    let any = match server {
        IpAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let server = SocketAddr::new(server, PORT);
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&query).await?;
    let mut reply = Vec::with_capacity(u16::MAX.into());
    while !reply.starts_with(&id.to_be_bytes()) {
        reply.clear();
        socket.recv_buf(&mut reply).await?;
    }
    match simple_dns::header_buffer::has_flags(&reply, PacketFlag::TRUNCATION) {
        Ok(true) => ask_over_tcp(server, &query).await,
        _ => Ok(reply),
    }
}

async fn ask_over_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server).await?;
    stream
        .write_all(&[&(query.len() as u16).to_be_bytes(), query].concat())
        .await?;
    let mut reply = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}
