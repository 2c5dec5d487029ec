//! Reading a page of lines, in constant memory whatever the size of the file.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use rustix::fs::OFlags;

use super::{open, require_regular};
use crate::redact::MARGIN_BYTES;
use crate::wire::files::{Page, Part, Reading};
use crate::wire::{ByteSize, Code, Context, Result};

pub const PAGE_BYTES: usize = 256 << 10;
/// In base64 this stays below the 1 MiB that the Python SDK takes in one event.
const IMAGE_BYTES: u64 = 720 << 10;
const EDITABLE_BYTES: u64 = 64 << 20;
/// Lines are counted only where that takes a moment.
const COUNTED_BYTES: u64 = 256 << 20;

/// A regular file, as it is or as text.
struct Content {
    file: File,
    size: u64,
    as_text: bool,
}

pub fn page(path: &Path, reading: Reading) -> Result<Page> {
    let name = path.display();
    let step = format_args!("read {name}");
    let mut content = Content::open(path)?;
    if reading.as_text {
        content = content.into_text().cannot(step)?;
    }
    let room = reading.max_bytes.clamp(char::MAX.len_utf8(), PAGE_BYTES);
    let magic = content.read_at(0, 8).cannot(step)?;
    let page = match (reading.part, image_type(&magic)) {
        (Part::Bytes { offset }, _) => bytes(&content, offset, room),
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

fn bytes(content: &Content, offset: u64, room: usize) -> io::Result<Page> {
    let start = offset.min(content.size);
    let (window, before) = window_at(content, start)?;
    let length = fitting(&window[before..], room);
    let end = start + length as u64;
    Ok(Page {
        window,
        lines: before..before + length,
        returned_lines: 0,
        total_lines: None,
        size: content.size,
        end,
        truncated: end < content.size,
        line_cut: false,
        image: None,
    })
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
    let size = content.size;
    let (_, start) = skip_lines(content, offset)?;
    let (window, before) = window_at(content, start)?;
    let rest = &window[before..];

    let room = fitting(rest, room);
    let mut length = 0;
    let mut returned_lines = 0;
    for line in rest
        .split_inclusive(|&byte| byte == b'\n')
        .take(limit as usize)
    {
        if length + line.len() > room {
            break;
        }
        length += line.len();
        returned_lines += 1;
    }
    let line_cut = returned_lines == 0 && room > 0;
    if line_cut {
        // One line fills the page. Its start is better than nothing, and the caller can move on.
        length = room;
        returned_lines = 1;
    }
    Ok(Page {
        truncated: length < rest.len(),
        line_cut,
        lines: before..before + length,
        size,
        end: start + length as u64,
        window,
        returned_lines,
        total_lines: if size <= COUNTED_BYTES {
            Some(skip_lines(content, u64::MAX)?.0)
        } else {
            None
        },
        image: None,
    })
}

/// A page from `start` on, with its margins, and the length of the first margin.
fn window_at(content: &Content, start: u64) -> io::Result<(Vec<u8>, usize)> {
    let before = start.min(MARGIN_BYTES as u64);
    let window = content.read_at(start - before, before + (PAGE_BYTES + MARGIN_BYTES) as u64)?;
    let before = window.len().min(before as usize);
    Ok((window, before))
}

/// How much of `bytes` fits in a page of `room` bytes without splitting a UTF-8 character.
///
/// JSON spells a control character with six bytes, and clients limit the size of a message, so
/// a page of them ends sooner.
pub fn fitting(bytes: &[u8], room: usize) -> usize {
    let mut spent = 0;
    let affordable = |byte: &&u8| {
        spent += if **byte < b' ' && !b"\t\n\r".contains(byte) {
            6
        } else {
            1
        };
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

/// Passes over at most `count` lines. Returns how many there were, and their bytes.
fn skip_lines(content: &Content, count: u64) -> io::Result<(u64, u64)> {
    let mut reader = BufReader::with_capacity(64 << 10, content.reader_at(0)?);
    let mut lines = 0;
    let mut bytes = 0;
    while lines < count {
        match reader.skip_until(b'\n')? {
            0 => break,
            length => (lines, bytes) = (lines + 1, bytes + length as u64),
        }
    }
    Ok((lines, bytes))
}

impl Content {
    fn open(path: &Path) -> Result<Self> {
        let file = open(path, OFlags::RDONLY).cannot(format_args!("read {}", path.display()))?;
        Ok(Self {
            size: require_regular(&file, path)?.len(),
            file,
            as_text: false,
        })
    }

    fn into_text(mut self) -> io::Result<Self> {
        self.as_text = true;
        let size = io::copy(&mut self.reader_at(0)?, &mut io::sink())?;
        Ok(Self { size, ..self })
    }

    fn reader_at(&self, position: u64) -> io::Result<Box<dyn Read + '_>> {
        let mut file = &self.file;
        if !self.as_text {
            file.seek(SeekFrom::Start(position))?;
            return Ok(Box::new(file));
        }
        file.rewind()?;
        let mut text = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(file);
        io::copy(&mut text.by_ref().take(position), &mut io::sink())?;
        Ok(Box::new(text))
    }

    fn read_at(&self, position: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader_at(position)?
            .take(most)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
