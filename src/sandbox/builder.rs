//! Init's second thread, which builds the file tree while the first makes the network and shuts itself in.
//!
//! Capabilities, the network namespace, seccomp and Landlock each belong to one thread. Only the first gets
//! them, so this one must be gone before anything runs.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};
use std::thread;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::kill;
use nix::unistd::{Pid, getpid, gettid};

use super::channel::{Channel, Order, out_of_turn};
use super::command::Starter;
use super::landlock;
use super::root::Root;
use super::seccomp::Filter;
use crate::plan::Plan;
use crate::wire::{Code, Context, Result};

pub struct Builder<'scope> {
    thread: ScopedJoinHandle<'scope, Result<Tree>>,
    id: Pid,
}

/// The host's files stay in reach until this is dropped.
pub struct HostFiles {
    _needed: mpsc::SyncSender<Infallible>,
}

/// A file tree that has become the process's root.
pub struct Tree {
    pub rules: landlock::Rules,
    pub starter: Option<Starter>,
    pub cache_trouble: Option<String>,
}

impl<'scope> Builder<'scope> {
    /// Returns once the plan has come. The builder reads nothing else from `channel`.
    pub fn start(scope: &'scope Scope<'scope, '_>, channel: &'scope Channel) -> Result<(Self, Arc<Plan>, HostFiles)> {
        let ((share, shared), (needed, released)) = (mpsc::sync_channel(1), mpsc::sync_channel(0));
        let build = move || {
            // What no plan affects is done while the supervisor is still making one.
            let root = Root::furnished()?;
            let (Order::Confine(plan), streams) = channel.receive().cannot("reach the supervisor")? else {
                return Err(out_of_turn());
            };
            let plan = Arc::new(plan);
            let _ = share.send((gettid(), Arc::clone(&plan)));
            // For the first thread, which has more to do.
            Filter::get(plan.allow_ptrace)?;

            let mut rules = landlock::Rules::new(streams)?;
            let mut root = root.build(&plan.mounts, |kind, tree| rules.allow(kind, tree))?;
            let cache_trouble = root.cache_trouble.take();
            let Err(mpsc::RecvError) = released.recv();
            root.pivot()?;
            let starter = plan.is_for_program().then(|| Starter::new(rules.abi())).transpose()?;
            Ok(Tree { rules: rules.completed()?, starter, cache_trouble })
        };
        let thread = thread::Builder::new().spawn_scoped(scope, build).cannot("start on the sandbox's files")?;
        match shared.recv() {
            Ok((id, plan)) => Ok((Self { thread, id }, plan, HostFiles { _needed: needed })),
            Err(mpsc::RecvError) => join(thread).and(Err(out_of_turn())),
        }
    }

    pub fn finish(self) -> Result<Tree> {
        let tree = join(self.thread);
        // For some microseconds after the join, it still counts against the limit on processes.
        while exists(self.id) {
            thread::yield_now();
        }
        tree
    }
}

fn join(thread: ScopedJoinHandle<'_, Result<Tree>>) -> Result<Tree> {
    thread.join().unwrap_or_else(|_| Err(Code::Internal.because("the thread for the sandbox's files panicked")))
}

fn exists(thread: Pid) -> bool {
    kill(thread, None).is_ok()
}
