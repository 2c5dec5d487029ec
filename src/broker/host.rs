//! The tools that show and manage the machine. Callers choose no program, only names that are checked first.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::User;

use super::execution::admit_limits;
use super::files::Target;
use super::helper::{Helper, Said};
use super::launch::{Launch, Timing};
use super::site::Site;
use super::{Call, Settings};
use crate::fileops::{MARGIN_BYTES, PAGE_BYTES};
use crate::host;
use crate::host::{Action, Errand, UnitName};
use crate::plan::{Access, Program};
use crate::policy::{Environment, Planned, Purpose};
use crate::redact::AnsiStripper;
use crate::wire::files::FileAction;
use crate::wire::host::{Log, ProcessList, Unit};
use crate::wire::{Code, Result, Run};

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_LINES: usize = 2000;

impl Call {
    pub async fn processes(&mut self) -> Result<ProcessList> {
        let settings = Arc::clone(&self.settings);
        let (site, Planned { plan, .. }, _) = self.fixed_site(&settings, "The list of processes".into()).await?;
        let path = Path::new("/proc").to_owned();
        if plan.access(&path).is_none() {
            let error = Code::NotAllowed
                .because(format_args!("the profile {} does not show the host's processes", site.profile.name));
            return Err(error.fix("the operator can set `proc = true` under [host]"));
        }
        let mut list: ProcessList =
            self.operate(&Target { path, plan }, FileAction::Processes { broker: std::process::id() }).await?;
        // In the sandbox, every other user is nobody.
        let mut names = HashMap::new();
        for process in &mut list.processes {
            let status = std::fs::read(format!("/proc/{}/status", process.pid)).unwrap_or_default();
            let uid = String::from_utf8_lossy(&status)
                .lines()
                .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().nth(1)?.parse().ok());
            let name =
                |uid: u32| User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
            process.user = names.entry(uid).or_insert_with(|| uid.map(name).unwrap_or_default()).clone();
        }
        Ok(list)
    }

    pub async fn unit_status(&mut self, name: &str) -> Result<Unit> {
        let said = self.ask_systemd(name.parse::<UnitName>()?.status_command()).await?;
        host::parse_status(&String::from_utf8_lossy(&said.output))
    }

    pub async fn tail_log(&mut self, unit: Option<&str>, path: Option<&str>, lines: usize) -> Result<Log> {
        let (lines, mut notes) = (lines.min(MAX_LINES), Vec::new());
        let bytes: Vec<u8> = match (unit, path) {
            (Some(_), Some(_)) => {
                return Err(Code::InvalidArgument.because("give either `unit` or `path`, and not both"));
            }
            (_, Some(path)) => {
                let target = self.target(path, Access::Read, true, String::new).await?;
                self.operate(&target, FileAction::Tail).await?
            }
            (unit, None) => {
                let said =
                    self.ask_systemd(host::journal_command(unit.map(str::parse).transpose()?.as_ref(), lines)).await?;
                notes.extend(Some(said.errors.trim().to_owned()).filter(|errors| !errors.is_empty()));
                said.output
            }
        };
        let window = AnsiStripper::default().push(&bytes[bytes.len().saturating_sub(PAGE_BYTES + MARGIN_BYTES)..]);
        let (mut start, mut returned_lines) = (window.len(), 0);
        // The first line of a full window may lack its beginning.
        let room = if bytes.len() < PAGE_BYTES + MARGIN_BYTES {
            PAGE_BYTES
        } else {
            PAGE_BYTES.min(window.len().saturating_sub(1))
        };
        for line in window.split_inclusive(|byte| *byte == b'\n').rev().take(lines) {
            if window.len() - start + line.len() > room {
                break;
            }
            (start, returned_lines) = (start - line.len(), returned_lines + 1);
        }
        let truncated = returned_lines < lines && start > 0;
        if returned_lines == 0 && truncated {
            (start, returned_lines) = (window.len() - room, 1);
        }
        let content = String::from_utf8_lossy(&self.settings.redactor.part(&window, start..window.len())).into_owned();
        Ok(Log { content, returned_lines, truncated, notes })
    }

    pub async fn ask_root(&mut self, errand: Errand, action: Option<Action>, names: &[String]) -> Result<Run> {
        let (argv, settings) = (errand.command(action, names)?, Arc::clone(&self.settings));
        let summary = format!("{} {}", action.map_or("install".into(), crate::wire::text::name_of), names.join(" "));
        let (site, planned, environment) = self.fixed_site(&settings, format!("As root: {summary}")).await?;
        let (argv, cwd) = (argv.into_iter().map(OsString::from).collect(), planned.home.clone());
        let timing = Timing { timeout: None, wait: Some(self.patience(None)) };
        self.run_job(&site, Launch::new(planned, argv, environment, &cwd, None, summary), timing).await
    }

    async fn ask_systemd(&mut self, argv: Vec<String>) -> Result<Said> {
        host::require_systemd()?;
        let (settings, name) = (Arc::clone(&self.settings), argv[0].clone());
        let (_, planned, environment) = self.fixed_site(&settings, format!("Command: {}", argv.join(" "))).await?;
        let program =
            Program::new(argv.into_iter().map(OsString::from).collect(), environment.into_pairs(), &planned.home);
        let helper = Helper { plan: &planned.plan, program, input: &[], output: None, patience: PATIENCE };
        match self.unless_cancelled(self.broker.run_helper(helper)).await?? {
            said if said.succeeded => Ok(said),
            said => Err(Code::Unavailable.because(format_args!("{name} failed: {}", said.errors.trim()))),
        }
    }

    /// `what` is for the person who may have to agree.
    async fn fixed_site<'a>(
        &mut self,
        settings: &'a Settings,
        what: String,
    ) -> Result<(Site<'a>, Planned, Environment)> {
        let (profile, roots) = (self.choose_profile(settings, None)?, self.roots()?);
        admit_limits(&self.broker.cgroups, profile, settings.require_limits)?;
        let site = Site::of_file(settings, profile, roots.clone(), roots.first())?;
        self.confirm(|| what).await?;
        let planned = site.plan(Purpose::Fixed)?;
        let mut environment = Environment::new(&site.planner(), &planned);
        host::ENVIRONMENT.into_iter().for_each(|(name, value)| environment.set(name, value));
        Ok((site, planned, environment))
    }
}
