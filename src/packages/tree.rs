//! Puts a layer together from unpacked packages. Their links are never followed.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bstr::ByteSlice;
use cordon_policy::host;
use cordon_policy::paths::{Resolved, make_folder, open_parent, read_plain_file};
use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use walkdir::{DirEntry, WalkDir};

const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// What `update-alternatives` would choose: each link, with the priority and the target of the best offer.
type Alternatives = BTreeMap<PathBuf, (i64, PathBuf)>;

/// Fills the new folder `root`. Returns the programs and libraries in the usual places, one a line.
pub fn assemble(root: &Path, packages: &[PathBuf]) -> io::Result<Vec<u8>> {
    ["usr", "etc"]
        .iter()
        .try_for_each(|it| fs::create_dir_all(root.join(it)))?;
    let mut programs = Vec::new();
    let mut alternatives = Alternatives::new();
    for package in packages {
        let files = package.join("files");
        for entry in WalkDir::new(&files).follow_root_links(false).min_depth(1) {
            let entry = entry?;
            let Some(place) = entry.path().strip_prefix(&files).ok().and_then(place_for) else {
                continue;
            };
            add(&root.join(&place), |folder, name| {
                match entry.file_type().is_dir() {
                    true => rustix::fs::mkdirat(folder, name, 0o755.into()),
                    false => rustix::fs::linkat(CWD, entry.path(), folder, name, AtFlags::empty()),
                }
            })?;
            if is_program(&entry, &place) {
                programs.extend([b"/", place.as_os_str().as_bytes(), b"\n"].concat());
            }
            if place.extension().is_some_and(|it| it == "jinfo") {
                offer_java(&text_of(entry.path()), &mut alternatives);
            }
        }
        offer(&text_of(&package.join("script")), &mut alternatives);
    }
    for (link, (_, target)) in alternatives {
        let Some(place) = link.strip_prefix("/").ok().and_then(place_for) else {
            continue;
        };
        for folder in Vec::from_iter(place.ancestors().skip(1)).iter().rev() {
            let _ = make_folder(&root.join(folder));
        }
        add(&root.join(place), |folder, name| {
            rustix::fs::symlinkat(&target, folder, name)
        })?;
    }
    Ok(programs)
}

/// What is there already stays, and so does a link that stands in the way.
fn add(
    place: &Path,
    make: impl Fn(fs::File, &std::ffi::OsStr) -> rustix::io::Result<()>,
) -> io::Result<()> {
    match open_parent(place).and_then(|(folder, name)| Ok(make(folder, name)?)) {
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::EXIST | Errno::LOOP | Errno::NOTDIR)
            ) =>
        {
            Ok(())
        }
        other => other,
    }
}

/// Where a package's `path` goes, if runs get that folder. The host's `/bin` and `/lib` lead into `/usr`.
fn place_for(path: &Path) -> Option<PathBuf> {
    let is_plain = path
        .components()
        .all(|it| matches!(it, Component::Normal(_)));
    let top = path.iter().next().filter(|_| is_plain)?;
    if ["usr", "etc", "opt"].iter().any(|it| *it == top) {
        return Some(path.to_owned());
    }
    let real = Resolved::new(&Path::new("/").join(top)).path;
    let inner = real.strip_prefix("/usr").ok()?;
    Some(
        Path::new("usr")
            .join(inner)
            .iter()
            .chain(path.iter().skip(1))
            .collect(),
    )
}

fn is_program(entry: &DirEntry, place: &Path) -> bool {
    let folder = place.parent().unwrap_or(place);
    let name = entry.file_name().as_bytes();
    let is_library = || {
        let is_usual = folder == Path::new("usr/lib")
            || folder.as_os_str().as_bytes().ends_with(b"-linux-gnu");
        is_usual && name.contains_str(".so")
    };
    let is_command = || {
        ["usr/bin", "usr/sbin"]
            .iter()
            .any(|it| folder == Path::new(it))
            && host::is_program(entry.path())
    };
    entry.file_type().is_file() && (is_library() || is_command())
}

fn text_of(file: &Path) -> String {
    let text = read_plain_file(CWD, file, MAX_SCRIPT_BYTES).unwrap_or_default();
    text.to_str_lossy().into_owned()
}

/// Takes from an install script the alternatives that it spells out.
fn offer(script: &str, alternatives: &mut Alternatives) {
    let script = script.replace("\\\n", " ");
    let commands = script.lines().filter_map(shlex::split);
    for words in commands.filter(|it| it.iter().any(|word| word.ends_with("update-alternatives"))) {
        let words = Vec::from_iter(words.iter().map(|it| it.trim_end_matches(';')));
        let priority = words.windows(5).find_map(|words| match words {
            ["--install", _, _, _, priority] => priority.parse().ok(),
            _ => None,
        });
        for words in words.windows(4) {
            if let (["--install" | "--slave", link, _, target], Some(priority)) = (words, priority)
                && !link.contains('$')
                && !target.contains('$')
            {
                choose(alternatives, link.into(), priority, target);
            }
        }
    }
}

/// Java's script works its alternatives out, but its `.jinfo` file lists them.
fn offer_java(info: &str, alternatives: &mut Alternatives) {
    let priority = info
        .lines()
        .find_map(|it| it.strip_prefix("priority=")?.parse().ok());
    for line in info.lines() {
        if let [_, name, target] = Vec::from_iter(line.split(' '))[..] {
            choose(
                alternatives,
                Path::new("/usr/bin").join(name),
                priority.unwrap_or(0),
                target,
            );
        }
    }
}

fn choose(alternatives: &mut Alternatives, link: PathBuf, priority: i64, target: &str) {
    let offer = (priority, PathBuf::from(target));
    let best = alternatives.entry(link).or_insert_with(|| offer.clone());
    *best = offer.max(best.clone());
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_best_alternative_that_a_script_spells_out_is_chosen() {
        let mut chosen = Alternatives::new();
        let script = "update-alternatives --install /usr/bin/a a /usr/bin/a1 10
            # update-alternatives --install /usr/bin/a a /usr/bin/commented 99
            if true; then update-alternatives --quiet --install /usr/bin/a a '/usr/bin/a2' 20 \\
                --slave /usr/bin/b b /usr/bin/b2; fi
            update-alternatives --install /usr/bin/$i $i /usr/bin/c 30
            update-alternatives --install /usr/bin/a a /usr/bin/a3 -5";
        offer(script, &mut chosen);
        offer_java(
            "name=j\npriority=17\n\njdk javac /usr/lib/jvm/j/javac\n",
            &mut chosen,
        );
        let wanted = [
            ("a", 20, "/usr/bin/a2"),
            ("b", 20, "/usr/bin/b2"),
            ("javac", 17, "/usr/lib/jvm/j/javac"),
        ];
        let wanted = wanted.map(|(name, priority, target)| {
            (Path::new("/usr/bin").join(name), (priority, target.into()))
        });
        assert_eq!(chosen, wanted.into());
    }

    #[test]
    fn no_link_of_a_package_leads_a_file_out_of_the_layer() {
        let top = tempfile::tempdir().unwrap();
        let at = |path: &str| top.path().canonicalize().unwrap().join(path);
        for folder in ["outside", "one/files/usr", "two/files/usr/way/deep"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        symlink(at("outside"), at("one/files/usr/way")).unwrap();
        fs::write(at("two/files/usr/way/deep/file"), "").unwrap();
        fs::write(at("two/files/usr/control"), "").unwrap();
        let script =
            "update-alternatives --install /usr/way/x x /y 1 --slave /usr/../../outside/z z /y";
        fs::write(at("two/script"), script).unwrap();
        assemble(&at("root"), &[at("one"), at("two")]).unwrap();
        assert!(at("root/usr/control").exists());
        assert_eq!(fs::read_dir(at("outside")).unwrap().count(), 0);
    }
}
