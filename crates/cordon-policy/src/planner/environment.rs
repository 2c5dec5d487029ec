//! The variables of a run. Nothing of cordon's own environment gets in unless it is named.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use cordon_sandbox::plan::{Access, ListenerRole};

use super::Planned;
use super::context::PlanContext;
use super::planned::{QUIET_PROXY, SIGNER, STAND_INS, TRUST_BUNDLE, TRUST_KEYSTORE};
use crate::config::{Header, NEVER_PASSED, Profile, TOKEN_USER, placeholder};
use crate::host;
use crate::paths::Resolved;

/// Each makes some programs trust the authorities in the file that it names.
const TRUST_VARIABLES: [&str; 12] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "HTTPLIB2_CA_CERTS",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "DENO_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

const HOUSEKEEPING_SETTINGS: [(&str, &str); 5] = [
    // In the background it would be killed with the run, and leave its locks behind.
    ("gc.autoDetach", "false"),
    ("maintenance.autoDetach", "false"),
    // Reflogs are the user's, and those of other work trees are read-only.
    ("gc.reflogExpire", "never"),
    ("gc.reflogExpireUnreachable", "never"),
    // A work tree that it can't see may well be there.
    ("gc.worktreePruneExpire", "never"),
];
/// A run has no key. The broker can sign its commits and tags, but no push.
const UNSIGNED_SETTINGS: [(&str, &str); 4] = [
    ("push.gpgsign", "false"),
    ("commit.gpgsign", "false"),
    ("tag.gpgsign", "false"),
    ("tag.forceSignAnnotated", "false"),
];
/// Git takes whatever that program prints for the signature, so the broker picks its kind.
const SIGNER_SETTINGS: [(&str, &str); 2] = [("gpg.format", "openpgp"), ("gpg.program", SIGNER)];
/// An MCP server must not run what its agent has put in a view's git folder.
const SERVER_SETTINGS: [(&str, &str); 2] =
    [("core.fsmonitor", "false"), ("core.hooksPath", "/dev/null")];
/// With these, git takes a hidden file's stand-in for the file itself, unchanged.
const STAND_IN_SETTINGS: [(&str, &str); 2] =
    [("core.checkStat", "minimal"), ("core.trustctime", "false")];

#[derive(Debug)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn new(context: &PlanContext, planned: &Planned, has_terminal: bool) -> Self {
        let settings = &context.profile.env;
        let mut this = Self(BTreeMap::new());
        this.set("TERM", "dumb");
        this.set("LANG", "C.UTF-8");
        for (name, value) in &planned.dotfiles.variables {
            this.set(name, value);
        }
        for (name, value) in settings.unattended.iter().filter(|_| !has_terminal) {
            this.set(name.as_str(), value);
        }
        for (name, value) in env::vars_os() {
            let Some(text) = name.to_str() else { continue };
            let usual = matches!(text, "TERM" | "LANG" | "TZ") || text.starts_with("LC_");
            let listed = settings.pass.iter().any(|listed| listed.as_str() == text)
                && !NEVER_PASSED.contains(&text);
            if usual || listed {
                this.set(name, value);
            }
        }
        this.set("USER", context.account().name());
        this.set("HOME", &planned.home);

        this.set_path(planned.search_path.clone());
        // A shell keeps this name for its folder, if it leads there.
        if context.named_cwd != context.workspace.cwd
            && planned
                .plan
                .follow(&context.named_cwd, |link| host::read_link(link).ok())
                == context.workspace.cwd
        {
            this.set("PWD", &context.named_cwd);
        }

        // Set even when no host is allowed, so that a refusal is quick and has a name.
        let proxy = context.address_of(ListenerRole::Proxy);
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
            this.set(name, format!("http://{proxy}"));
        }
        for name in ["NO_PROXY", "no_proxy"] {
            this.set(name, "localhost,127.0.0.1,::1,0.0.0.0");
        }
        this.set("NODE_USE_ENV_PROXY", "1");

        for (name, value) in &settings.set {
            this.set(name.as_str(), value);
        }
        this.add_option("NODE_OPTIONS", format!("--require={QUIET_PROXY}"));
        if context.has_own_trust() {
            for name in TRUST_VARIABLES {
                this.set(name, TRUST_BUNDLE);
            }
            this.add_option(
                "JAVA_TOOL_OPTIONS",
                format!("-Djavax.net.ssl.trustStore={TRUST_KEYSTORE}"),
            );
        }
        this.add_placeholders(&context.profile);

        for key in planned.dotfiles.git_keys.union(&planned.git.keys) {
            match key.parts() {
                // Only where the user has set them, since they count for more than a caller's
                // `EDITOR`.
                ("core" | "sequence", "editor") if !has_terminal => {
                    this.add_git_setting(key.to_string(), "true".into())
                }
                // A filter that fails can do no harm where nothing is stored.
                ("filter", "required") if planned.git.is_read_only => {
                    this.add_git_setting(key.to_string(), "false".into())
                }
                _ => {}
            }
        }
        for (number, remote) in context.profile.git.remotes.keys().enumerate() {
            for (key, value) in remote.rewrites(proxy, number) {
                this.add_git_setting(key, value);
            }
        }
        let hides = !context.profile.files.hide.is_empty();
        let for_stand_ins = STAND_IN_SETTINGS.iter().filter(|_| hides);
        let unsigned = &UNSIGNED_SETTINGS[..if context.profile.signs() { 1 } else { 4 }];
        let for_signer = SIGNER_SETTINGS.iter().filter(|_| planned.git.may_sign);
        let for_server = SERVER_SETTINGS.iter().filter(|_| context.is_mcp_server);
        let usual = HOUSEKEEPING_SETTINGS.iter().chain(unsigned);
        for (key, value) in usual
            .chain(for_stand_ins)
            .chain(for_signer)
            .chain(for_server)
        {
            this.add_git_setting((*key).into(), (*value).into());
        }
        for key in &planned.git.hook_keys {
            this.add_git_setting(key.sibling("enabled").to_string(), "false".into());
        }
        this
    }

    /// Puts `option` before the profile's own.
    fn add_option(&mut self, name: &str, option: String) {
        let mut options = OsString::from(option);
        if let Some(own) = self.0.get(OsStr::new(name)) {
            options.extend([OsStr::new(" "), own]);
        }
        self.set(name, options);
    }

    fn add_placeholders(&mut self, profile: &Profile) {
        for (name, credential) in &profile.credentials {
            let placeholder = placeholder(name);
            self.set(name.as_str(), &placeholder);
            // Git and Git LFS read no such variable, but ask a helper when a server wants a login.
            let helper =
                format!("!f() {{ echo username={TOKEN_USER}; echo password={placeholder}; }}; f");
            for host in credential
                .hosts
                .iter()
                .filter(|_| credential.header == Header::default())
            {
                self.add_git_setting(format!("credential.https://{host}.helper"), helper.clone());
            }
        }
    }

    fn add_git_setting(&mut self, key: String, value: String) {
        let count = self
            .0
            .get(OsStr::new("GIT_CONFIG_COUNT"))
            .and_then(|count| count.to_str()?.parse().ok())
            .unwrap_or(0_u64);
        self.set(format!("GIT_CONFIG_KEY_{count}"), key);
        self.set(format!("GIT_CONFIG_VALUE_{count}"), value);
        self.set("GIT_CONFIG_COUNT", count.saturating_add(1).to_string());
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn set_path(&mut self, mut folders: Vec<PathBuf>) {
        folders.retain(|folder| env::join_paths([folder]).is_ok());
        // An empty PATH would stand for the working folder.
        let path = env::join_paths(folders)
            .ok()
            .filter(|path| !path.is_empty());
        self.set("PATH", path.unwrap_or_else(|| "/usr/bin:/bin".into()));
    }

    /// Leaves on the `PATH` only the folders in which no run can have put a program.
    pub fn keep_trusted_path(&mut self, context: &PlanContext, planned: &Planned) {
        let mut path: Vec<_> = self
            .0
            .get(OsStr::new("PATH"))
            .into_iter()
            .flat_map(env::split_paths)
            .collect();
        path.retain(|folder| {
            let is_read_only =
                || planned.plan.access(&Resolved::new(folder).path) == Some(Access::Read);
            folder == Path::new(STAND_INS) || (context.is_trusted_folder(folder) && is_read_only())
        });
        self.set_path(path);
    }

    pub fn into_pairs(self) -> Vec<(OsString, OsString)> {
        self.0.into_iter().collect()
    }
}

impl PlanContext {
    /// The user's `PATH`, followed by the profile's additions.
    pub fn search_path(&self) -> Vec<PathBuf> {
        let mut path = self.settings.search_path.clone();
        for folder in self
            .profile
            .env
            .path
            .iter()
            .flat_map(|spec| self.expand(spec))
        {
            if !path.contains(&folder) && host::is_folder(&folder) {
                path.push(folder);
            }
        }
        path
    }

    /// Whether programs in this `PATH` entry can be trusted not to come from a workspace.
    pub fn is_trusted_folder(&self, folder: &Path) -> bool {
        folder.is_absolute() && {
            let Resolved { path, links, .. } = Resolved::new(folder);
            !links
                .iter()
                .map(|(link, _)| link)
                .chain([&path])
                .any(|place| self.is_in_a_root(place))
        }
    }

    /// The first of that name on the `PATH`, in a folder in which no run can have put it.
    pub fn trusted_program(&self, name: &str) -> Option<PathBuf> {
        let folders = self.search_path().into_iter();
        let trusted = folders.filter(|folder| self.is_trusted_folder(folder));
        trusted
            .map(|folder| folder.join(name))
            .find(|path| host::is_program(path))
    }
}
