//! The host's Unix sockets, for kernels whose Landlock can't keep a run from connecting to them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use cordon_policy::paths::Resolved;
use parking_lot::Mutex;

/// The columns of `/proc/net/unix` before the path.
const COLUMNS: usize = 7;

/// Those that were bound in this network namespace, which no run's is. Runs share an answer that is
/// younger than `max_age`.
pub fn of_host(max_age: Duration) -> Arc<BTreeSet<PathBuf>> {
    static LAST: Mutex<Option<(Instant, Arc<BTreeSet<PathBuf>>)>> = Mutex::new(None);
    let mut last = LAST.lock();
    last.take_if(|(time, _)| time.elapsed() >= max_age);
    Arc::clone(
        &last
            .get_or_insert_with(|| (Instant::now(), find().into()))
            .1,
    )
}

fn find() -> BTreeSet<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let names: BTreeSet<_> = table.lines().skip(1).filter_map(path_in).collect();
    // The table has a name as it was given, so a relative one starts at some process's folder.
    let mut starts = BTreeSet::from([PathBuf::from("/")]);
    if names.iter().any(|name| name.is_relative()) {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        starts.extend(processes.flat_map(|process| fs::read_link(process.path().join("cwd"))));
    }
    let paths: BTreeSet<_> = names
        .iter()
        .flat_map(|name| starts.iter().map(move |start| start.join(name)))
        .collect();
    let is_socket = |path: &&PathBuf| {
        path.metadata()
            .is_ok_and(|found| found.file_type().is_socket())
    };
    paths
        .iter()
        .filter(is_socket)
        .map(|path| Resolved::new(path).path)
        .collect()
}

fn path_in(mut line: &[u8]) -> Option<&Path> {
    for _ in 0..COLUMNS {
        line = line.trim_ascii_start().split_once_str(" ")?.1;
    }
    // An abstract socket belongs to its network namespace.
    (!line.starts_with(b"@")).then(|| Path::new(OsStr::from_bytes(line)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_socket_is_found_by_its_real_path() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::os::unix::fs::symlink(".", top.join("link")).unwrap();
        assert!(!find().contains(&top.join("a socket")));
        let _listener = std::os::unix::net::UnixListener::bind(top.join("link/a socket")).unwrap();
        assert!(find().contains(&top.join("a socket")));
    }
}
