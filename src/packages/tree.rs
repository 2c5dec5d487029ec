//! Puts a layer together from unpacked packages. Their links are never followed.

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

use super::alternatives::Alternatives;

const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// Fills the new folder `root`. Returns the programs and libraries in the usual places, one a line.
pub fn assemble(root: &Path, packages: &[PathBuf]) -> io::Result<Vec<u8>> {
    ["usr", "etc"]
        .iter()
        .try_for_each(|it| fs::create_dir_all(root.join(it)))?;
    let mut programs = Vec::new();
    let mut alternatives = Alternatives::default();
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
        }
        let script = read_plain_file(CWD, &package.join("script"), MAX_SCRIPT_BYTES);
        alternatives.read(&script.unwrap_or_default().to_str_lossy());
    }
    for (link, target) in alternatives.chosen() {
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

/// Fills the new folder `to` with links to the files in `from`. A manager only ever replaces those.
pub fn link_all(from: &Path, to: &Path) -> io::Result<()> {
    WalkDir::new(from).into_iter().try_for_each(|entry| {
        let entry = entry?;
        let place = to.join(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        match entry.file_type().is_dir() {
            true => fs::create_dir(place),
            false => fs::hard_link(entry.path(), place),
        }
    })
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
    let is_command =
        || ["bin", "sbin"].iter().any(|it| folder.ends_with(it)) && host::is_program(entry.path());
    entry.file_type().is_file() && (is_library() || is_command())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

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
