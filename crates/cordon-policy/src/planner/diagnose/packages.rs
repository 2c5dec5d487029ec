//! Knows the words with which sudo and the package managers fail in a run.

use crate::api::{Denial, DenialKind};
use crate::planner::context::PlanContext;

/// Each program, with parts of its complaints as an ordinary user and as root.
const COMPLAINTS: [(&str, &[&str]); 3] = [
    ("sudo", &["sudo: "]),
    (
        "apt-get",
        &[
            "E: Could not open lock file",
            "E: Unable to acquire the dpkg frontend lock",
            "E: Unable to locate package",
            "E: List directory /var/lib/apt",
            "E: Archives directory /var/cache/apt",
            "E: Error reading the CPU table",
            "E: Unable to determine a suitable packaging system",
            "dpkg: error: ",
            "apt-get: command not found",
            "apt-get: not found",
            "apt: command not found",
            "apt: not found",
        ],
    ),
    (
        "pacman",
        &[
            "error: you cannot perform this operation unless you are root",
            "error: failed to initialize alpm library",
            "error: config file /etc/pacman.conf could not be read",
            "pacman: command not found",
            "pacman: not found",
        ],
    ),
];

/// The folders that they miss. To grant those would not help.
const THEIR_FOLDERS: [&str; 6] = [
    "/var/lib/",
    "/var/cache/",
    "/etc/apt",
    "/etc/dpkg",
    "/etc/pacman",
    "/etc/sudo",
];

/// Puts the true denial in the place of those that such a failure has led to.
pub fn explain(context: &PlanContext, errors: &str, denials: &mut Vec<Denial>) {
    let complaint = |(_, phrases): &&(&str, &[&str])| phrases.iter().any(|it| errors.contains(it));
    let Some((program, _)) = COMPLAINTS.iter().find(complaint) else {
        return;
    };
    let project = context.workspace.main_folder().display();
    let way = if context.adds_packages() {
        "`cordon-pkg add NAME` in the run adds it to this project".to_owned()
    } else {
        format!(
            "the operator can run `cordon pkg add NAME` in {project}, or set `packages = true` in \
             the profile {}",
            context.profile.name
        )
    };
    let hint = format!("a run can't become root or change the system; for a system package, {way}");
    denials.retain(|it| {
        !THEIR_FOLDERS
            .iter()
            .any(|folder| it.target.starts_with(folder))
    });
    denials.insert(0, Denial::new(DenialKind::Package, program, hint));
}
