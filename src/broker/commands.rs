//! Turns `exec` and `system_run` calls into jobs.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Call;
use super::launch::{Launch, Timing};
use super::site::{Site, absolute};
use super::views::view_of;
use crate::policy::{CommandRule, Environment, Purpose, Roots, VariableName, split_words};
use crate::wire::{Code, JobId, Result, Run, Span};

const SYSTEM_RUN_TIMEOUT: Span = Span::seconds(60);

pub struct Exec {
    pub work: Work,
    pub stdin: Option<String>,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    pub profile: Option<String>,
    pub review: bool,
    pub resume: Option<JobId>,
    pub timing: Timing,
}

pub enum Work {
    /// Never empty.
    Argv(Vec<String>),
    Script(String),
}

impl Call {
    pub async fn exec(
        &mut self,
        Exec { work, stdin, mut cwd, env, profile, review, resume, timing }: Exec,
    ) -> Result<Run> {
        let settings = Arc::clone(&self.settings);
        let profile = self.choose_profile(&settings, profile.as_deref())?;
        let mut view = None;
        if let Some(id) = resume {
            let record = self.history()?.own_record(id)?;
            view = Some(view_of(&record)?);
            cwd.get_or_insert_with(|| record.cwd.to_string_lossy().into_owned());
        }
        let (site, viewing) = self.site_of_run(&settings, profile, cwd.as_deref(), review, view).await?;
        let (summary, argv) = match work {
            Work::Argv(argv) => (quoted(&argv)?, argv),
            Work::Script(script) => {
                reject_nul("`script`", &script)?;
                let shell = ["/bin/bash", "/usr/bin/bash"].into_iter().find(|shell| Path::new(shell).exists());
                (script.clone(), vec![shell.unwrap_or("/bin/sh").into(), "-c".into(), "--".into(), script])
            }
        };
        let mut variables = Vec::new();
        for (name, value) in env {
            reject_nul("`env`", &value)?;
            variables
                .push((name.parse::<VariableName>().map_err(|error| Code::InvalidArgument.because(error))?, value));
        }

        self.confirm(|| {
            let variables: String =
                variables.iter().map(|(name, value)| format!("Variable: {:?} = {value:?}\n", name.as_str())).collect();
            let input = stdin.as_ref().map(|stdin| format!("Input: {stdin:?}\n")).unwrap_or_default();
            format!("Folder: {:?}\n{variables}{input}Command: {summary}", site.workspace.cwd)
        })
        .await?;

        let planned = site.plan(Purpose::Program)?;
        let mut environment = Environment::new(&site.planner(), &planned);
        for (name, value) in variables {
            environment.set(name.as_str(), value);
        }
        let argv = argv.into_iter().map(OsString::from).collect();
        let launch = Launch::new(planned, argv, environment, &site.workspace.cwd, stdin, summary);
        self.run_job(&site, Launch { viewing, ..launch }, timing).await
    }

    pub async fn system_run(&mut self, line: &str, cwd: Option<&str>, timeout: Option<Span>) -> Result<Run> {
        let settings = Arc::clone(&self.settings);
        let profile = self.choose_profile(&settings, None)?;
        reject_nul("`command`", line)?;
        let argv = split_words(line)?;
        let rule = settings.commands.check(&argv[0], &argv[1..])?;

        let mut profile = Cow::Borrowed(profile);
        if !rule.hide.is_empty() {
            profile.to_mut().files.hide.extend(rule.hide.clone());
        }
        let site =
            Site { only_roots: rule.paths.is_some(), ..Site::at(&settings, &profile, self.roots_under(rule)?, cwd)? };
        let summary = quoted(&argv)?;
        self.confirm(|| format!("Folder: {:?}\nCommand: {summary}", site.workspace.cwd)).await?;

        let planned = site.plan(Purpose::Program)?;
        let mut environment = Environment::new(&site.planner(), &planned);
        environment.keep_trusted_path(&site.planner(), &planned);

        let default = profile
            .limits
            .timeout()
            .into_iter()
            .chain(profile.limits.max_timeout())
            .map(Span)
            .fold(SYSTEM_RUN_TIMEOUT, Span::min);
        let timing = Timing { timeout: timeout.or(Some(default)), wait: None };
        let argv = argv.into_iter().map(OsString::from).collect();
        self.run_job(&site, Launch::new(planned, argv, environment, &site.workspace.cwd, None, summary), timing).await
    }

    /// Where a command with this rule would start.
    pub fn start_folder(&self, rule: &CommandRule, cwd: Option<&str>) -> Result<PathBuf> {
        let (settings, roots) = (&self.settings, self.roots_under(rule)?);
        Ok(roots.workspace(&absolute(settings, &roots, cwd.unwrap_or_default())?, &settings.account)?.cwd)
    }

    fn roots_under(&self, rule: &CommandRule) -> Result<Roots> {
        let (settings, roots) = (&self.settings, self.roots()?);
        let Some(paths) = &rule.paths else { return Ok(roots) };
        let paths: Vec<_> =
            paths.iter().map(|path| settings.account.absolute(path.trim(), settings.roots.first())).collect();
        let outside =
            || Code::NotAllowed.because("none of the paths that the command is held to is a folder within the roots");
        roots.narrowed(&paths, &settings.account).ok_or_else(outside)
    }
}

/// As it would be typed into a shell.
fn quoted(argv: &[String]) -> Result<String> {
    argv.iter().try_for_each(|word| reject_nul("an argument", word))?;
    shlex::try_join(argv.iter().map(String::as_str)).map_err(|error| Code::InvalidArgument.because(error))
}

fn reject_nul(what: &str, text: &str) -> Result<()> {
    if text.contains('\0') {
        return Err(
            Code::InvalidArgument.because(format_args!("{what} holds a NUL character, which no program can be given"))
        );
    }
    Ok(())
}
