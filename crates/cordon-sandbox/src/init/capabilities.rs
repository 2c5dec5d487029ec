//! Giving up the powers that came with the user namespace.

use std::io;

use caps::CapSet;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::CapabilitySet;

use crate::error::{Context, Result};

/// A new user namespace starts with no ambient or inheritable capabilities.
pub fn drop_all() -> Result<()> {
    // With the bounding set empty, `execve` gives uid 0 nothing back.
    for number in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(
            1 << number,
        )) {
            Err(Errno::INVAL) => break, // Past the last one that this kernel has.
            other => other.cannot("drop capabilities")?,
        }
    }
    caps::clear(None, CapSet::Permitted)
        .map_err(io::Error::other)
        .cannot("drop capabilities")?;
    rustix::thread::set_no_new_privs(true).cannot("set no_new_privs")
}

/// The command has init's uid. This keeps it out of init's memory, environment and descriptors.
pub fn make_untraceable() -> Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("make init untraceable")
}
