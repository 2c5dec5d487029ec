//! `[projects."DIR"]` in the config: rules for the runs in one folder, on top of any profile.
//!
//! What a project hides or protects becomes part of every profile as the settings are read. The rest
//! depends on where a call works, which its [`Standing`] says.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use toml::Value;

use super::Account;
use super::file::Config;
use super::hosts::{Host, HostRule};
use super::patterns::Pattern;
use super::profile::Profile;
use super::project_folder::ProjectFolder;
use super::roots::{Roots, Workspace};
use crate::api::Result;
use crate::host;
use crate::paths::Resolved;

pub struct Project {
    pub folder: Arc<ProjectFolder>,
    pub rules: Profile,
    /// Whether its name leads through a link that a run could have made.
    is_redirectable: bool,
}

#[derive(Default)]
pub struct Projects {
    /// A folder comes before those in it.
    all: Vec<Project>,
    /// So that calls alike have the very same profile, by which their plan is remembered.
    merged: Mutex<Vec<(Standing, Arc<Profile>)>>,
}

/// Which projects' rules hold for a call, by their numbers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    restricting: BTreeSet<usize>,
    /// For each of its workspaces. Empty if it gets no grants.
    granting: Vec<Vec<usize>>,
}

impl Projects {
    pub fn load(config: &Config, account: &Account, given_roots: &[&Path]) -> Result<Self> {
        let configured = config.roots.iter().filter(|_| !config.projects.is_empty());
        let configured = configured.map(|root| Resolved::new(&config.path(root, account)).path);
        let configured = Vec::from_iter(configured);
        let is_in_a_root = |path: &Path| {
            let mut roots = configured
                .iter()
                .map(AsRef::as_ref)
                .chain(given_roots.iter().copied());
            !account.is_dot_path(path) && roots.any(|root| path.starts_with(root))
        };
        let mut all = Vec::new();
        for (name, rules) in &config.projects {
            let refuse = |why: String| Err(config.document.error_at(name.span().start, why));
            let text = name.get_ref().trim();
            if !(text.starts_with('/') || text == "~" || text.starts_with("~/")) {
                return refuse(format!("the project {text:?} must start with / or ~/"));
            }
            if let Some(key) = rules.key_of_profiles_alone() {
                return refuse(format!("a project can't have {key}; put that in a profile"));
            }
            let place = Resolved::new(&config.path(text, account));
            if place.inode.is_none() && text.contains(['*', '?']) {
                return refuse(format!(
                    "the project {text:?} is a pattern; name each folder, or the one that holds them"
                ));
            }
            let is_redirectable = place.links.iter().any(|(link, _)| is_in_a_root(link));
            let name = name.get_ref().clone();
            all.push(Project {
                folder: Arc::new(ProjectFolder { name, place }),
                rules: rules.clone(),
                is_redirectable,
            });
        }
        all.sort_by(|a, b| a.folder.place.path.cmp(&b.folder.place.path));
        Ok(Self {
            all,
            merged: Mutex::default(),
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Project> {
        self.all.iter()
    }

    /// Gives `profile` what each project hides and protects.
    pub fn add_guards_to(&self, profile: &mut Profile) {
        for Project { folder, rules, .. } in &self.all {
            let tied = |pattern: &Pattern| pattern.clone().of_project(folder);
            profile.files.hide.extend(rules.files.hide.iter().map(tied));
            profile
                .files
                .protect
                .extend(rules.files.protect.iter().map(tied));
        }
    }

    /// For a call in `workspaces`. Unless it `takes_grants`, only restrictions hold.
    pub fn standing<'a>(
        &self,
        workspaces: impl Iterator<Item = &'a Workspace>,
        takes_grants: bool,
        account: &Account,
    ) -> Standing {
        let mut standing = Standing::default();
        for workspace in workspaces {
            let mut granting = Vec::new();
            for (number, project) in self.all.iter().enumerate() {
                if !project.is_part_of(workspace) {
                    continue;
                }
                standing.restricting.insert(number);
                if takes_grants && project.doubt(workspace, account).is_none() {
                    granting.push(number);
                }
            }
            standing.granting.push(granting);
        }
        if standing.granting.iter().any(Vec::is_empty) {
            standing.granting.clear();
        }
        standing
    }

    /// Those whose restrictions hold.
    pub fn of<'a>(&'a self, standing: &'a Standing) -> impl Iterator<Item = &'a Project> {
        standing.restricting.iter().map(|number| &self.all[*number])
    }

    /// Those that a call with `standing` does not work in.
    pub fn beside<'a>(&'a self, standing: &'a Standing) -> impl Iterator<Item = &'a Project> {
        let all = self.all.iter().enumerate();
        all.filter(|(number, _)| !standing.restricting.contains(number))
            .map(|(_, project)| project)
    }

    pub fn lay_over(&self, profile: &Arc<Profile>, standing: &Standing) -> Arc<Profile> {
        if standing.restricting.is_empty() {
            return Arc::clone(profile);
        }
        let grants_of = |numbers: &Vec<usize>| {
            let mut all = Profile::default();
            numbers
                .iter()
                .for_each(|it| all.add(self.all[*it].grants()));
            all
        };
        let mut merged = Profile::clone(profile);
        let shared = standing.granting.iter().map(grants_of).reduce(shared_by);
        merged.add(shared.unwrap_or_default());
        self.of(standing).for_each(|it| merged.restrict(&it.rules));
        merged.into()
    }

    /// The same for one of the settings' own profiles, which its name stands for.
    pub(super) fn lay_over_own(&self, profile: &Arc<Profile>, standing: &Standing) -> Arc<Profile> {
        if standing.restricting.is_empty() {
            return Arc::clone(profile);
        }
        let mut merged = self.merged.lock();
        let is_same = |(its, known): &&(Standing, Arc<Profile>)| {
            its == standing && known.name == profile.name
        };
        if let Some((_, known)) = merged.iter().find(is_same) {
            return Arc::clone(known);
        }
        let new = self.lay_over(profile, standing);
        merged.push((standing.clone(), Arc::clone(&new)));
        new
    }

    pub(super) fn has_made(&self, profile: &Arc<Profile>) -> bool {
        let merged = self.merged.lock();
        merged.iter().any(|(_, known)| Arc::ptr_eq(known, profile))
    }
}

impl Project {
    /// A repository that holds the project is worked on as a whole.
    fn is_part_of(&self, workspace: &Workspace) -> bool {
        let folder = &self.folder.place.path;
        let is_moved = || workspace.path.ancestors().any(|top| self.folder.holds(top));
        (workspace.repository.is_none() && is_moved())
            || [&workspace.path, workspace.main_folder()]
                .iter()
                .any(|top| {
                    top.starts_with(folder)
                        || (workspace.repository.is_some() && folder.starts_with(top))
                })
    }

    /// Why its grants don't hold for a `workspace` that it is part of, if they don't.
    pub fn doubt(&self, workspace: &Workspace, account: &Account) -> Option<String> {
        let folder = &self.folder.place.path;
        if !workspace.path.starts_with(folder) && !workspace.main_folder().starts_with(folder) {
            let top = workspace.main_folder().display();
            return Some(match workspace.repository {
                Some(_) => format!("a run there gets all of {top}; name that folder instead"),
                None => "git has no record of this work tree; if you have moved it, run `git worktree repair` in it".into(),
            });
        }
        if self.is_redirectable {
            return Some(format!(
                "a run could have made the link in its name; name {} instead",
                folder.display()
            ));
        }
        let hold = account.new_project_file(folder);
        host::exists(&hold).then(|| {
            format!(
                "a run could have made that folder; if it is yours, remove {}",
                hold.display()
            )
        })
    }

    /// What the operator should know if its folder is not there.
    pub fn absence(&self) -> Option<String> {
        let folder = &self.folder.place.path;
        (!host::exists(folder)).then(|| {
            format!(
                "{} has no effect, since there is no {}",
                self.folder,
                folder.display()
            )
        })
    }

    pub fn has_guards(&self) -> bool {
        let files = &self.rules.files;
        !(files.hide.is_empty() && files.protect.is_empty()) || self.rules.demands_review()
    }

    /// Its rules, but for those that hold anyway.
    pub fn grants(&self) -> Profile {
        let mut grants = self.rules.clone();
        grants.files.hide.clear();
        grants.files.protect.clear();
        grants.review = None;
        grants
    }
}

impl Profile {
    /// Whether it gets the grants of a project at `workspace`.
    pub fn writes(&self, workspace: &Path, roots: &Roots, account: &Account) -> bool {
        use super::patterns::Anchor;

        let holds = |start: &Path, rest| workspace.starts_with(start.join(rest));
        self.files.write.iter().any(|spec| match spec.anchor {
            Anchor::Top => holds(Path::new("/"), &spec.rest),
            Anchor::Home => holds(&account.home.path, &spec.rest),
            Anchor::Workspace => holds(workspace, &spec.rest),
            Anchor::Roots => roots.iter().any(|root| holds(&root.path, &spec.rest)),
        })
    }
}

/// The grants that both have.
fn shared_by(mut ours: Profile, mut theirs: Profile) -> Profile {
    // An address must be listed itself, but a wildcard stands for each name that it covers.
    let covered = |wide: &Profile, narrow: &Profile| {
        let is_covered = |rule: &&HostRule| {
            matches!(rule, HostRule::Exactly(target) if matches!(target.host, Host::Name(_))
                && wide.network.allow.iter().any(|it| it.matches(target)))
        };
        Vec::from_iter(narrow.network.allow.iter().filter(is_covered).cloned())
    };
    let (for_us, for_them) = (covered(&ours, &theirs), covered(&theirs, &ours));
    ours.network.allow.extend(for_us);
    theirs.network.allow.extend(for_them);
    let shared = || {
        let [ours, theirs] = [&ours, &theirs].map(|it| Value::try_from(it).ok());
        common(ours?, &theirs?, false)?.try_into().ok()
    };
    shared().unwrap_or_default()
}

/// With `has_whole_entries`, a table's values count only if they are equal.
fn common(ours: Value, theirs: &Value, has_whole_entries: bool) -> Option<Value> {
    match (ours, theirs) {
        (Value::Array(mut ours), Value::Array(theirs)) => {
            ours.retain(|item| theirs.contains(item));
            Some(Value::Array(ours))
        }
        (Value::Table(ours), Value::Table(theirs)) => {
            let entry = |(key, value): (String, Value)| {
                let other = theirs.get(&key)?;
                // In a credential or a settings file, a shorter list can allow more.
                let is_whole =
                    key == "credentials" || (key == "files" && value.get("read").is_none());
                let shared = match has_whole_entries {
                    true => Some(value).filter(|value| value == other),
                    false => common(value, other, is_whole),
                };
                Some((key, shared?))
            };
            Some(Value::Table(ours.into_iter().filter_map(entry).collect()))
        }
        (ours, theirs) => Some(ours).filter(|ours| ours == theirs),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(ours: &str, theirs: &str) -> Profile {
        let [ours, theirs] = [ours, theirs].map(|text| toml::from_str(text).unwrap());
        shared_by(ours, theirs)
    }

    #[test]
    fn two_projects_share_only_what_each_allows() {
        let both = shared(
            "network.allow = ['*.example.com', 'a.example.org', '*:22']\nenv.set = { A = '1', B = '1' }\nlimits.cpus = 2",
            "network.allow = ['b.example.com', '10.0.0.1:22']\nenv.set = { A = '1', B = '2' }\nlimits.cpus = 2",
        );
        assert_eq!(both.network.allow, ["b.example.com".parse().unwrap()]);
        assert_eq!(
            Vec::from_iter(both.env.set.keys().map(|it| it.as_str())),
            ["A"]
        );
        assert!(both.limits.cpus.is_some());
    }

    #[test]
    fn a_credential_is_shared_whole_or_not_at_all() {
        let credential = |path| format!("credentials.KEY = {{ hosts = ['example.com']{path} }}");
        let [open, narrow] = ["", ", paths = ['/a']"].map(credential);
        assert!(shared(&open, &narrow).credentials.is_empty());
        assert_eq!(shared(&narrow, &narrow).credentials.len(), 1);
    }
}
