//! The host's package manager, in a sandbox and with a database of its own.
//!
//! A script for each manager has these steps. None runs anything that is in a package.
//!
//! | Step | Does |
//! |---|---|
//! | `sources` | Prints the addresses that the host's config has it use |
//! | `refresh` | Fetches the repositories' lists |
//! | `resolve NAME…` | Prints what the host lacks for those: a name, a version, and any version that the host has |
//! | `fetch NAME=VERSION…` | Downloads those to its folder, and checks their signatures |
//! | `unpack` | Makes `unpacked/NAME/` of each |

use std::collections::BTreeSet;
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use cordon_policy::config::{HostRule, Profile, Settings, Target};
use cordon_policy::paths::Resolved;
use cordon_policy::planner::{PlanContext, Purpose};
use cordon_sandbox::plan::{Access, Mount, MountKind, Source};
use http::Uri;
use percent_encoding::percent_decode_str;

use super::shelf::{HostStamp, Package, PackageName};
use crate::api::text::{abridged, listed};
use crate::api::{Code, Error, Result};
use crate::blocking::unblock;
use crate::run::{CommandOutput, ProgramSpec, RunSpec, Runner, ShortRun};

const PROFILE: &str = "packages";
const PACMAN_DATABASE: &str = "/var/lib/pacman/local";
const DPKG_DATABASE: &str = "/var/lib/dpkg/status";

pub struct Manager {
    runner: Arc<Runner>,
    settings: Arc<Settings>,
    profile: Profile,
    name: &'static str,
    script: &'static str,
    /// Its database and its work folder.
    folders: Vec<Mount>,
    /// The repositories that are folders of the host.
    local: Vec<(Resolved, Access)>,
}

pub fn host_stamp() -> HostStamp {
    let changed = |path| Path::new(path).metadata().and_then(|it| it.modified()).ok();
    [PACMAN_DATABASE, DPKG_DATABASE, "/etc/ld.so.cache"]
        .map(changed)
        .into()
}

impl Manager {
    /// Its steps start in `work`.
    pub async fn open(
        runner: Arc<Runner>,
        settings: &Arc<Settings>,
        database: &Path,
        work: &Path,
    ) -> Result<Self> {
        // Either can be installed on the other's system, where it then has no packages.
        let installed = Path::new(PACMAN_DATABASE).read_dir().into_iter().flatten();
        let (name, script) = if installed.flatten().any(|it| it.path().is_dir()) {
            ("pacman", include_str!("pacman.sh"))
        } else if Path::new(DPKG_DATABASE).exists() {
            ("apt", include_str!("apt.sh"))
        } else {
            return Err(Code::Unavailable
                .because("a project's packages need a host that pacman or apt looks after"));
        };
        let mount = |path: &str, folder: &Path| {
            let kind = MountKind::Private(Source::at(folder)?);
            Result::<_>::Ok(Mount {
                path: path.into(),
                kind,
            })
        };
        let own = settings.catalog.get(PROFILE)?;
        let mut profile = own.without_data();
        profile.network.allow = own.network.allow;
        let mut this = Self {
            runner,
            settings: Arc::clone(settings),
            profile,
            name,
            script,
            folders: vec![mount("/run/database", database)?, mount("/run/work", work)?],
            local: Vec::new(),
        };
        let sources = this.step("sources", &[], Purpose::Helper).await?.stdout;
        let (hosts, local) = unblock(move || places(&sources.to_str_lossy())).await;
        this.profile.network.allow.extend(hosts);
        this.local = local;
        Ok(this)
    }

    pub async fn refresh(&self) -> Result<()> {
        self.step("refresh", &[], Purpose::Program).await.map(drop)
    }

    /// What the host lacks for `names`.
    pub async fn resolve(&self, names: &BTreeSet<PackageName>) -> Result<Vec<Package>> {
        let names = Vec::from_iter(names.iter().map(|it| it.as_str().to_owned()));
        let plan = self.step("resolve", &names, Purpose::Helper).await?.stdout;
        let (mut packages, mut upgrades) = (Vec::new(), Vec::new());
        for line in plan.to_str_lossy().lines() {
            match Vec::from_iter(line.split_whitespace())[..] {
                [name, version] if !version.contains('/') => packages.push(Package {
                    name: PackageName::exact(name)?,
                    version: version.to_owned(),
                }),
                [name, needed, own] => upgrades.push(format!("{name} {needed} (it has {own})")),
                _ => {
                    return Err(Code::Unavailable
                        .because(format_args!("{} has answered {line:?}", self.name)));
                }
            }
        }
        match upgrades.is_empty() {
            true => Ok(packages),
            false => Err(too_new(listed(&upgrades))),
        }
    }

    /// Leaves each in `unpacked/NAME/` in its work folder.
    pub async fn fetch(&self, packages: &[&Package]) -> Result<()> {
        let exact = |it: &&Package| format!("{}={}", it.name.as_str(), it.version);
        self.step(
            "fetch",
            &Vec::from_iter(packages.iter().map(exact)),
            Purpose::Program,
        )
        .await?;
        self.step("unpack", &[], Purpose::Helper).await.map(drop)
    }

    /// Refuses a `layer` if one of its `programs` needs newer libraries. Leaves `ld.so.cache` in its
    /// work folder.
    pub async fn link(&self, layer: PathBuf, programs: &[u8]) -> Result<CommandOutput> {
        let mut context = self.context(Purpose::Helper)?;
        // The cache must go on listing all of the host's libraries, wherever they are.
        let listing = self
            .run(context.clone(), "ldconfig -p", vec!["ldconfig".into()], &[])
            .await?;
        let libraries = listing
            .stdout
            .lines()
            .filter_map(|it| it.split_once_str(" => ")?.1.to_path().ok());
        let folders = BTreeSet::from_iter(libraries.filter_map(Path::parent));
        context.grants.extend(
            folders
                .into_iter()
                .map(|it| (Resolved::new(it), Access::Read)),
        );
        context.packages = vec![layer];
        let script = include_str!("libraries.sh");
        let output = self
            .run(context, script, vec!["ldconfig".into()], programs)
            .await?;
        match output.stdout.lines().next() {
            Some(lack) => Err(too_new(lack.to_str_lossy().into_owned())),
            None => Ok(output),
        }
    }

    /// Only a `Purpose::Program` has a network.
    async fn step(
        &self,
        step: &str,
        operands: &[String],
        purpose: Purpose,
    ) -> Result<CommandOutput> {
        let arguments = [&[self.name.to_owned(), step.to_owned()], operands].concat();
        self.run(self.context(purpose)?, self.script, arguments, &[])
            .await
    }

    fn context(&self, purpose: Purpose) -> Result<PlanContext> {
        let (profile, roots) = (Arc::new(self.profile.clone()), &self.settings.roots);
        Ok(PlanContext {
            grants: self.local.clone(),
            own_mounts: self.folders.clone(),
            ..PlanContext::at_file(
                &self.settings,
                profile,
                roots.clone(),
                roots.first(),
                purpose,
            )?
        })
    }

    /// The first of `arguments` is the name that the script goes by.
    async fn run(
        &self,
        context: PlanContext,
        script: &str,
        arguments: Vec<String>,
        input: &[u8],
    ) -> Result<CommandOutput> {
        let name = arguments[0].clone();
        let start = ["env", "-C", "/run/work", "bash", "-c", script].map(String::from);
        let variables = [("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"), ("LC_ALL", "C")];
        let program = ProgramSpec {
            variables: variables
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
            trusted_path_only: true,
            starts_at_home: true,
            ..ProgramSpec::new(start.into_iter().chain(arguments))
        };
        let timeout = self.profile.limits.timeout().unwrap_or(Duration::MAX);
        let run = ShortRun {
            input,
            ..ShortRun::within(timeout)
        };
        let planned = RunSpec::program(context, program).plan().await?;
        let output = run.collect(&self.runner, planned, &name).await?;
        if output.run.exit_code == Some(0) {
            return Ok(output);
        }
        let cause = self
            .settings
            .redactor
            .text(output.stderr.trim())
            .into_owned();
        let error =
            Code::Unavailable.because(format_args!("{name} failed: {}", abridged(&cause, 1500)));
        Err(match output.run.denials.first() {
            Some(denial) => error.fix(&denial.hint),
            None => error,
        })
    }
}

fn too_new(cause: String) -> Error {
    Code::Conflict
        .because(format_args!(
            "that needs newer libraries than the host has: {cause}"
        ))
        .fix("upgrade the host first")
}

/// The hosts and the folders that `addresses` name. It blocks.
fn places(addresses: &str) -> (Vec<HostRule>, Vec<(Resolved, Access)>) {
    let (mut targets, mut folders) = (BTreeSet::new(), Vec::new());
    for address in BTreeSet::from_iter(addresses.lines()) {
        if let Some(("file" | "copy", path)) = address.split_once(':') {
            let path = percent_decode_str(path).decode_utf8_lossy();
            folders.push((Resolved::new(Path::new(&*path)), Access::Read));
        } else if let Ok(uri) = address.parse::<Uri>()
            && let (Some(scheme), Some(host)) = (uri.scheme_str(), uri.host())
        {
            let usual = if scheme.ends_with("https") { 443 } else { 80 };
            targets.extend(Target::parse(host, uri.port_u16().unwrap_or(usual)));
        }
    }
    // The host trusts its mirror, be that at a private address.
    let addresses = targets
        .iter()
        .flat_map(|it| it.to_string().to_socket_addrs());
    let addresses = Vec::from_iter(addresses.flatten().map(Target::from));
    let rules = targets.into_iter().chain(addresses).map(HostRule::Exactly);
    (rules.collect(), folders)
}
