//! Writes a patch in git's format. It is always UTF-8: any other content goes as a binary patch.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use sha1::{Digest, Sha1};
use sha2::Sha256;
use similar::udiff::UnifiedHunkHeader;
use similar::{Algorithm, ChangeTag};

use crate::api::name::quoted;

const CONTEXT_LINES: usize = 3;
/// After this long the diff of one file is still right, but no longer the shortest.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Comparing lines takes many times their size in memory.
pub const MAX_TEXT_BYTES: usize = 16 << 20;
pub const LINK_MODE: u32 = 0o120000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A file or link on one side of a change.
pub struct Side<'a> {
    pub path: &'a Path,
    pub mode: u32,
    /// Or what to say in their place.
    pub bytes: Result<Vec<u8>, &'static str>,
}

pub struct Patch<W> {
    pub out: W,
    /// Git checks a binary patch against the objects' names, so they must be the repository's.
    pub uses_sha256: bool,
    /// What each path is to start with.
    pub top: PathBuf,
}

impl<W: Write> Patch<W> {
    /// If the two have different paths, that is a rename.
    pub fn file(&mut self, old: Option<&Side<'_>>, new: Option<&Side<'_>>) -> io::Result<()> {
        let Some((from, to)) = old
            .or(new)
            .zip(new.or(old))
            .map(|(old, new)| (old.path, new.path))
        else {
            return Ok(());
        };
        let (from, to) = (&self.top.join(from), &self.top.join(to));
        let mut header = match (old, new) {
            (Some(old), Some(new)) if (old.mode == LINK_MODE) != (new.mode == LINK_MODE) => {
                return self
                    .file(Some(old), None)
                    .and_then(|()| self.file(None, Some(new)));
            }
            (None, Some(new)) => format!("new file mode {:o}\n", new.mode),
            (Some(old), None) => format!("deleted file mode {:o}\n", old.mode),
            (Some(old), Some(new)) if old.mode != new.mode => {
                format!("old mode {:o}\nnew mode {:o}\n", old.mode, new.mode)
            }
            _ => String::new(),
        };
        let kept_mode = new
            .filter(|_| header.is_empty())
            .map(|side| format!(" {:o}", side.mode));
        let [before, after] =
            [old, new].map(|side| side.map_or(Ok(&[][..]), |side| side.bytes.as_deref()));
        let is_same = before.is_ok() && before == after;
        if from != to {
            header += if is_same {
                "similarity index 100%\n"
            } else {
                ""
            };
            header += &format!(
                "rename from {}\nrename to {}\n",
                label("", from),
                label("", to)
            );
        }
        if is_same && header.is_empty() {
            return Ok(());
        }
        let [a, b] = [label("a", from), label("b", to)];
        write!(self.out, "diff --git {a} {b}\n{header}")?;
        let a = old.map_or("/dev/null", |_| &a);
        let b = new.map_or("/dev/null", |_| &b);
        let (before, after) = match (before, after) {
            (Err(remark), _) | (_, Err(remark)) => {
                return writeln!(self.out, "Binary files {a} and {b} differ{remark}");
            }
            _ if is_same && old.is_some() && new.is_some() => return Ok(()),
            (Ok(before), Ok(after)) => (before, after),
        };

        let object_name = if self.uses_sha256 {
            object_name::<Sha256>
        } else {
            object_name::<Sha1>
        };
        let name = |side: Option<&Side<'_>>, bytes| match (object_name(bytes), side) {
            (name, Some(_)) => name,
            (name, None) => "0".repeat(name.len()),
        };
        let kept_mode = kept_mode.unwrap_or_default();
        writeln!(
            self.out,
            "index {}..{}{kept_mode}",
            name(old, before),
            name(new, after)
        )?;
        match (as_text(before), as_text(after)) {
            _ if is_same => Ok(()),
            (Some(before), Some(after)) => {
                writeln!(self.out, "--- {a}\n+++ {b}")?;
                self.hunks(before, after)
            }
            _ => self.literal(after),
        }
    }

    fn hunks(&mut self, before: &str, after: &str) -> io::Result<()> {
        // For git a lone carriage return ends no line.
        let [old, new] = [before, after].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        let edits = similar::capture_diff_slices_deadline(
            Algorithm::Myers,
            &old,
            &new,
            Some(Instant::now() + TIMEOUT),
        );
        for hunk in similar::group_diff_ops(edits, CONTEXT_LINES) {
            writeln!(self.out, "{}", UnifiedHunkHeader::new(&hunk))?;
            for change in hunk.iter().flat_map(|edit| edit.iter_changes(&old, &new)) {
                let (sign, line): (ChangeTag, &str) = (change.tag(), change.value());
                let ending = if line.ends_with('\n') {
                    ""
                } else {
                    "\n\\ No newline at end of file\n"
                };
                write!(self.out, "{sign}{line}{ending}")?;
            }
        }
        Ok(())
    }

    /// The new content, deflated, in lines of base 85 that each begin with a letter for their
    /// length.
    fn literal(&mut self, bytes: &[u8]) -> io::Result<()> {
        writeln!(self.out, "GIT binary patch\nliteral {}", bytes.len())?;
        let mut deflated = ZlibEncoder::new(bytes, Compression::fast());
        let mut chunk = Vec::new();
        while let length @ 1.. = (&mut deflated).take(52).read_to_end(&mut chunk)? {
            let mut line = vec![BASE85[9 + length]];
            chunk.resize(length.next_multiple_of(4), 0);
            for word in chunk.as_chunks().0.iter().copied().map(u32::from_be_bytes) {
                line.extend(
                    (0..5)
                        .rev()
                        .map(|place| BASE85[(word / 85_u32.pow(place) % 85) as usize]),
                );
            }
            line.push(b'\n');
            self.out.write_all(&line)?;
            chunk.clear();
        }
        writeln!(self.out)
    }
}

pub fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes)
        .ok()
        .filter(|text| text.len() <= MAX_TEXT_BYTES && !text.contains('\0'))
}

fn label(side: &str, path: &Path) -> String {
    let path = Path::new(side).join(path);
    let is_plain = |text: &&str| {
        text.bytes()
            .all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(&byte))
    };
    path.to_str()
        .filter(is_plain)
        .map_or_else(|| quoted(&path), String::from)
}

fn object_name<D: Digest>(bytes: &[u8]) -> String {
    hex::encode(
        D::new_with_prefix(format!("blob {}\0", bytes.len()))
            .chain_update(bytes)
            .finalize(),
    )
}
