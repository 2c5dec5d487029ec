//! What must hold of the mounts for any tree and any profile. `tests/integration/explain.rs` asks
//! the kernel too.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_sandbox::plan::{Access, MountKind, Overlay, Source};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::context::ViewLayers;
use super::fixture::{FOLDERS, Machine};
use super::{PlanContext, Planned, Purpose, plan};
use crate::paths::Resolved;

impl Machine {
    fn access(&self, planned: &Planned, path: &str) -> Option<Access> {
        planned.plan.access(&self.home.join(path))
    }
}

#[derive(Debug)]
struct Rules {
    read: Vec<String>,
    write: Vec<String>,
    protect: Vec<String>,
    hide: Vec<String>,
}

impl Rules {
    fn to_toml(&self) -> String {
        let lists = [
            ("read", &self.read),
            ("write", &self.write),
            ("protect", &self.protect),
            ("hide", &self.hide),
        ];
        let line = |(key, paths): (&str, &Vec<String>)| {
            format!(
                "{key} = {:?}\n",
                paths
                    .iter()
                    .map(|path| format!("~/{path}"))
                    .collect::<Vec<_>>()
            )
        };
        lists.map(line).concat()
    }

    /// The rules in a few lines, with no mounts in them.
    fn expected(&self, path: &str) -> Option<Access> {
        let holds = |paths: &[String]| paths.iter().any(|top| Path::new(path).starts_with(top));
        // A grant of the home folder leaves out its dot entries.
        let grants = |paths: &[String]| {
            paths.iter().any(|top| {
                Path::new(path).starts_with(top) && !(top.is_empty() && path.starts_with('.'))
            })
        };
        match () {
            () if holds(&self.hide) => None,
            () if grants(&self.write) && !holds(&self.protect) => Some(Access::Write),
            () if grants(&self.write) || grants(&self.read) => Some(Access::Read),
            () => None,
        }
    }
}

fn all_paths() -> Vec<String> {
    FOLDERS
        .iter()
        .flat_map(|folder| [(*folder).to_owned(), format!("{folder}/file")])
        .collect()
}

fn rules() -> impl Strategy<Value = Rules> {
    let list = |paths: Vec<String>| prop::collection::vec(select(paths), 0..3);
    let with_home = [all_paths(), vec![String::new()]].concat();
    (
        list(with_home.clone()),
        list(with_home),
        list(all_paths()),
        list(all_paths()),
    )
        .prop_map(|(read, write, protect, hide)| Rules {
            read,
            write,
            protect,
            hide,
        })
}

#[test]
fn nothing_hidden_is_reachable_and_nothing_outside_a_grant_is_writable() {
    let machine = Machine::new();
    let planned_cases = std::cell::Cell::new(0);
    let config = Config {
        cases: 600,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(rules(), select(&FOLDERS[..5])), |(rules, cwd)| {
        let context = machine.context(&rules.to_toml(), cwd);
        let planned = match plan(&context) {
            Ok(planned) => planned,
            Err(error) => {
                prop_assert!(
                    rules.hide.iter().any(|top| Path::new(cwd).starts_with(top)),
                    "{error}"
                );
                return Ok(());
            }
        };
        planned_cases.update(|count| count + 1);
        prop_assert!(planned.plan.mounts.is_sorted_by_key(|mount| &mount.path));
        prop_assert_eq!(machine.access(&planned, ".config/cordon/config.toml"), None);
        for path in all_paths() {
            let absolute = machine.home.join(&path);
            let access = machine.access(&planned, &path);
            prop_assert_eq!(access, rules.expected(&path), "{}", path);
            prop_assert_eq!(
                context
                    .explain_path(&planned, &absolute, Access::Write)
                    .allowed,
                access == Some(Access::Write)
            );
            // A folder above a guarded path could be renamed, unless it is a mount point.
            let is_above_guarded = rules
                .hide
                .iter()
                .chain(&rules.protect)
                .any(|guarded| Path::new(guarded).starts_with(&path));
            if is_above_guarded && access == Some(Access::Write) {
                prop_assert!(
                    planned
                        .plan
                        .mounts
                        .iter()
                        .any(|mount| mount.path == absolute),
                    "{path} is not pinned"
                );
            }
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(planned_cases.get() > 300);
}

#[test]
fn a_link_in_a_root_grants_nothing() {
    let machine = Machine::new();
    for place in ["Work/link", "data/link"] {
        std::os::unix::fs::symlink(machine.home.join(".secrets"), machine.home.join(place))
            .unwrap();
    }
    let through = |link| {
        machine.access(
            &plan(&machine.context(&format!("read = ['~/{link}']"), "Work")).unwrap(),
            ".secrets/file",
        )
    };
    assert_eq!(
        [through("Work/link"), through("data/link")],
        [None, Some(Access::Read)]
    );
}

#[test]
fn a_view_leaves_nothing_of_the_host_writable_and_keeps_the_guards() {
    let machine = Machine::new();
    let mut context = machine.context(
        "write = ['$workspace', '~/data']\nhide = ['$workspace/src/deep']",
        "Work/app",
    );
    assert!(plan(&context).unwrap().plan.writes_host());
    let workspace = context.workspace.path.clone();
    let overlay = Overlay {
        lower: vec![Source::at(&workspace).unwrap()],
        upper: None,
    };
    context.view = Some(ViewLayers {
        folder: PathBuf::new(),
        overlays: vec![(workspace.clone(), overlay)],
        hidden: Vec::new(),
        paths: Arc::default(),
    });
    let planned = plan(&context).unwrap();
    let kind = |path| &planned.plan.covering(&workspace.join(path)).unwrap().kind;
    assert!(!planned.plan.writes_host() && machine.access(&planned, "data") == Some(Access::Read));
    assert!(
        matches!(kind("src/file"), MountKind::Pin(Access::Write))
            && matches!(kind("src/deep"), MountKind::Mask { .. })
    );
    assert!(matches!(kind(".git/config"), MountKind::Overlay(_)));
}

#[test]
fn the_checks_see_what_is_added_last() {
    let machine = Machine::new();
    let mut context = machine.context("", "Work");
    assert!(plan(&context).is_ok());
    let config = Resolved::new(&machine.home.join(".config"));
    let kind = MountKind::Host(config.inode.unwrap(), Access::Read);
    context.own_mounts.push(cordon_sandbox::plan::Mount {
        path: config.path,
        kind,
    });
    assert!(plan(&context).is_err_and(|error| error.message.contains("would expose it")));
}

#[test]
fn a_file_operation_gets_no_runtime_and_a_read_cannot_write() {
    let machine = Machine::new();
    let context = machine.context("write = ['$roots']", "Work");
    assert_eq!(
        plan(&context).unwrap().plan.access(Path::new("/usr")),
        Some(Access::Read)
    );
    let planned = plan(&PlanContext {
        purpose: Purpose::ReadFile,
        ..context
    })
    .unwrap();
    assert!(planned.plan.access(Path::new("/usr")).is_none() && planned.plan.listeners.is_empty());
    assert_eq!(machine.access(&planned, "Work/file"), Some(Access::Read));
}
