//! What cordon knows of git's files. It never runs git here, which would obey the workspace's
//! config.
//!
//! A run may have written any of these files, so each read is bounded and can't block.

mod armed;
mod carry_back;
mod config;
mod entries;
mod ignore;
mod index;
mod lock;
mod reftable;
mod repository;
mod search;

use std::fs::File;
use std::io;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::host;
pub use armed::{is_armed, redirects, without};
pub use carry_back::{Carried, Changes, is_sparse_checkout};
pub use config::{OPTIONAL, UserConfig, expand_path, is_harmless};
pub use entries::{Entry, Key};
pub use gix_index::entry::Stat as FileStat;
pub use ignore::{IgnoreFile, Ignores};
pub use index::Index;
pub use reftable::Reftable;
pub use repository::{Repository, is_work_tree_of, linked_work_tree};
pub use search::{Search, outermost_repositories};

/// No config, ignore file or pointer that a person wrote is longer.
pub const MAX_TEXT_BYTES: u64 = 1 << 20;

/// The start of the regular file at `path`. Links are followed, as git follows them.
pub fn read_text(path: &Path) -> Option<Vec<u8>> {
    // Opening a device can have effects, so it is ruled out first.
    host::is_file(path).then_some(())?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = host::open(path, File::options().read(true).custom_flags(flags)).ok()?;
    read_up_to(&file, MAX_TEXT_BYTES).ok()
}

fn read_up_to(file: &File, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}
