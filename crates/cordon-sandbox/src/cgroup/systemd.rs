//! Asks systemd to put this process in a scope whose cgroup is cordon's to divide.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::Uid;

use crate::error::{Context, Error, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

pub fn is_running() -> bool {
    sd_notify::booted().unwrap_or(false)
}

/// Returns the scope's cgroup, once `own_folder` shows that this process has arrived there.
pub fn enter_delegated_scope(own_folder: impl Fn() -> Result<PathBuf>) -> Result<PathBuf> {
    if !is_running() {
        return Err(Error::new(
            "cordon has no cgroup to itself, and there is no systemd to ask for one",
        ));
    }
    let uid = Uid::effective();
    let pid = std::process::id().to_string();
    let scope = format!(
        "cordon-{pid}-{:08x}.scope",
        getrandom::u32().cannot("get random bytes")?
    );
    // MCP clients start their servers with few variables, so the usual place stands in.
    let runtime =
        std::env::var_os("XDG_RUNTIME_DIR").unwrap_or_else(|| format!("/run/user/{uid}").into());

    let reply = Command::new("/usr/bin/busctl")
        .env_clear()
        .env("XDG_RUNTIME_DIR", runtime)
        .arg(if uid.is_root() { "--system" } else { "--user" })
        .arg(format!("--timeout={}", TIMEOUT.as_secs()))
        .args([
            "call",
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ])
        .args([
            "StartTransientUnit",
            "ssa(sv)a(sa(sv))",
            &scope,
            "fail",
            "4",
        ])
        .args(["PIDs", "au", "1", &pid])
        .args(["Delegate", "b", "true"])
        // One sandbox that runs out of memory must not end the scope.
        .args(["OOMPolicy", "s", "continue"])
        .args(["CollectMode", "s", "inactive-or-failed", "0"])
        .stdin(Stdio::null())
        .output()
        .cannot("run busctl")?;
    if !reply.status.success() {
        let cause = String::from_utf8_lossy(&reply.stderr);
        return Err(Error::new(format_args!(
            "systemd gave cordon no cgroup: {}",
            cause.trim()
        )));
    }

    // The reply only says that the job is queued.
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        match own_folder()? {
            folder if folder.ends_with(&scope) => return Ok(folder),
            _ => std::thread::sleep(Duration::from_micros(500)),
        }
    }
    Err(Error::new(format_args!(
        "systemd did not move cordon to {scope}"
    )))
}
