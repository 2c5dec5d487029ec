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
use std::time::{Duration, Instant};
use std::{fs, io};

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::gate::Gate;
use super::{accept, forward};
use crate::config::Profile;
use crate::sandbox::NetnsSockets;
use crate::wire::{Denial, DenialKind};

/// The kernel sends no word when a program starts to listen. Most do so early, so looks are
/// frequent at first.
const INTERVALS: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(200)];
const EARLY: Duration = Duration::from_secs(30);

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

    /// Why the run can't publish this port, unless it is free or a sibling's.
    pub fn obstacle(&self) -> Option<Denial> {
        (self.was_taken && !self.is_siblings()).then(|| self.denial("it is in use on the host"))
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// `inside` holds the port in the sandbox if it was taken.
    pub(super) async fn serve(
        self,
        mut inside: Option<TcpListener>,
        sockets: Arc<NetnsSockets>,
        gate: Arc<Gate>,
    ) {
        let number = self.number();
        let began = Instant::now();
        let pause = || tokio::time::sleep(INTERVALS[usize::from(began.elapsed() > EARLY)]);
        let is_listening = || sockets.listening().contains(&number);
        loop {
            if let Some(listener) = inside.take() {
                tokio::select! {
                    () = accept(listener, |inside| self.clone().join_sibling(inside)) => {}
                    () = async { while self.is_taken() { pause().await } } => {}
                }
            } else if is_listening() {
                match self.claim() {
                    Ok((listener, _record)) => {
                        gate.traffic.send_modify(|traffic| {
                            traffic.published.insert(number);
                            traffic.refused.remove(&self.address.to_string());
                        });
                        tokio::select! {
                            () = accept(listener, |outside| carry_in(outside, Arc::clone(&sockets), number)) => {}
                            () = async { while is_listening() { pause().await } } => {}
                        }
                    }
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                        gate.note_refusal(self.denial("it is in use on the host"))
                    }
                    Err(error) => gate.note_refusal(self.denial(error)),
                }
            } else if self.is_siblings() {
                inside = sockets.listen(number).await.ok();
            }
            if inside.is_none() {
                pause().await;
            }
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
    async fn join_sibling(self, mut inside: TcpStream) {
        if self.is_siblings()
            && let Ok(mut outside) = TcpStream::connect(self.address).await
        {
            let _ = outside.set_nodelay(true);
            forward::splice(&mut inside, &mut outside).await;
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

async fn carry_in(mut outside: TcpStream, sockets: Arc<NetnsSockets>, port: u16) {
    if let Ok(mut inside) = sockets.connect(port).await {
        let _ = inside.set_nodelay(true);
        forward::splice(&mut outside, &mut inside).await;
    }
}
