//! The process of one detached job. It is that job's server, and ends with it.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use cordon_policy::config::{AccessLevel, Scope, Settings};
use cordon_sandbox::Cgroups;
use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::instance::Instance;
use super::upkeep::Role;
use crate::api::{Code, Context, Redacted, Result, Run};
use crate::blocking::unblock;
use crate::broker::{Client, ToolSpec};
use crate::tools::{DETACHED_ARGUMENT, DetachedWork, Handover, Report};

/// Started with `is_second` false, it starts itself again in a session of its own, and exits.
pub fn serve_detached(is_second: bool) -> io::Result<()> {
    if !is_second {
        rustix::process::setsid()?;
        // A lock or a pipe of its caller's would be held for as long as the job lasts.
        cordon_sandbox::pass_on_only_streams()?;
        let mut command = std::process::Command::new("/proc/self/exe");
        command.arg0("cordon").args([DETACHED_ARGUMENT, "serve"]);
        return command.spawn().map(drop);
    }
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let handover = serde_json::from_reader(io::BufReader::new(&channel))?;
    // The caller may have gone. One that is suspended must not hold the job up.
    let (sender, reports) = std::sync::mpsc::sync_channel::<Report>(64);
    let writer = std::thread::Builder::new().spawn(move || {
        for report in reports {
            let _ = writeln!(&channel, "{}", serde_json::json!(report));
        }
    })?;
    let report = move |report| match report {
        Report::Progress(_) => drop(sender.try_send(report)),
        _ => drop(sender.send(report)),
    };
    if let Err(error) = serve(handover, &report) {
        report(Report::of(Err(error)));
    }
    drop(report);
    let _ = writer.join();
    Ok(())
}

fn serve(handover: Handover<DetachedWork>, report: &dyn Fn(Report)) -> Result<()> {
    let settings = Settings::load(&handover.overrides, Scope::Everything)?;
    // Or the caller's folder could not be unmounted.
    std::env::set_current_dir("/").cannot("leave the caller's folder")?;
    let cgroups = Cgroups::discover();
    let runtime = tokio::runtime::Runtime::new().cannot("start the event loop")?;
    let outcome = runtime.block_on(async {
        let listen = |kind| signal(kind).cannot("handle signals");
        let mut interrupt = listen(SignalKind::interrupt())?;
        let mut terminate = listen(SignalKind::terminate())?;
        let _hangup = listen(SignalKind::hangup())?;
        let instance = Instance::start(settings, cgroups, Role::DetachedJob)?;
        report(Report::Announced);
        let jobs = &instance.broker.jobs;
        let work = async {
            report(Report::of(call(&instance, handover, report).await));
            jobs.await_none().await;
            jobs.store.withdraw_detached(jobs.server);
            // Its notice may go out together with those of other jobs.
            jobs.tasks.close();
            instance
                .drained
                .run_until_cancelled(jobs.tasks.wait())
                .await;
        };
        let stop = async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            jobs.stopping.cancel();
            std::future::pending().await
        };
        tokio::select! { () = work => {}, never = stop => never }
        instance.shut_down().await;
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}

async fn call(
    instance: &Instance,
    handover: Handover<DetachedWork>,
    report: &dyn Fn(Report),
) -> Result<Run> {
    let Handover {
        mut caller,
        tool,
        profile,
        audit,
        work,
        ..
    } = handover;
    let logins = Arc::clone(&instance.logins);
    let caller = unblock(move || {
        logins.follow(&mut caller);
        caller
    });
    let (progress, mut steps) = mpsc::channel(64);
    let client = Client {
        progress,
        ..Client::unattended(caller.await.into())
    };
    let tool = ToolSpec {
        is_recorded_with_job: true,
        ..ToolSpec::new(&tool, AccessLevel::Exec, Some(&profile))
    };
    let call = instance
        .broker
        .call(client, &tool, Default::default(), |call, _| {
            call.take_over(audit);
            async {
                let run = work.act(call).await?;
                Redacted::of(&call.settings.redactor, &run)
            }
            .boxed()
        });
    let mut call = std::pin::pin!(call);
    loop {
        tokio::select! {
            run = &mut call => {
                return serde_json::from_value(run?).map_err(|error| Code::Internal.because(error));
            }
            Some(step) = steps.recv() => report(Report::Progress(step)),
        }
    }
}
