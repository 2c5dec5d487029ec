//! What a file has besides its content and its mode: an owner, a group, an ACL and other extended
//! attributes. A file that takes another's place must get them, or it gives other people other
//! rights.
//!
//! A sandbox maps only one user and one group, so this works only outside.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::XattrFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::api::Name;

/// These vouch for the old content, or give it rights.
const NEVER_COPIED: [&str; 3] = ["security.capability", "security.evm", "security.ima"];
const ACL: &str = "system.posix_acl_access";
/// The kernel's limit for a value, and for the list of names.
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    owner: u32,
    group: u32,
    /// A folder's setgid and sticky bits. A file never keeps its own.
    folder_bits: u32,
    extended: BTreeMap<Name, Vec<u8>>,
}

impl Attributes {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let mut buffer = vec![0; MAX_BYTES];
        let names = match rustix::fs::flistxattr(file, &mut buffer) {
            Err(Errno::NOTSUP) => Vec::new(),
            length => buffer[..length?].to_vec(),
        };
        let mut extended = BTreeMap::new();
        for name in names.split(|byte| *byte == 0).map(OsStr::from_bytes) {
            if !name.is_empty() && !NEVER_COPIED.iter().any(|never| name == *never) {
                let length = rustix::fs::fgetxattr(file, name, &mut buffer)?;
                extended.insert(Name(name.into()), buffer[..length].to_vec());
            }
        }
        Ok(Self {
            owner: metadata.uid(),
            group: metadata.gid(),
            folder_bits: metadata.mode() & if metadata.is_dir() { 0o3000 } else { 0 },
            extended,
        })
    }

    /// Makes these and `mode` all that the new `file` has, or says which can't be kept.
    pub fn give_to(&self, file: &File, mode: u32) -> io::Result<()> {
        let present = Self::of(file)?;
        if self.owner != present.owner {
            fchown(file, Some(self.owner), None).map_err(lost("owner"))?;
        }
        if self.group != present.group {
            fchown(file, None, Some(self.group)).map_err(lost("group"))?;
        }
        // The ACL comes last, since it can take away the right to set the others.
        let mut wanted = Vec::from_iter(&self.extended);
        wanted.sort_by_key(|(Name(name), _)| name == Path::new(ACL));
        for (name, value) in wanted {
            if present.extended.get(name) != Some(value) {
                rustix::fs::fsetxattr(file, &name.0, value, XattrFlags::empty())
                    .map_err(|error| lost(&format!("attribute {name}"))(error.into()))?;
            }
        }
        // A folder's default ACL gives one to each new file.
        let is_inherited = |name: &&Name| {
            !self.extended.contains_key(*name)
                && name
                    .0
                    .as_os_str()
                    .as_bytes()
                    .starts_with(b"system.posix_acl")
        };
        for Name(name) in present.extended.keys().filter(is_inherited) {
            rustix::fs::fremovexattr(file, name)?;
        }
        file.set_permissions(Permissions::from_mode(mode | self.folder_bits))
    }

    /// For a file that is brought back. Getting it back counts for more than its owner, and than a
    /// group that has no more rights than anyone.
    pub fn restore_to(&self, file: &File, mode: u32) -> io::Result<()> {
        self.give_to(file, mode).or_else(|_| {
            let present = Self::of(file)?;
            let group_matters = (mode >> 3) & 0o7 != mode & 0o7;
            let possible = Self {
                owner: present.owner,
                group: if group_matters {
                    self.group
                } else {
                    present.group
                },
                ..self.clone()
            };
            possible.give_to(file, mode)
        })
    }
}

fn lost(what: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |error| {
        let cause = format!("a new file in its place can't get its {what}: {error}");
        io::Error::new(error.kind(), cause)
    }
}
