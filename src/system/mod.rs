//! The fixed programs that look at the machine's units and logs, and that ask root for a change.

mod privileged;
mod unit;

pub use privileged::{Action, PrivilegedAction};
pub use unit::{UnitName, journal_command, parse_status};

use crate::api::{Code, Result};

/// In a sandbox, systemctl would take itself for being in a chroot, and as root would go round the
/// bus.
pub const ENVIRONMENT: [(&str, &str); 3] = [
    ("PATH", "/usr/bin:/bin"),
    ("SYSTEMD_IGNORE_CHROOT", "1"),
    ("SYSTEMCTL_FORCE_BUS", "1"),
];

pub fn has_systemd() -> bool {
    sd_notify::booted().unwrap_or(false)
}

pub fn require_systemd() -> Result<()> {
    has_systemd()
        .then_some(())
        .ok_or_else(|| Code::Unavailable.because("this machine does not run systemd"))
}
