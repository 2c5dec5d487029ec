//! One cordon process that takes calls: a server, or a command of the operator's for as long as it
//! lasts.

use std::sync::{Arc, OnceLock};

use cordon_policy::config::{Scope, Settings};
use cordon_sandbox::Cgroups;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::tokens::Logins;
use super::upkeep::{Role, Upkeep};
use crate::api::{JobId, Result};
use crate::broker::Broker;
use crate::jobs::Jobs;
use crate::net::{Networks, Verdict};
use crate::review::{ViewSet, recover_undos};
use crate::run::Runner;
use crate::store::{Acknowledgement, ControlChannel, ControlMessage, DrainRequest, Store};

pub struct Instance {
    pub broker: Arc<Broker>,
    pub logins: Arc<Logins>,
    /// Fires when a drain has come to its end, so that the server is to stop.
    pub drained: CancellationToken,
    role: Role,
    upkeep: Arc<Upkeep>,
    /// Takes requests for a reload, if this process reloads.
    reloads: OnceLock<mpsc::UnboundedSender<Acknowledgement>>,
}

impl Instance {
    /// It blocks while it opens the state, which is before anything can be waiting for an answer.
    pub fn start(
        settings: Arc<Settings>,
        cgroups: cordon_sandbox::Result<Cgroups>,
        role: Role,
    ) -> Result<Arc<Self>> {
        let store = Arc::new(Store::open(&settings.account.state_folder)?);
        ViewSet::recover_all(&store);
        recover_undos(&store);
        let control = store.announce()?;
        if role == Role::DetachedJob {
            store.announce_detached(control.id)?;
        }
        let jobs = Jobs::new(store, control.id)?;
        jobs.count_detached();
        let broker = Broker::new(settings, jobs, Runner::with_launcher(cgroups)?);
        let instance = Arc::new(Self {
            logins: Logins::new(Arc::clone(&broker)),
            upkeep: Upkeep::start(Arc::clone(&broker), role),
            reloads: OnceLock::new(),
            drained: CancellationToken::new(),
            role,
            broker,
        });
        tokio::spawn(Arc::clone(&instance).take_messages(control));
        Ok(instance)
    }

    /// Running jobs keep the settings that they started with, but gain any new hosts. It can block.
    pub fn reload(&self, settings: Arc<Settings>) {
        // First, or a new run could be given a host that the new settings have dropped.
        Networks::of_process().widen(&settings);
        self.broker.fleet.keep_only(&settings.machines);
        self.broker.set_settings(settings);
        self.broker.runner.pool.clear();
        self.upkeep.settings_have_changed();
    }

    /// Other processes' requests for a reload. Each waits until its receipt is dropped.
    pub fn reload_requests(&self) -> mpsc::UnboundedReceiver<Acknowledgement> {
        let (sender, requests) = mpsc::unbounded_channel();
        let _ = self.reloads.set(sender);
        requests
    }

    /// Ends every job, and returns when nothing of them is left.
    pub async fn shut_down(&self) {
        let Broker {
            jobs,
            runner,
            fleet,
            ..
        } = &*self.broker;
        jobs.stopping.cancel();
        jobs.tasks.close();
        jobs.tasks.wait().await;
        self.upkeep.finish().await;
        tokio::join!(runner.stop(), fleet.close());
        jobs.store.withdraw(jobs.server);
    }

    /// Whatever can take a while gets a task of its own, so that it never holds up a signal.
    async fn take_messages(self: Arc<Self>, mut control: ControlChannel) {
        while let Ok(message) = control.next_message().await {
            let this = Arc::clone(&self);
            match message {
                ControlMessage::Signal(id, number) => {
                    if let Ok(signal) = Signal::try_from(number) {
                        self.broker.jobs.signal(id, signal);
                    }
                }
                ControlMessage::Allow(id) => Networks::of_process().answer(id, Verdict::Allowed),
                ControlMessage::Deny(id) => Networks::of_process().answer(id, Verdict::Denied),
                ControlMessage::Input(number) => drop(tokio::spawn(async move {
                    let jobs = Arc::clone(&this.broker.jobs);
                    let deliver = async move |(id, input)| jobs.deliver(id, input).await;
                    this.broker.store().answer(number, deliver).await
                })),
                ControlMessage::Attach(number) => drop(tokio::spawn(async move {
                    let jobs = Arc::clone(&this.broker.jobs);
                    let attach = async move |(id, socket)| jobs.attach(id, socket).await;
                    this.broker.store().answer(number, attach).await
                })),
                ControlMessage::DetachedChanged => drop(tokio::task::spawn_blocking(move || {
                    this.broker.jobs.count_detached()
                })),
                ControlMessage::Drain(request) => drop(tokio::spawn(this.drain(request))),
                ControlMessage::TokensChanged => drop(tokio::task::spawn_blocking(move || {
                    this.logins.end_revoked()
                })),
                ControlMessage::StateReplaced => {
                    drop(tokio::task::spawn_blocking(move || this.start_over()))
                }
                ControlMessage::DropSpares(number) => drop(tokio::spawn(async move {
                    this.broker.runner.pool.clear_and_wait().await;
                    drop(this.broker.store().receipt(number));
                })),
                ControlMessage::Reload(number) => {
                    let receipt = self.broker.store().receipt(number);
                    match self.reloads.get() {
                        Some(reloads) => drop(reloads.send(receipt)),
                        None => drop(tokio::task::spawn_blocking(move || {
                            this.read_hosts_again(receipt)
                        })),
                    }
                }
            }
        }
    }

    async fn drain(self: Arc<Self>, request: DrainRequest) {
        let Jobs { store, server, .. } = &*self.broker.jobs;
        let is_http = || store.http_servers().any(|(other, _)| other == *server);
        let serves = matches!(self.role, Role::Server | Role::DetachedJob);
        if !serves || !(request.all || is_http()) {
            let _ = store.answer_drain(request, *server, false);
            return;
        }
        tracing::info!("draining: no new job is started");
        let answer = OnceLock::new();
        let is_wanted = || {
            // Only now is it true that new jobs are refused.
            answer.get_or_init(|| store.answer_drain(request, *server, true));
            store.is_drain_wanted(request)
        };
        // When a service's own process exits, systemd ends all that it has started.
        let is_service = std::env::var_os("NOTIFY_SOCKET").is_some();
        if self.broker.jobs.drain(is_service, is_wanted).await {
            // It stays open until this process has exited.
            std::mem::forget(answer);
            self.drained.cancel();
        } else {
            tracing::info!("the drain has been given up");
        }
    }

    /// A command does not reload, but its job must gain new hosts as a server's does.
    fn read_hosts_again(&self, _receipt: Acknowledgement) {
        let overrides = self.broker.settings().overrides_again();
        match Settings::load(
            &overrides,
            Scope::WhatWorks {
                with_secrets: false,
            },
        ) {
            Ok(settings) => Networks::of_process().widen(&settings),
            Err(error) => tracing::warn!("this job gains no hosts: {error}"),
        }
    }

    /// The database is another one now. Its tokens count, and a job that it does not know could
    /// never be found.
    fn start_over(&self) {
        tracing::warn!("the state has been deleted or replaced; going on with what is there now");
        let jobs = &self.broker.jobs;
        self.logins.end_revoked();
        let running = jobs.ids();
        // Behind whatever is being recorded just now, so that a job which is new is not taken for a
        // lost one.
        let own = Arc::clone(jobs);
        drop(jobs.writer.submit(move |store| {
            let is_lost = |id: &JobId| {
                !store
                    .job(*id)
                    .is_ok_and(|job| job.is_some_and(|job| job.server == Some(own.server)))
            };
            running
                .into_iter()
                .filter(is_lost)
                .for_each(|id| own.signal(id, Signal::SIGTERM));
            Ok(())
        }));
        self.upkeep.settings_have_changed();
    }
}
