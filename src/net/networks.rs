//! The networks of this process's runs: which of them offer services, and which wait for an answer.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use cordon_policy::config::{AllowScope, Settings};
use cordon_policy::planner::{PlanContext, Planned};
use cordon_sandbox::plan::Access;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::credentials::intercept::Exits;
use super::credentials::relay::Relay;
use super::rules::gate::Gate;
use super::rules::questions::Verdict;
use crate::api::{HostRequest, JobId, RequestId};
use crate::blocking::unblock;
use crate::net::rules::names::is_this_machine;
use crate::sandbox::NetnsSockets;
use cordon_policy::config::{Host, Target};
use tokio::net::TcpStream;

/// Each takes two descriptors in every run that can reach it.
const MAX_SERVICE_PORTS: usize = 64;

#[derive(Default)]
pub struct Networks {
    /// The oldest first.
    members: Mutex<Vec<Arc<Member>>>,
    /// Fires when a service opens or closes a port, or ends.
    services_changed: watch::Sender<()>,
    /// As they were last read.
    settings: Mutex<Option<Arc<Settings>>>,
    asked: Notify,
    has_terminal: AtomicBool,
}

#[derive(Clone)]
pub struct JobIdentity {
    pub id: JobId,
    pub owner: String,
    pub client: String,
    pub is_service: bool,
}

/// The network of one run.
pub struct Member {
    pub gate: Arc<Gate>,
    pub relay: Option<Arc<Relay>>,
    pub sockets: NetnsSockets,
    pub job: Option<JobIdentity>,
    pub context: Arc<PlanContext>,
    pub planned: Arc<Planned>,
}

/// Dropping it takes a run's network out.
pub struct Membership {
    networks: &'static Networks,
    member: Arc<Member>,
}

/// The kernel sends no word when a program starts to listen. Most do so early, so looks are
/// frequent at first.
pub struct Looks(Instant);

impl Networks {
    pub fn of_process() -> &'static Self {
        static NETWORKS: LazyLock<Networks> = LazyLock::new(Networks::default);
        &NETWORKS
    }
    pub(super) fn join(&'static self, member: Arc<Member>) -> Membership {
        self.members.lock().push(Arc::clone(&member));
        // The run may have been planned before the profiles were last read.
        self.catch_up(&member);
        Membership {
            networks: self,
            member,
        }
    }

    /// Lets each run reach what its profile and projects allow now. What it had before, it keeps.
    pub fn widen(&self, settings: &Arc<Settings>) {
        *self.settings.lock() = Some(Arc::clone(settings));
        self.all().iter().for_each(|member| self.catch_up(member));
    }

    fn catch_up(&self, member: &Member) {
        let latest = self.settings.lock().clone();
        if let Some(newer) = latest.filter(|it| !Arc::ptr_eq(it, &member.context.settings)) {
            member.gate.widen(&member.context.hosts_under(&newer));
        }
    }

    pub fn answer(&self, id: RequestId, verdict: Verdict) {
        self.all()
            .iter()
            .for_each(|member| member.gate.answer(id, verdict));
    }

    /// Says that this process asks its own terminal, so that a run need not be a job to ask.
    pub fn attend(&self) {
        self.has_terminal.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_terminal(&self) -> bool {
        self.has_terminal.load(Ordering::Relaxed)
    }

    pub(super) fn asked(&self) -> &Notify {
        &self.asked
    }

    /// The open requests, each with where its host could be allowed for good.
    pub fn requests(&self) -> Vec<(HostRequest, AllowScope)> {
        let of_member = |member: Arc<Member>| {
            let requests = member.gate.traffic.borrow().requests.clone();
            requests
                .into_iter()
                .map(move |request| (request, member.context.allow_scope()))
        };
        self.all().into_iter().flat_map(of_member).collect()
    }

    /// Waits for a request to be open.
    pub async fn next_request(&self) -> (HostRequest, AllowScope) {
        loop {
            match self.requests().into_iter().next() {
                Some(request) => return request,
                None => self.asked.notified().await,
            }
        }
    }

    /// Connects to a server of the run behind `gate` itself, if `target` is one. Not every program
    /// knows that such an address needs no proxy.
    pub(super) async fn own_server(&self, gate: &Gate, target: &Target) -> Option<TcpStream> {
        let addresses = match &target.host {
            Host::Address(address) if address.is_loopback() => vec![*address],
            // Debian gives the machine's name an address of its own.
            Host::Name(name) if is_this_machine(name) => {
                [&NetnsSockets::LOCALHOST[..], &[[127, 0, 1, 1].into()]].concat()
            }
            _ => return None,
        };
        let is_named = gate
            .rules
            .borrow()
            .iter()
            .any(|it| it.names(&target.host) && it.port() == target.port);
        let member = self
            .all()
            .into_iter()
            .find(|it| std::ptr::eq(&*it.gate, gate));
        let member = member.filter(|_| !is_named)?;
        for address in addresses {
            if let Ok(server) = member
                .sockets
                .connect_at((address, target.port).into())
                .await
            {
                return Some(server);
            }
        }
        None
    }

    fn all(&self) -> Vec<Arc<Member>> {
        self.members.lock().clone()
    }

    /// The same client's other jobs, the oldest first.
    pub(super) fn neighbours(&self, of: &Member) -> Vec<Arc<Member>> {
        let is_neighbour = |other: &&Arc<Member>| match (&of.job, &other.job) {
            (Some(ours), Some(theirs)) => ours.owner == theirs.owner && ours.id != theirs.id,
            _ => false,
        };
        self.members
            .lock()
            .iter()
            .filter(is_neighbour)
            .cloned()
            .collect()
    }

    /// The services that `user` can reach. Where two have one port, the first counts.
    pub(super) fn services_for(&self, user: &Member) -> Vec<Arc<Member>> {
        let mut services = self.neighbours(user);
        services.retain(|service| user.can_reach(service));
        services.sort_by_key(|service| service.workspace() != user.workspace());
        services
    }

    pub(super) fn watch_services(&self) -> watch::Receiver<()> {
        self.services_changed.subscribe()
    }

    pub(super) async fn follow_service(&self, service: Arc<Member>) {
        let looks = Looks::begin();
        loop {
            looks.pause().await;
            self.look_at_service(&service).await;
        }
    }

    pub(super) async fn look_at_service(&self, service: &Arc<Member>) {
        let ports: BTreeSet<_> = service
            .listening()
            .await
            .into_iter()
            .take(MAX_SERVICE_PORTS)
            .collect();
        let has_changed = service.gate.traffic.send_if_modified(|traffic| {
            std::mem::replace(&mut traffic.listening, ports) != traffic.listening
        });
        if has_changed {
            self.services_changed.send_replace(());
        }
    }
}

impl Member {
    pub fn exits(&self) -> Exits {
        Exits {
            gate: Arc::clone(&self.gate),
            relay: self.relay.clone(),
        }
    }

    pub fn is_service(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.is_service)
    }

    /// The ports on which its programs listen now.
    pub async fn listening(self: &Arc<Self>) -> BTreeSet<u16> {
        let this = Arc::clone(self);
        unblock(move || this.sockets.listening()).await
    }

    /// The ports that it offers as a service.
    pub fn service_ports(&self) -> BTreeSet<u16> {
        self.gate.traffic.borrow().listening.clone()
    }

    /// A run that can write where a service works could already change what that runs.
    pub fn can_reach(&self, service: &Self) -> bool {
        let writes = match self.workspace() == service.workspace() {
            true => self.view().is_some() || self.planned.writes_workspace(&self.context),
            false => self.planned.plan.access(service.workspace()) == Some(Access::Write),
        };
        service.is_service() && self.view() == service.view() && writes
    }

    pub fn workspace(&self) -> &PathBuf {
        &self.context.workspace.path
    }

    pub fn view(&self) -> Option<&PathBuf> {
        self.context.view.as_ref().map(|view| &view.folder)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Self { networks, member } = self;
        networks
            .members
            .lock()
            .retain(|other| !Arc::ptr_eq(other, member));
        if member.is_service() {
            networks.services_changed.send_replace(());
        }
    }
}

impl Looks {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    pub async fn pause(&self) {
        let is_early = self.0.elapsed() < Duration::from_secs(30);
        tokio::time::sleep(Duration::from_millis(if is_early { 20 } else { 200 })).await;
    }
}
