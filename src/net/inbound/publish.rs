//! Makes a port that a run listens on reachable at the host's 127.0.0.1, and in the run's siblings.
//!
//! Siblings are the runs of one profile and workspace, in any cordon process. The one that
//! publishes a port holds a lock on a file of that name, which says whose the port is.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use cordon_policy::config::Profile;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::api::{Denial, DenialKind};
use crate::net::connections::{Connections, splice};
use crate::net::networks::{Looks, Member};

#[derive(Clone)]
pub struct Port {
    pub address: SocketAddr,
    record: PathBuf,
    /// The profile and the workspace.
    family: Vec<u8>,
    /// Whether it was in use on the host when the run started. It is then in use inside as well.
    pub was_taken: bool,
}

impl Port {
    /// The ports that `profile` publishes. Each says whether it is in use on the host now.
    pub fn of_profile(profile: &Profile, workspace: &Path, state_folder: &Path) -> Vec<Self> {
        let mut ports: Vec<Self> = Vec::new();
        for number in &profile.network.publish {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number.get()));
            if ports.iter().any(|port| port.address == address) {
                continue;
            }
            let family = [profile.name.as_bytes(), workspace.as_os_str().as_bytes()].join(&0);
            let mut port = Self {
                address,
                record: state_folder.join(format!("ports/{number}")),
                family,
                was_taken: false,
            };
            port.was_taken = port.is_taken();

            ports.push(port);
        }
        ports
    }

    fn number(&self) -> u16 {
        self.address.port()
    }

    /// `inside` holds the port in the sandbox if it was taken.
    pub(in crate::net) async fn serve(
        self,
        mut inside: Option<TcpListener>,
        member: Arc<Member>,
        connections: Connections,
    ) {
        let looks = Looks::begin();
        loop {
            if let Some(listener) = inside.take() {
                tokio::select! {
                    () = connections.clone().accept(listener, |inside| self.clone().join_sibling(inside)) => {}
                    () = self.while_taken(&member, &looks) => {}
                }
            } else if member.listening().await.contains(&self.number()) {
                self.publish(&member, &connections, &looks).await;
            } else if self.is_siblings() {
                inside = member.sockets.listen(self.address).await.ok();
            }
            if inside.is_none() {
                looks.pause().await;
            }
        }
    }

    /// What to tell a run that tries to listen while the port is held for another.
    pub(in crate::net) fn in_use(&self) -> Denial {
        self.denial("it is in use on the host")
    }

    async fn while_taken(&self, member: &Arc<Member>, looks: &Looks) {
        while self.is_taken() {
            // A dev server that finds its port in use takes the next, which is not published.
            if !self.is_siblings() && !member.listening().await.is_empty() {
                member.gate.note_refusal(self.in_use());
            }
            looks.pause().await;
        }
    }

    /// Returns when the run no longer listens, or if the port can't be had.
    async fn publish(&self, member: &Arc<Member>, connections: &Connections, looks: &Looks) {
        let number = self.number();
        let (listener, _record) = match self.claim() {
            Ok(claimed) => claimed,
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                return member.gate.note_refusal(self.in_use());
            }
            Err(error) => return member.gate.note_refusal(self.denial(error)),
        };
        member.gate.traffic.send_modify(|traffic| {
            traffic.published.insert(number);
            traffic.refused.remove(&self.address.to_string());
        });
        let while_listening = async {
            while member.listening().await.contains(&number) {
                looks.pause().await;
            }
        };
        tokio::select! {
            () = connections.clone().accept(listener, |outside| carry_in(outside, Arc::clone(member), number)) => {}
            () = while_listening => {}
        }
    }

    fn claim(&self) -> io::Result<(TcpListener, File)> {
        let listener = self.bind()?.listen(128)?;
        self.record
            .parent()
            .map(|folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))
            .transpose()?;
        let mut record = File::create(&self.record)?;
        record.write_all(&self.family)?;
        // Others hold it only for a moment, to see whether anyone does.
        record.lock().map(|()| (listener, record))
    }

    /// Sockets that are only bound don't get in each other's way, so neither do two runs that look
    /// at once.
    fn bind(&self) -> io::Result<TcpSocket> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(self.address).map(|()| socket)
    }

    fn is_taken(&self) -> bool {
        self.bind()
            .is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    }

    fn is_siblings(&self) -> bool {
        File::open(&self.record)
            .is_ok_and(|record| matches!(record.try_lock_shared(), Err(TryLockError::WouldBlock)))
            && fs::read(&self.record).is_ok_and(|family| family == self.family)
    }

    /// Whatever else has the port on the host stays out of reach.
    async fn join_sibling(self, inside: TcpStream) {
        if self.is_siblings()
            && let Ok(outside) = TcpStream::connect(self.address).await
        {
            let _ = outside.set_nodelay(true);
            splice(inside, outside, None).await;
        }
    }

    fn denial(&self, cause: impl std::fmt::Display) -> Denial {
        let hint = format!(
            "port {} can't be published: {cause}; stop what has it there, or publish another",
            self.number()
        );
        Denial::new(DenialKind::Publish, self.address, hint)
    }
}

async fn carry_in(outside: TcpStream, member: Arc<Member>, port: u16) {
    if let Ok(inside) = member.sockets.connect(port).await {
        splice(outside, inside, None).await;
    }
}
