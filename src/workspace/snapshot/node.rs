//! What is at one path.

use std::fmt;
use std::io::{self, Read};
use std::time::Duration;

use rustix::fs::{FileType, Timespec, Timestamps, UTIME_OMIT};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::api::Name;

/// A mode has no setuid, setgid or sticky bit.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Node {
    /// Its owner may always enter and change it, or it could be neither filled nor taken away
    /// again.
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        content: Content,
    },
    Link {
        target: Name,
    },
    /// A FIFO, socket or device. These are neither copied nor removed.
    Special,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Sha256(Hash),
    /// Stands in where reading the file would cost too much.
    Unread {
        size: u64,
        modified: Moment,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hash([u8; 32]);

/// Seconds and nanoseconds since 1970.
pub type Moment = (i64, i64);

/// While a file has the same one, it need not be read again. It decides nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified: Moment,
    pub changed: Moment,
}

#[derive(Clone, Copy)]
pub struct Stat {
    pub kind: FileType,
    pub mode: u32,
    pub stamp: Stamp,
    /// Most of it is holes, which take no room but must be read.
    pub is_sparse: bool,
    /// It is a file with further hard links.
    pub has_other_names: bool,
    /// In an overlay's upper layer, this marks a removal.
    pub is_whiteout: bool,
}

impl Node {
    pub fn hash(&self) -> Option<Hash> {
        match self {
            Self::File {
                content: Content::Sha256(hash),
                ..
            } => Some(*hash),
            _ => None,
        }
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::File { .. })
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Folder { mode }, Self::Folder { mode: other }) => mode == other,
            (
                Self::File { mode, content },
                Self::File {
                    mode: other_mode,
                    content: other,
                },
            ) => (mode, content) == (other_mode, other),
            // As paths, `a` and `a/` would be equal.
            (Self::Link { target }, Self::Link { target: other }) => {
                target.0.as_os_str() == other.0.as_os_str()
            }
            (Self::Special, Self::Special) => true,
            _ => false,
        }
    }
}

pub fn is_folder(node: Option<&Node>) -> bool {
    matches!(node, Some(Node::Folder { .. }))
}

impl Hash {
    pub fn of(mut source: impl Read) -> io::Result<Self> {
        let mut hash = Sha256::new();
        let mut buffer = [0; 32 << 10];
        while let length @ 1.. = source.read(&mut buffer)? {
            hash.update(&buffer[..length]);
        }
        Ok(Self(hash.finalize().into()))
    }

    pub fn parse(text: impl AsRef<[u8]>) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = [0; 64];
        hex::encode_to_slice(self.0, &mut digits).map_err(|_| fmt::Error)?;
        f.write_str(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

impl Serialize for Hash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => self.0.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => Self::parse(String::deserialize(deserializer)?)
                .ok_or_else(|| serde::de::Error::custom("that is no SHA-256")),
            false => Deserialize::deserialize(deserializer).map(Self),
        }
    }
}

impl Stamp {
    /// Whether the file can't have been changed since `now` without getting another stamp.
    pub fn is_settled_at(&self, now: Moment) -> bool {
        match self.changed {
            // Some file systems keep only whole seconds, or even ones.
            (seconds, 0) => seconds + 2 < now.0,
            exact => exact < now,
        }
    }

    /// For giving another file the same time of modification.
    pub fn times(&self) -> Timestamps {
        let (tv_sec, tv_nsec) = self.modified;
        Timestamps {
            last_access: Timespec {
                tv_sec: 0,
                tv_nsec: UTIME_OMIT,
            },
            last_modification: Timespec { tv_sec, tv_nsec },
        }
    }
}

impl Stat {
    pub fn is_folder(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }
}

impl From<rustix::fs::Stat> for Stat {
    // The fields' types differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    fn from(stat: rustix::fs::Stat) -> Self {
        let kind = FileType::from_raw_mode(stat.st_mode);
        let size = stat.st_size as u64;
        Self {
            kind,
            mode: stat.st_mode & 0o777,
            stamp: Stamp {
                inode: stat.st_ino as u64,
                size,
                modified: (stat.st_mtime as i64, stat.st_mtime_nsec as i64),
                changed: (stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            },
            is_sparse: size > 1 << 20 && stat.st_blocks as u64 * 512 < size / 2,
            has_other_names: kind == FileType::RegularFile && stat.st_nlink > 1,
            is_whiteout: kind == FileType::CharacterDevice && stat.st_rdev == 0,
        }
    }
}

/// No file that is changed from now on gets an earlier time. The clock moves in steps of some
/// milliseconds.
pub fn file_clock() -> Moment {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    (now.tv_sec, now.tv_nsec)
}

/// Returns when every stamp that has been taken so far is settled.
pub fn await_tick() {
    let exact = clock_gettime(ClockId::Realtime);
    let exact = (exact.tv_sec, exact.tv_nsec);
    // Bounded, in case the clock is set back meanwhile.
    for _ in 0..100 {
        if file_clock() > exact {
            break;
        }
        std::thread::sleep(Duration::from_micros(500));
    }
}
