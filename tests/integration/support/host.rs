//! A scratch machine: a home folder, a root with a git repository in it, and a folder outside both.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::Value;
use tempfile::TempDir;

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub struct Host {
    top: TempDir,
    pub home: String,
    pub root: String,
    /// A git repository in the root. Commands start here.
    pub project: String,
}

/// `CORDON_TEST_BINARY` and `CORDON_TEST_PROBE` let the built tests run where there is no compiler.
pub fn binary() -> PathBuf {
    std::env::var_os("CORDON_TEST_BINARY")
        .map_or(env!("CARGO_BIN_EXE_cordon").into(), PathBuf::from)
}

static PROBE: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("CORDON_TEST_PROBE")
        .map(PathBuf::from)
        .unwrap_or_else(|| {
            let probe = Path::new(env!("CARGO_TARGET_TMPDIR")).join("probe");
            let draft = probe.with_extension(std::process::id().to_string());
            let source = concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/integration/support/probe.c"
            );
            assert!(
                Command::new("cc")
                    .args(["-Wall", "-o"])
                    .arg(&draft)
                    .arg(source)
                    .status()
                    .unwrap()
                    .success()
            );
            fs::rename(draft, &probe).unwrap();
            probe
        })
});

/// Whether cordon gets a cgroup here. `CORDON_TEST_CGROUP=yes` or `no` states what is expected.
pub fn has_cgroup() -> bool {
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        Host::new().run(["--json", "true"]).json()["sandbox"]["enforced"]
            .as_array()
            .unwrap()
            .contains(&"cgroup".into())
    });
    if let Ok(expected) = std::env::var("CORDON_TEST_CGROUP") {
        assert_eq!(
            *FOUND,
            expected == "yes",
            "CORDON_TEST_CGROUP is {expected}"
        );
    }
    *FOUND
}

impl Host {
    pub fn new() -> Self {
        // Some tests open many connections. Raised later, it would change under the tests that
        // compare it.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most.min(4096), most).unwrap();
        let top = tempfile::Builder::new()
            .prefix("cordon-test")
            .tempdir()
            .unwrap();
        let path = |name: &str| format!("{}/{name}", top.path().canonicalize().unwrap().display());
        let host = Self {
            home: path("home"),
            root: path("home/Work"),
            project: path("home/Work/project"),
            top,
        };
        fs::create_dir_all(&host.project).unwrap();
        host.write(
            "~/.gitconfig",
            "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n",
        );
        host.outside("git init -q && mkdir -p .git/hooks")
            .succeeds_with("");
        host
    }

    /// Takes `~/name`, `/name` for outside the home folder, or a name in the project.
    pub fn path(&self, name: &str) -> String {
        match (name.strip_prefix("~/"), name.strip_prefix('/')) {
            (Some(rest), _) => format!("{}/{rest}", self.home),
            (_, Some(rest)) => format!(
                "{}/{rest}",
                self.top.path().canonicalize().unwrap().display()
            ),
            _ => format!("{}/{name}", self.project),
        }
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Written by a child, since a descriptor that another test's fork still holds would make it
    /// "busy".
    pub fn script(&self, name: &str, body: &str) -> String {
        let path = self.write(name, "");
        let mut tee = Command::new("tee")
            .arg(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        tee.stdin
            .take()
            .unwrap()
            .write_all(format!("#!/bin/sh\n{body}\n").as_bytes())
            .unwrap();
        assert!(tee.wait().unwrap().success());
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn exists(&self, name: &str) -> bool {
        fs::symlink_metadata(self.path(name)).is_ok()
    }

    /// The mode and content of everything in a folder, by path. `.git` is left out unless
    /// `with_git`.
    pub fn snapshot(&self, name: &str, with_git: bool) -> BTreeMap<PathBuf, String> {
        let top = self.path(name);
        let walk = walkdir::WalkDir::new(&top).min_depth(1).into_iter();
        let describe = |entry: walkdir::DirEntry| {
            let path = entry.path();
            let metadata = entry.path().symlink_metadata().unwrap();
            let content = match fs::read_link(path) {
                Ok(target) => target.into_os_string().into_encoded_bytes(),
                Err(_) if metadata.is_file() => fs::read(path).unwrap(),
                Err(_) => Vec::new(),
            };
            let description = format!(
                "{:o} {}",
                metadata.permissions().mode(),
                content.escape_ascii()
            );
            (path.strip_prefix(&top).unwrap().to_owned(), description)
        };
        walk.filter_entry(|entry| with_git || entry.file_name() != ".git")
            .map(Result::unwrap)
            .map(describe)
            .collect()
    }

    pub fn database(&self) -> rusqlite::Connection {
        let database =
            rusqlite::Connection::open(self.path("~/.local/state/cordon/cordon.db")).unwrap();
        database.busy_timeout(super::TIMEOUT).unwrap();
        database
    }

    /// The ids of all jobs, newest first.
    pub fn jobs(&self) -> Vec<Value> {
        let list = self.cli(["job", "list", "--json"]).json();
        list["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|job| job["job_id"].clone())
            .collect()
    }

    pub fn config(&self, text: &str) {
        self.write("~/.config/cordon/config.toml", text);
    }

    pub fn profile(&self, name: &str, text: &str) -> String {
        self.write(&format!("~/.config/cordon/profiles/{name}.toml"), text)
    }

    /// Puts `probe` on the PATH, inside the sandbox and out.
    pub fn with_probe(self) -> Self {
        self.outside(&format!(
            "mkdir -p ~/.local/bin && cp '{}' ~/.local/bin/probe",
            PROBE.display()
        ))
        .succeeds_with("");
        self
    }

    /// Any program, with a cleared environment and the scratch home.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("HOME", &self.home)
            .env("PATH", format!("{}/.local/bin:{PATH}", self.home));
        command
            .env("CORDON", binary())
            .env("CORDON_CHECK_PLANS", "1")
            // Or the desktop of whoever runs the tests would be told of each job.
            .env("DBUS_SESSION_BUS_ADDRESS", "disabled:")
            .current_dir(&self.project)
            .stdin(Stdio::null())
            .process_group(0);
        command
    }

    pub fn cordon<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> Command {
        let mut command = self.command(binary());
        command.args(args);
        command
    }

    /// cordon on a network of its own, where `db.example.com` and `cache.example.com` lead to a
    /// server at 203.0.113.7:5432 that says "far away". It needs [`Self::with_probe`].
    pub fn networked<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> Command {
        let hosts = "127.0.0.1 localhost\n203.0.113.7 db.example.com cache.example.com\n\
                     10.0.0.1 inner.example.com\n";
        let mut command = self.command("probe");
        command
            .args(["with-network", &self.write("/hosts", hosts)])
            .arg(binary())
            .args(args);
        command
    }

    pub fn cli<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> Outcome {
        Outcome::of(&mut self.cordon(args))
    }

    pub fn run<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> Outcome {
        self.cli(["run"].into_iter().chain(args))
    }

    pub fn inside(&self, script: &str) -> Outcome {
        self.run(["--", "sh", "-c", script])
    }

    /// The control: no sandbox. The script finds the binary in `$CORDON`.
    pub fn outside(&self, script: &str) -> Outcome {
        Outcome::of(self.command("sh").args(["-c", script]))
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let Output {
            status,
            stdout,
            stderr,
        } = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: status.code(),
            stdout: text(&stdout),
            stderr: text(&stderr),
        }
    }

    #[track_caller]
    pub fn succeeds(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout.trim_end()
    }

    #[track_caller]
    pub fn succeeds_with(&self, stdout: &str) {
        assert_eq!(self.succeeds(), stdout, "{self:#?}");
    }

    #[track_caller]
    pub fn fails_with(&self, reason: &str) -> &Self {
        assert!(
            self.code != Some(0) && (self.stderr.contains(reason) || self.stdout.contains(reason)),
            "wanted {reason:?}: {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }
}
