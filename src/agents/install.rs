//! Finds an agent's real program behind links, stubs and launchers, and the files that it needs.
//!
//! Nothing in a root is consulted: a run could have written it.

use std::ffi::OsString;
use std::fs;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use cordon_policy::config::output_within;
use cordon_policy::host::is_program;
use cordon_policy::paths::Resolved;
use cordon_policy::planner::PlanContext;

use crate::api::{Cause, Code, Result};

/// Anything longer is no stub.
const SCRIPT_BYTES: u64 = 8 << 10;
/// Stubs can lead to each other in a circle.
const MAX_HOPS: usize = 6;
const MISE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Install {
    /// The program, after its interpreter if that has to be named. Never empty.
    pub command: Vec<OsString>,
    /// To be mounted read-only.
    pub files: Vec<Resolved>,
    /// Whether it looks for code where runs install theirs: on the `PATH`, or in Python's user
    /// folder.
    pub searches_installs: bool,
}

struct Search<'a> {
    context: &'a PlanContext,
    files: Vec<Resolved>,
    hops: usize,
    searches_installs: bool,
}

impl Install {
    pub fn locate(context: &PlanContext) -> Result<Self> {
        let name = &context.profile.name;
        let agent = context.profile.agent()?;
        let agents = &context.settings.config.agents;
        let configured = context
            .profile
            .agent_names(|other| other.program == agent.program)
            .find_map(|name| agents.get(name)?.program.as_ref());
        let wanted = configured.unwrap_or(&agent.program).trim();
        match Self::of(context, wanted) {
            Ok(install) => Ok(install),
            Err(reason) => {
                let install = agent
                    .install
                    .as_ref()
                    .map(|command| format!("run `{command}`, or "))
                    .unwrap_or_default();
                let error =
                    Code::Unavailable.because(format_args!("{name} is not installed: {reason}"));
                Err(error.caused_by(Cause::NoProgram).fix(format_args!(
                    "{install}set `program` under [agents.{name}] in cordon's config"
                )))
            }
        }
    }

    /// `wanted` is a name or a path from the config.
    pub(super) fn of(context: &PlanContext, wanted: &str) -> Result<Self, String> {
        let mut search = Search::new(context);
        let program = match wanted.contains('/') {
            true => Some(context.settings.config.path(wanted, context.account())),
            false => search.by_name(wanted),
        };
        let program = program.filter(|program| is_program(program));
        Ok(Self {
            command: search.follow(&program.ok_or_else(|| format!("there is no {wanted}"))?)?,
            files: search.files,
            searches_installs: search.searches_installs,
        })
    }

    /// The files that an interpreter needs for `script`.
    pub(super) fn around(context: &PlanContext, script: &Path) -> Result<Vec<Resolved>, String> {
        let mut search = Search::new(context);
        let real = search.beyond_roots(script)?;
        search.add_surroundings(&real.path);
        // Its modules lie beside it, unless its folder is one for much else.
        let is_its_own = |folder: &&Path| {
            let home = &context.account().home.path;
            let mut roots = context.settings.roots.iter();
            folder
                .parent()
                .is_some_and(|above| !home.starts_with(above))
                && !roots.any(|root| root.path.starts_with(folder))
        };
        search.add(real.path.parent().filter(is_its_own));
        search.files.push(real);
        Ok(search.files)
    }
}

impl<'a> Search<'a> {
    fn new(context: &'a PlanContext) -> Self {
        Self {
            context,
            files: Vec::new(),
            hops: 0,
            searches_installs: false,
        }
    }

    fn beyond_roots(&self, program: &Path) -> Result<Resolved, String> {
        let real = Resolved::new(program);
        let is_in_a_root = |path: &Path| self.context.is_in_a_root(path);
        if is_in_a_root(&real.path) || real.links.iter().any(|(link, _)| is_in_a_root(link)) {
            return Err(format!(
                "{} lies in a root, where any run could replace it",
                program.display()
            ));
        }
        Ok(real)
    }

    fn by_name(&self, name: &str) -> Option<PathBuf> {
        self.context
            .trusted_program(name)
            .or_else(|| self.ask_mise(name))
    }

    /// mise reads the config of the folder that it starts in, so it starts in `/`.
    fn ask_mise(&self, name: &str) -> Option<PathBuf> {
        let is_for_mise = |name: &str| name.starts_with("MISE_") || name.starts_with("XDG_");
        let variables =
            std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_for_mise));
        let mut mise = Command::new(self.context.trusted_program("mise")?);
        mise.env_clear()
            .envs(variables)
            .env("HOME", &self.context.account().home.path)
            .env("PATH", "/usr/bin:/bin")
            .env("MISE_OFFLINE", "1");
        mise.args(["which", name])
            .current_dir("/")
            .stderr(Stdio::null());
        let output = output_within(&mut mise, MISE_TIMEOUT).ok()?;
        let path = PathBuf::from(String::from_utf8(output.stdout).ok()?.trim());
        (output.status.success() && path.is_absolute() && is_program(&path)).then_some(path)
    }

    /// The newest copy that `npx` has fetched.
    fn in_npx_cache(&self, name: &str) -> Option<PathBuf> {
        let entries = fs::read_dir(self.context.account().home.path.join(".npm/_npx"))
            .ok()?
            .flatten();
        let programs = entries
            .map(|entry| entry.path().join("node_modules/.bin").join(name))
            .filter(|path| is_program(path));
        programs.max_by_key(|path| {
            path.symlink_metadata()
                .and_then(|metadata| metadata.modified())
                .ok()
        })
    }

    /// Adds what `program` needs to `files`, and returns the command that starts it.
    fn follow(&mut self, program: &Path) -> Result<Vec<OsString>, String> {
        self.hops += 1;
        let real = self.beyond_roots(program)?;
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        if self.hops > MAX_HOPS {
            return Err(format!("{} leads back to itself", program.display()));
        }

        let script = read_script(&real.path).unwrap_or_default();
        let shebang: Vec<_> = script
            .lines()
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        let is_shell = shebang
            .iter()
            .any(|word| matches!(word.rsplit('/').next(), Some("sh" | "bash")));
        let mentions = |tool| {
            is_shell
                && script
                    .lines()
                    .skip(1)
                    .filter(|line| !line.starts_with('#'))
                    .any(|line| has_word(line, tool))
        };
        // A stub would install or update the tool, which can't be done in a sandbox.
        if real.path.ends_with("mise") || mentions("mise") || mentions("npx") {
            let target = mentions("npx")
                .then(|| self.in_npx_cache(&name))
                .flatten()
                .or_else(|| self.ask_mise(&name));
            return self.follow(&target.ok_or_else(|| {
                format!(
                    "{} is a stub that has yet to fetch it; run `{name}` once",
                    program.display()
                )
            })?);
        }

        self.add_surroundings(&real.path);
        // A venv's Python is a link that leads out of it.
        if program
            .ancestors()
            .nth(2)
            .is_some_and(|it| it.join("pyvenv.cfg").is_file())
        {
            self.add_surroundings(program);
        }
        if name.starts_with("python") && !is_isolated_python(program) {
            self.searches_installs = true;
        }
        // A run can replace such a link with a program of its own, so the agent starts without it.
        let is_replaceable = self.hops == 1 && !is_shell && self.is_among_installs(program);
        let real = if is_replaceable {
            Resolved::new(&real.path)
        } else {
            real
        };
        let mut command = vec![if is_replaceable {
            real.path.clone().into()
        } else {
            program.into()
        }];
        self.files.push(real);
        self.searches_installs |= is_shell || (shebang.len() > 2 && shebang[0].ends_with("/env"));
        match shebang[..] {
            _ if is_shell => drop(
                self.executed_by(&script, program)
                    .map(|target| self.follow(&target))
                    .transpose()?,
            ),
            [env, interpreter] if env.ends_with("/env") => {
                let path = self
                    .by_name(interpreter)
                    .ok_or_else(|| format!("{} needs {interpreter}", program.display()))?;
                command.splice(..0, self.follow(&path)?);
            }
            [interpreter, ..] if is_program(Path::new(interpreter)) => {
                drop(self.follow(Path::new(interpreter))?)
            }
            _ => {}
        }
        Ok(command)
    }

    fn is_among_installs(&self, program: &Path) -> bool {
        let folders = self.context.profile.installs.folders.iter();
        folders
            .flat_map(|spec| self.context.expand(spec))
            .any(|folder| program.parent() == Some(&folder))
    }

    /// The program that a wrapper script hands over to with `exec`, directly or through an
    /// interpreter.
    fn executed_by(&self, script: &str, wrapper: &Path) -> Option<PathBuf> {
        let words = shlex::split(
            script
                .lines()
                .rev()
                .find_map(|line| line.trim().strip_prefix("exec "))?,
        )?;
        let beside = wrapper.parent()?.to_str()?;
        let expand = |word: &String| {
            word.replacen("${HOME}", "~", 1)
                .replacen("$HOME", "~", 1)
                .replacen("$basedir", beside, 1)
        };
        let mut paths = words
            .iter()
            .take(2)
            .map(|word| self.context.account().absolute(expand(word), Path::new("")));
        paths.rfind(|path| path.is_absolute() && path.is_file())
    }

    /// Adds the whole install that the file at `path` is part of.
    fn add_surroundings(&mut self, path: &Path) {
        let above = || path.ancestors().skip(1);
        // Dependencies are hoisted beside a package, so the outermost folder counts.
        self.add(
            above()
                .filter(|folder| folder.ends_with("node_modules"))
                .last(),
        );
        self.add(above().find(|folder| {
            folder
                .ancestors()
                .nth(2)
                .is_some_and(|installs| installs.ends_with("mise/installs"))
        }));
        if path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
        {
            self.add(above().nth(1));
        }
        let Some(venv) = above()
            .take(2)
            .find(|folder| folder.join("pyvenv.cfg").is_file())
        else {
            return;
        };
        self.add(Some(venv));
        let settings = fs::read_to_string(venv.join("pyvenv.cfg")).unwrap_or_default();
        let base = settings
            .lines()
            .find_map(|line| line.strip_prefix("home")?.trim().strip_prefix('='));
        self.add(base.and_then(|bin| Path::new(bin.trim()).parent()));
        editable_sources(venv)
            .iter()
            .for_each(|source| self.add(Some(source)));
    }

    /// A folder that is shared with much else, such as `/` or `~/.local`, is no install.
    fn add(&mut self, folder: Option<&Path>) {
        let Some(folder) = folder
            .filter(|folder| folder.is_absolute())
            .map(Resolved::new)
        else {
            return;
        };
        let home = &self.context.account().home.path;
        if !home.join(".local/share").starts_with(&folder.path)
            && !folder
                .links
                .iter()
                .any(|(link, _)| self.context.is_in_a_root(link))
        {
            self.files.push(folder);
        }
    }
}

/// Whether it is that of a venv, and so loads nothing from `~/.local/lib`.
fn is_isolated_python(program: &Path) -> bool {
    let settings = program
        .ancestors()
        .nth(2)
        .and_then(|venv| fs::read_to_string(venv.join("pyvenv.cfg")).ok());
    let includes_system =
        |line: &str| line.starts_with("include-system-site-packages") && line.contains("true");
    settings.is_some_and(|settings| !settings.to_lowercase().lines().any(includes_system))
}

/// The checkouts that `pip install -e` has tied to a venv.
fn editable_sources(venv: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(venv.join("lib"))
        .min_depth(3)
        .max_depth(3)
        .into_iter()
        .flatten();
    let source = |entry: walkdir::DirEntry| {
        entry
            .path()
            .extension()
            .filter(|extension| *extension == "dist-info")?;
        let origin: serde_json::Value =
            serde_json::from_slice(&fs::read(entry.path().join("direct_url.json")).ok()?).ok()?;
        let path = origin["url"]
            .as_str()?
            .strip_prefix("file://")?
            .replace("%20", " ");
        (origin["dir_info"]["editable"] == true).then(|| path.into())
    };
    entries.filter_map(source).collect()
}

/// The start of a script, after its `#!`.
fn read_script(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .ok()?
        .take(SCRIPT_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(bytes.strip_prefix(b"#!")?).into_owned())
}

/// Whether `line` runs `tool`, as opposed to holding a path that goes through a folder of that
/// name.
fn has_word(line: &str, tool: &str) -> bool {
    line.split(|character: char| character.is_whitespace() || "\"'()".contains(character))
        .any(|word| word.rsplit('/').next() == Some(tool))
}
