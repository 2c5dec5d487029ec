//! A broker for one command of the operator's. Its calls take the same path as a client's, and are
//! audited.

use std::path::PathBuf;
use std::sync::Arc;

use crate::api::{Context, Result};
use crate::broker::{Broker, Call, Caller};
use crate::operator;
use crate::server::{Instance, Role};
use cordon_policy::config::{Account, Overrides, Scope, Settings};
use cordon_sandbox::Cgroups;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::runtime::Runtime;

/// Dropping it ends its jobs.
pub struct Operator {
    instance: Arc<Instance>,
    runtime: Option<Runtime>,
}

impl Operator {
    pub fn start(
        settings: Arc<Settings>,
        cgroups: cordon_sandbox::Result<Cgroups>,
        role: Role,
    ) -> Result<Self> {
        let runtime = Runtime::new().cannot("start the event loop")?;
        let instance = runtime.block_on(async { Instance::start(settings, cgroups, role) })?;
        Ok(Self {
            instance,
            runtime: Some(runtime),
        })
    }

    /// For a command on what runs have changed there. That can be looked at after the folder has gone.
    pub fn in_workspace(
        workspace: PathBuf,
        config: Option<PathBuf>,
        with_secrets: bool,
    ) -> Result<Self> {
        let root = match workspace.is_dir() {
            true => workspace,
            false => Account::current()?.home.path,
        };
        let overrides = Overrides {
            config,
            roots: vec![root],
            ..Overrides::default()
        };
        let settings = Settings::load(&overrides, Scope::WhatWorks { with_secrets })?;
        Self::start(settings, Cgroups::discover(), Role::OtherCommand)
    }

    pub fn instance(&self) -> &Arc<Instance> {
        &self.instance
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.instance.broker
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime
            .as_ref()
            .expect("only the drop takes it")
            .block_on(work)
    }

    /// `name` is what the audit log calls it. The outcome is not redacted.
    pub fn call<T, F>(&self, name: &str, arguments: Value, act: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Call) -> BoxFuture<'a, Result<T>>,
    {
        self.block_on(operator::call(
            self.broker(),
            Caller::operator(),
            &operator::action(name),
            &arguments,
            act,
        ))
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.block_on(self.instance.shut_down());
        // A name look-up that hangs must not hold up the exit.
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}
