//! A scratch home with a repository in it, and the commands that are timed there.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::report::scaled;

const BUBBLEWRAP: &str = "bwrap --unshare-all --die-with-parent --ro-bind /usr /usr --ro-bind /etc /etc \
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp";
pub const TRUE: &str = "/usr/bin/true";

const LIVED_IN: &str = r#"
    git remote add origin https://git.example.com/app.git
    cd
    mkdir -p dotfiles/hooks bin .local/bin .local/lib .local/share/mise/shims .config/mise .config/pip
    mkdir -p .bun/bin .cargo/bin .cargo/registry .rustup .npm/_cacache .cache/pip
    for folder in .local/lib .bun/bin .cargo/bin .cargo/registry .npm/_cacache .cache/pip; do touch $folder/x; done
    git config -f dotfiles/user user.name 'Lived In'
    git config -f dotfiles/gitconfig include.path '~/dotfiles/user'
    git config -f dotfiles/gitconfig core.excludesFile '~/dotfiles/ignore'
    git config -f dotfiles/gitconfig core.hooksPath '~/dotfiles/hooks'
    echo .env > dotfiles/ignore
    echo 'exit 0' > dotfiles/hooks/pre-commit
    printf 'registry=https://npm.example.com/\n//npm.example.com/:_authToken=made-up\n' > dotfiles/npmrc
    ln -s dotfiles/gitconfig .gitconfig
    ln -s dotfiles/npmrc .npmrc
    printf '[global]\nindex-url = https://pypi.example.com/simple\n' > .config/pip/pip.conf
    printf '[registries.own]\nindex = "sparse+https://crates.example.com/"\n' > .cargo/config.toml
    printf '#!/bin/sh\nmise use -g tool\nexec tool "$@"\n' > .local/bin/tool
"#;

pub struct Machine {
    pub home: PathBuf,
    pub project: PathBuf,
    path: String,
}

pub fn cordon() -> String {
    std::env::var("CORDON_TEST_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_cordon").to_owned())
}

pub fn tools() -> String {
    std::env::var("CORDON_BENCH_TOOLS").expect("this section needs the peers; use benches/run")
}

impl Machine {
    pub fn new(name: &str) -> Self {
        let home = std::env::temp_dir().join(format!("cordon-bench-{}-{name}", std::process::id()));
        let machine = Self {
            project: home.join("Work/project"),
            home,
            path: "/usr/bin:/bin".into(),
        };
        fs::create_dir_all(&machine.project).unwrap();
        machine.write(
            ".config/cordon/config.toml",
            "roots = ['~/Work/project']\nrate.per_second = 0\njobs.max_running = 1100\n",
        );
        machine.shell("git init -q");
        machine
    }

    /// With dot files by link, includes, hooks, a version manager, a private registry, three caches,
    /// and a repository of 50,000 files.
    pub fn lived_in(name: &str) -> Self {
        let mut machine = Self::new(name);
        machine.shell(LIVED_IN);
        machine.fill(scaled(50_000));
        machine.shell("git add . && sync");
        let folders = [
            ".local/share/mise/shims",
            "bin",
            ".local/bin",
            ".bun/bin",
            ".cargo/bin",
        ];
        let own: String = folders
            .iter()
            .map(|folder| format!("{}/{folder}:", machine.home.display()))
            .collect();
        machine.path.insert_str(0, &own);
        machine
    }

    /// Puts files into the project, 50 in a folder.
    pub fn fill(&self, count: usize) {
        for number in 0..count {
            let name = format!("Work/project/{}/{}/{number}.rs", number / 1000, number / 50);
            self.write(
                &name,
                &format!("// one line of source file {number}\n").repeat(40),
            );
        }
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.home.join(name).parent().unwrap()).unwrap();
        fs::write(self.home.join(name), text).unwrap();
    }

    pub fn command(&self, argv: &[&str]) -> Command {
        let mut command = Command::new(argv[0]);
        command
            .args(&argv[1..])
            .current_dir(&self.project)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
            .env_clear()
            .env("HOME", &self.home)
            .env("USER", "bench")
            .env("PATH", &self.path);
        command
    }

    pub fn shell(&self, script: &str) -> String {
        let output = self
            .command(&["/bin/sh", "-ec", script])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    pub fn bubblewrap(&self) -> Command {
        let workspace = self.project.to_str().unwrap();
        let mut argv = Vec::from_iter(BUBBLEWRAP.split(' '));
        argv.extend(["--bind", workspace, workspace, TRUE]);
        argv[0] = "/usr/bin/bwrap";
        self.command(&argv)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.home);
    }
}

pub fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?} failed");
}
