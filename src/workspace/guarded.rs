//! One path that is to stay covered, and what becomes of content that it got while it was not.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use cordon_policy::git::{Entry, MAX_TEXT_BYTES, is_armed, redirects, without};
use cordon_policy::paths::open_plain_file;
use cordon_sandbox::open_no_follow;
use cordon_sandbox::plan::{Access, Cover};
use rustix::fs::{CWD, OFlags};

use super::aside::copy_to_state;
use super::disarm::{hooks_in, set_aside};
use super::gap::Gap;
use crate::api::text::listed;

/// A script may save a file and then append to it, as in `sed -i …; echo … >> file`. That takes
/// fewer writes than this, and less time.
const WRITES_OF_A_SCRIPT: usize = 8;
const TIME_OF_A_SCRIPT: Duration = Duration::from_millis(25);

pub struct Guarded {
    pub cover: Cover,
    /// The id of the mount that was last seen on it.
    pub mount: Option<u64>,
    /// Whether it has been covered, so that whatever is there now has displaced something.
    pub was_covered: bool,
    pub gap: Gap,
    content: Content,
}

/// What is known of the content from when the run could not write it.
enum Content {
    /// The run can't write there at all, or the cover is not for keeping it from that.
    Unjudged,
    /// The file itself, held open. Only the first files of a rule that covers many are.
    Protected(Option<File>),
    GitConfig {
        trusted: Vec<Entry>,
        /// The host's git may have read one of these before it was taken out, and write it back.
        removed: Vec<Entry>,
    },
    Hooks,
}

/// What a cover is for, where the run could write without it.
#[derive(Clone, Copy, PartialEq)]
pub enum Stake {
    Nothing,
    File,
    GitConfig,
    Hooks,
}

impl Guarded {
    pub fn new(cover: Cover, stake: Stake) -> Self {
        Self {
            cover,
            mount: None,
            was_covered: false,
            gap: Gap::default(),
            content: match stake {
                Stake::Nothing => Content::Unjudged,
                Stake::File => Content::Protected(None),
                Stake::GitConfig => Content::GitConfig {
                    trusted: Vec::new(),
                    removed: Vec::new(),
                },
                Stake::Hooks => Content::Hooks,
            },
        }
    }

    pub fn is_at_stake(&self) -> bool {
        !matches!(self.content, Content::Unjudged)
    }

    pub fn is_git_config(&self) -> bool {
        matches!(self.content, Content::GitConfig { .. })
    }

    /// What a run must not be able to do with a descriptor that it opened in the gap.
    pub fn forbids(&self) -> Option<Access> {
        match self.cover {
            Cover::Mask(_) => Some(Access::Read),
            _ => self.is_at_stake().then_some(Access::Write),
        }
    }

    /// Takes what is at `path` for the user's own, provided that it `is_covered` once it is read.
    pub fn trust(&mut self, path: &Path, is_covered: impl FnOnce() -> bool) {
        match &mut self.content {
            Content::Protected(held) => {
                let file = open_plain_file(CWD, path).ok();
                if is_covered() {
                    *held = file;
                }
            }
            Content::GitConfig { trusted, removed } => {
                let entries = open_plain_file(CWD, path)
                    .and_then(|file| read_whole(&file))
                    .ok()
                    .and_then(|text| Entry::parse_all(&text));
                if let Some(entries) = entries.filter(|_| is_covered()) {
                    *trusted = entries;
                    trusted.retain(|entry| !removed.contains(entry));
                }
            }
            Content::Unjudged | Content::Hooks => {}
        }
    }

    /// Closes the gap, and sets aside what a run may have written in it. Returns notes.
    pub fn judge(&mut self, path: &Path, state_folder: &Path) -> io::Result<Vec<String>> {
        let gap = std::mem::take(&mut self.gap);
        let is_late = || {
            let saved = path.parent()?.metadata().ok()?.modified().ok()?;
            Some(saved.elapsed().ok()? > TIME_OF_A_SCRIPT)
        };
        let name = path.display();
        Ok(match &mut self.content {
            Content::GitConfig { trusted, removed } => Vec::from_iter(judge_config(
                path,
                state_folder,
                !gap.is_only_a_save(),
                trusted,
                removed,
            )?),
            Content::Hooks if gap.is_foreign => {
                let git_folder = path.parent().unwrap_or(path);
                hooks_in(path)
                    .iter()
                    .map(|hook| set_aside(git_folder, hook, None, "it"))
                    .collect()
            }
            Content::Protected(Some(earlier))
                if gap.writes >= WRITES_OF_A_SCRIPT
                    || (gap.writes > 0 && is_late() == Some(true)) =>
            {
                let mut file = open_for_repair(path)?;
                let place = copy_to_state(state_folder, path, &file)?;
                earlier.rewind()?;
                file.rewind()?;
                file.set_len(0)?;
                io::copy(earlier, &mut file)?;
                vec![format!(
                    "{name} was saved on the host and then written again, perhaps by this run. It \
                     is back as it was before that save, and the doubtful version is {}",
                    place.display()
                )]
            }
            Content::Protected(_) if gap.has_further_change() && path.is_file() => {
                vec![format!(
                    "{name} changed more than once in the moment before it was protected again; if \
                 that was not you, check it"
                )]
            }
            _ => Vec::new(),
        })
    }
}

/// Other keys stay even if `is_doubtful`: one command of the user's can save the file twice.
fn judge_config(
    path: &Path,
    state_folder: &Path,
    is_doubtful: bool,
    trusted: &[Entry],
    removed: &mut Vec<Entry>,
) -> io::Result<Option<String>> {
    let read = || {
        let file = open_plain_file(CWD, path)?;
        io::Result::Ok((read_whole(&file)?, file))
    };
    // Held open, so that no other file gets its inode.
    let (text, judged) = match read() {
        Err(_) if !is_doubtful => return Ok(None),
        found => found?,
    };
    let is_unwanted = |entry: &Entry| {
        let is_risky = is_doubtful && (is_armed(entry) || redirects(entry, trusted));
        !trusted.contains(entry) && (is_risky || removed.contains(entry))
    };
    let (rest, what) = match Entry::parse_all(&text) {
        Some(mut unwanted) => {
            unwanted.retain(is_unwanted);
            if unwanted.is_empty() {
                return Ok(None);
            }
            let rest = without(&text, &unwanted, trusted);
            let keys = listed(&Vec::from_iter(unwanted.iter().map(|entry| &entry.key)));
            unwanted.retain(|entry| !removed.contains(entry));
            removed.extend(unwanted);
            (rest, keys)
        }
        None if is_doubtful => (None, "all that came since".into()),
        None => return Ok(None),
    };
    let rest = rest
        .or_else(|| Entry::write_all(trusted))
        .unwrap_or_default();
    let place = copy_to_state(state_folder, path, &text[..])?;
    // In place, since a rename would displace the cover again. Padded, so that git never finds the
    // end of the old text after the new.
    let file = open_for_repair(path)?;
    // If the host has saved once more, that file is judged in its turn.
    if file.metadata()?.ino() == judged.metadata()?.ino() {
        let mut padded = rest.clone();
        padded.resize(text.len().max(rest.len()), b'\n');
        file.write_all_at(&padded, 0)?;
        file.set_len(rest.len() as u64)?;
    }
    Ok(Some(format!(
        "{} was saved on the host and then changed again, perhaps by this run. Since git would obey \
         it, this is taken out: {what}. The doubtful version is {}",
        path.display(),
        place.display()
    )))
}

fn read_whole(file: &File) -> io::Result<Vec<u8>> {
    // A loop can have appended a lot.
    const MOST: u64 = 64 * MAX_TEXT_BYTES;
    let mut text = Vec::new();
    match file.take(MOST).read_to_end(&mut text)? as u64 {
        MOST => Err(io::ErrorKind::FileTooLarge.into()),
        _ => Ok(text),
    }
}

fn open_for_repair(path: &Path) -> io::Result<File> {
    let file = open_no_follow(rustix::fs::CWD, path, OFlags::RDWR)?;
    // Through another name, it could be any of the user's files.
    match file.metadata()?.nlink() {
        1 => Ok(file),
        _ => Err(io::Error::other("it has another hard link")),
    }
}
