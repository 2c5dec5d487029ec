//! Reading a page of lines, in constant memory whatever the size of the file.

use std::fs::File;
use std::io;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use bstr::ByteSlice;
use cordon_policy::redact::MARGIN_BYTES;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use rustix::fs::OFlags;

use super::{encoding, open, require_regular};
use crate::api::files::{Page, Part, Reading};
use crate::api::{ByteSize, Code, Context, Result};

pub const PAGE_BYTES: usize = 256 << 10;
/// In base64 this stays below the 1 MiB that the Python SDK takes in one event.
const IMAGE_BYTES: u64 = 720 << 10;
const EDITABLE_BYTES: u64 = 64 << 20;
/// Lines are counted only where that takes a moment.
const COUNTED_BYTES: u64 = 256 << 20;

const CHUNK_BYTES: u64 = 64 << 10;

/// A regular file.
struct Content {
    file: File,
    size: u64,
    /// What its pages are decoded from, unless they are wanted as they are.
    encoding: Option<&'static Encoding>,
    /// The length of a byte-order mark that is left out.
    mark: u64,
}

pub fn page(path: &Path, reading: Reading) -> Result<Page> {
    let name = path.display();
    let step = format_args!("read {name}");
    let mut content = Content::open(path)?;
    let room = reading.max_bytes.clamp(char::MAX.len_utf8(), PAGE_BYTES);
    let magic = content.read_at(0, 8).cannot(step)?;
    if reading.as_text {
        content.encoding = Some(encoding::by_mark(&magic));
        content.mark = Encoding::for_bom(&magic).map_or(0, |(_, length)| length as u64);
    }
    let page = match (
        reading.part,
        image_type(&magic).filter(|_| !reading.as_text),
    ) {
        (Part::Bytes { offset }, _) => content.page(offset, room, None),
        (Part::Lines { offset, limit }, None) => lines(&content, offset, limit, room),
        (_, Some(media_type)) if content.size <= IMAGE_BYTES => image(&content, media_type),
        (_, Some(_)) => {
            let limit = ByteSize(IMAGE_BYTES);
            let error =
                Code::TooLarge.because(format_args!("{name} is an image of more than {limit}"));
            return Err(error.fix("scale a copy down with exec"));
        }
    };
    page.cannot(step)
}

pub fn send(path: &Path, mut data: impl Write) -> Result<()> {
    let mut file = BufReader::with_capacity(PAGE_BYTES, Content::open(path)?.file);
    io::copy(&mut file, &mut data)
        .map(drop)
        .cannot(format_args!("send {}", path.display()))
}

pub fn whole(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let content = Content::open(path)?;
    if content.size > EDITABLE_BYTES {
        let limit = ByteSize(EDITABLE_BYTES);
        return Err(Code::TooLarge
            .because(format_args!("{name} is larger than {limit}"))
            .fix("change it with exec"));
    }
    content
        .read_at(0, u64::MAX)
        .cannot(format_args!("read {name}"))
}

pub fn tail(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let most = (PAGE_BYTES + MARGIN_BYTES) as u64;
    let content = Content::open(path)?;
    content
        .read_at(content.size.saturating_sub(most), most)
        .cannot(format_args!("read {name}"))
}

fn image_type(magic: &[u8]) -> Option<&'static str> {
    match magic {
        b"\x89PNG\r\n\x1a\n" => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        _ => None,
    }
}

fn image(content: &Content, media_type: &str) -> io::Result<Page> {
    let window = content.read_at(0, IMAGE_BYTES)?;
    Ok(Page {
        lines: 0..window.len(),
        size: window.len() as u64,
        end: window.len() as u64,
        window,
        returned_lines: 0,
        total_lines: None,
        truncated: false,
        line_cut: false,
        image: Some(media_type.to_owned()),
    })
}

fn lines(content: &Content, offset: u64, limit: u64, room: usize) -> io::Result<Page> {
    let (_, start) = content.skip_lines(offset)?;
    let is_counted = content.size <= COUNTED_BYTES;
    let total = is_counted
        .then(|| content.skip_lines(u64::MAX))
        .transpose()?;
    Ok(Page {
        total_lines: total.map(|(lines, _)| lines),
        ..content.page(start, room, Some(limit))?
    })
}

/// How much of `bytes` fits in a page of `room` bytes without splitting a UTF-8 character.
///
/// JSON spells a control character with six bytes, and clients limit the size of a message, so
/// a page of them ends sooner.
pub fn fitting(bytes: &[u8], room: usize) -> usize {
    let mut spent = 0;
    let affordable = |byte: &&u8| {
        let is_control = **byte < b' ' && !b"\t\n\r".contains(byte);
        spent += if is_control { 6 } else { 1 };
        spent <= PAGE_BYTES
    };
    let length = bytes.iter().take(room).take_while(affordable).count();
    match str::from_utf8(&bytes[..length]) {
        Err(cut) if cut.error_len().is_none() && length < bytes.len() && cut.valid_up_to() > 0 => {
            cut.valid_up_to()
        }
        _ => length,
    }
}

impl Content {
    fn open(path: &Path) -> Result<Self> {
        let file = open(path, OFlags::RDONLY).cannot(format_args!("read {}", path.display()))?;
        Ok(Self {
            size: require_regular(&file, path)?.len(),
            file,
            encoding: None,
            mark: 0,
        })
    }

    /// What fits in `room` from `start` on. With `most_lines`, it ends where a line does.
    fn page(&self, start: u64, room: usize, most_lines: Option<u64>) -> io::Result<Page> {
        let unit = self.newline().len();
        let start = start.max(self.mark).min(self.size);
        let start = start - start % unit as u64;
        let margin = start.min((MARGIN_BYTES * unit) as u64);
        let after = ((PAGE_BYTES + MARGIN_BYTES) * unit) as u64;
        let window = self.read_at(start - margin, margin + after)?;
        let (before, rest) = window.split_at(window.len().min(margin as usize));

        let mut length = self.fitting(rest, room);
        let mut returned_lines = 0;
        let mut line_cut = false;
        if let Some(most) = most_lines.filter(|_| length > 0) {
            let mut ends: Vec<_> = self.line_ends(&rest[..length]).collect();
            ends.extend((length == rest.len()).then_some(length));
            ends.dedup();
            ends.truncate(most as usize);
            // If one line fills the page, its start is better than nothing.
            line_cut = ends.is_empty();
            returned_lines = ends.len().max(1) as u64;
            length = ends.pop().unwrap_or(length);
        }
        let (shown, after) = rest.split_at(length);
        let parts = [before, shown, after].map(|part| match self.encoding {
            Some(encoding) => encoding
                .decode_without_bom_handling(part)
                .0
                .as_bytes()
                .to_vec(),
            None => part.to_vec(),
        });
        Ok(Page {
            lines: parts[0].len()..parts[0].len() + parts[1].len(),
            window: parts.concat(),
            returned_lines,
            total_lines: None,
            size: self.size,
            end: start + length as u64,
            truncated: !after.is_empty(),
            line_cut,
            image: None,
        })
    }

    /// How many of the file's `bytes` make a page of `room` bytes.
    fn fitting(&self, bytes: &[u8], room: usize) -> usize {
        let Some(encoding) = self.encoding else {
            return fitting(bytes, room);
        };
        let (text, _) = encoding.decode_without_bom_handling(bytes);
        let shown = &text[..fitting(text.as_bytes(), room)];
        if encoding == UTF_8 {
            // Both take the same bytes for one U+FFFD.
            let characters = bytes.char_indices().take(shown.chars().count());
            characters.last().map_or(0, |(_, end, _)| end)
        } else if shown.len() == text.len() {
            bytes.len()
        } else {
            2 * shown.encode_utf16().count()
        }
    }

    fn newline(&self) -> &'static [u8] {
        match self.encoding {
            Some(encoding) if encoding == UTF_16LE => b"\n\0",
            Some(encoding) if encoding == UTF_16BE => b"\0\n",
            _ => b"\n",
        }
    }

    /// The offset after each newline in `bytes`, which start with a whole character.
    fn line_ends(&self, bytes: &[u8]) -> impl Iterator<Item = usize> {
        let newline = self.newline();
        memchr::memmem::find_iter(bytes, newline)
            .filter(|start| start % newline.len() == 0)
            .map(|start| start + newline.len())
    }

    /// Passes over at most `count` lines. Returns how many there were, and where the next begins.
    fn skip_lines(&self, count: u64) -> io::Result<(u64, u64)> {
        let mut lines = 0;
        let mut next = self.mark;
        let mut position = self.mark;
        while lines < count {
            let chunk = self.read_at(position, CHUNK_BYTES)?;
            if chunk.is_empty() {
                return Ok((lines + u64::from(next < position), position));
            }
            for end in self.line_ends(&chunk).take((count - lines) as usize) {
                lines += 1;
                next = position + end as u64;
            }
            position += chunk.len() as u64;
        }
        Ok((lines, next))
    }

    fn read_at(&self, position: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(position))?;
        let mut bytes = Vec::with_capacity(most.min(self.size) as usize);
        file.take(most).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
