//! Getting a machine ready to serve.

mod certificates;
mod setup;

pub use setup::{Prepared, Setup};

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use crate::policy::Resolved;
use crate::wire::{Context, Result};

/// Replaces a file whole or not at all, through any link to it. Missing folders are made private.
fn write_atomically(path: &Path, content: &str, mode: u32) -> Result<()> {
    let path = Resolved::new(path).path;
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(content.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).cannot(format_args!("write {}", path.display()))
}
