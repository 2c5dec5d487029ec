//! Knows the words with which programs miss something of the host's that no profile can grant.

use crate::api::{Denial, DenialKind};

struct Facility {
    kind: DenialKind,
    name: &'static str,
    complaints: &'static [&'static str],
    /// The paths that its programs miss. To grant those would not help.
    paths: &'static [&'static str],
    hint: &'static str,
}

const FACILITIES: [Facility; 8] = [
    Facility {
        kind: DenialKind::Container,
        name: "docker",
        complaints: &[
            "Is the docker daemon running",
            "failed to connect to the docker API",
            "docker.sock: connect",
            "connect ENOENT /var/run/docker.sock",
            "docker: command not found",
            "docker: not found",
            "Error while fetching server API version",
            "Could not find a working container runtime",
            "Could not find a valid Docker environment",
            "cannot re-exec process",
        ],
        paths: &["docker.sock"],
        hint: "a run has no container engine, since that could get round its guards. Run the \
               program itself, as a service if later calls need it; `cordon pkg add` can supply \
               it. Or the operator can start the container on the host, and allow its port",
    },
    Facility {
        kind: DenialKind::Syscall,
        name: "namespaces",
        complaints: &[
            "unshare failed: Operation not permitted",
            "bwrap: Creating new namespace failed",
            "bwrap: No permissions to create",
            "No usable sandbox!",
            "Failed to move to new namespace",
            "SUID sandbox helper binary was found",
            "without --no-sandbox is not supported",
        ],
        paths: &[],
        hint: "a run can't make a sandbox inside its own. Switch the program's off, as Chromium's \
               and Electron's `--no-sandbox` does",
    },
    Facility {
        kind: DenialKind::Syscall,
        name: "chown",
        complaints: &["changing ownership of", "Cannot change ownership to"],
        paths: &[],
        hint: "a run has only one user, and can't give a file to another. Leave the owner as it \
               is, as tar's `--no-same-owner` does",
    },
    Facility {
        kind: DenialKind::Syscall,
        name: "bind",
        complaints: &[
            "EACCES: permission denied 0.0.0.0:",
            "EACCES: permission denied 127.0.0.1:",
            "EACCES: permission denied ::",
            "bind: permission denied",
            ".bind(self.server_address)\nPermissionError",
        ],
        paths: &[],
        hint: "a run can't listen on a port below 1024, so choose a higher one",
    },
    Facility {
        kind: DenialKind::Host,
        name: "systemd",
        complaints: &[
            "Failed to connect to bus",
            "scope bus via local transport",
            "has not been booted with systemd",
        ],
        paths: &["/run/dbus", "/run/systemd"],
        hint: "a run can't reach systemd. For the host's units there are the tools `svc_status`, \
               `tail_log` and `svc`. Start a server of the project's directly, as a service",
    },
    Facility {
        kind: DenialKind::Host,
        name: "display",
        complaints: &[
            "annot open display",
            "Can't open display",
            "could not connect to display",
            "Missing X server",
            "no display name and no $DISPLAY",
        ],
        paths: &[".X11-unix", ".Xauthority"],
        hint: "a run can't reach the desktop. Start the program headless, or under `xvfb-run`",
    },
    Facility {
        kind: DenialKind::Host,
        name: "keys",
        complaints: &[
            "connection to your authentication agent",
            "gpg: signing failed: No secret key",
            "gpg: no default secret key",
        ],
        paths: &[".gnupg"],
        hint: "a run has none of the user's keys, and no agent for them. The operator can have \
               cordon sign commits and tags, with `sign = true` under [git] in the profile",
    },
    Facility {
        kind: DenialKind::Host,
        name: "terminal",
        complaints: &[
            "Can not control echo on the terminal",
            "/dev/tty: No such device or address",
            "/dev/tty: no such device or address",
            "No such device or address: '/dev/tty'",
            "no such device or address, open '/dev/tty'",
        ],
        paths: &[],
        hint: "this run has no terminal. Give the program its answer by a flag or on standard \
               input, or start it on one, as exec's `tty: true` does",
    },
];

/// Puts the true denial in the place of those that such a failure has led to.
pub fn explain(errors: &str, denials: &mut Vec<Denial>) {
    let is_missed = |it: &&Facility| it.complaints.iter().any(|words| errors.contains(words));
    for facility in FACILITIES.iter().filter(is_missed) {
        denials.retain(|it| !facility.paths.iter().any(|path| it.target.contains(path)));
        denials.insert(0, Denial::new(facility.kind, facility.name, facility.hint));
    }
}
