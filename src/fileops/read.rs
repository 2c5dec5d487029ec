//! Reading a page of lines, in constant memory whatever the size of the file.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use rustix::fs::OFlags;

use super::{open, require_regular};
use crate::redact::MARGIN_BYTES;
use crate::wire::files::Page;
use crate::wire::{ByteSize, Code, Context, Result};

pub const PAGE_BYTES: usize = 256 << 10;
/// In base64 this stays below the 1 MiB that the Python SDK takes in one event.
const IMAGE_BYTES: u64 = 720 << 10;
const EDITABLE_BYTES: u64 = 64 << 20;
/// Lines are counted only where that takes a moment.
const COUNTED_BYTES: u64 = 256 << 20;

pub fn page(path: &Path, offset: u64, limit: u64) -> Result<Page> {
    let name = path.display();
    let file = open(path, OFlags::RDONLY).cannot(format_args!("read {name}"))?;
    let size = require_regular(&file, path)?.len();
    let magic = read_at(&file, 0, 8).cannot(format_args!("read {name}"))?;
    let page = match image_type(&magic) {
        Some(_) if size > IMAGE_BYTES => {
            let limit = ByteSize(IMAGE_BYTES);
            let error =
                Code::TooLarge.because(format_args!("{name} is an image of more than {limit}"));
            return Err(error.fix("scale a copy down with exec"));
        }
        Some(media_type) => image(&file, media_type),
        None => lines(&file, size, offset, limit),
    };
    page.cannot(format_args!("read {name}"))
}

pub fn bytes(path: &Path, offset: u64) -> Result<Page> {
    let name = path.display();
    let file = open(path, OFlags::RDONLY).cannot(format_args!("read {name}"))?;
    let size = require_regular(&file, path)?.len();
    let (window, before) =
        window_at(&file, offset.min(size)).cannot(format_args!("read {name}"))?;
    let length = fitting(&window[before..], PAGE_BYTES);
    let lines = before..before + length;
    let end = offset.min(size) + length as u64;
    Ok(Page {
        window,
        lines,
        returned_lines: 0,
        total_lines: None,
        size,
        end,
        truncated: end < size,
        line_cut: false,
        image: None,
    })
}

pub fn whole(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let file = open(path, OFlags::RDONLY).cannot(format_args!("read {name}"))?;
    if require_regular(&file, path)?.len() > EDITABLE_BYTES {
        let limit = ByteSize(EDITABLE_BYTES);
        return Err(Code::TooLarge
            .because(format_args!("{name} is larger than {limit}"))
            .fix("change it with exec"));
    }
    read_at(&file, 0, u64::MAX).cannot(format_args!("read {name}"))
}

pub fn tail(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let most = (PAGE_BYTES + MARGIN_BYTES) as u64;
    let file = open(path, OFlags::RDONLY).cannot(format_args!("read {name}"))?;
    read_at(
        &file,
        require_regular(&file, path)?.len().saturating_sub(most),
        most,
    )
    .cannot(format_args!("read {name}"))
}

fn image_type(magic: &[u8]) -> Option<&'static str> {
    match magic {
        b"\x89PNG\r\n\x1a\n" => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        _ => None,
    }
}

fn image(file: &File, media_type: &str) -> io::Result<Page> {
    let window = read_at(file, 0, IMAGE_BYTES)?;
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

fn lines(file: &File, size: u64, offset: u64, limit: u64) -> io::Result<Page> {
    let (_, start) = skip_lines(file, offset)?;
    let (window, before) = window_at(file, start)?;
    let rest = &window[before..];

    let room = fitting(rest, PAGE_BYTES);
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
            Some(skip_lines(file, u64::MAX)?.0)
        } else {
            None
        },
        image: None,
    })
}

/// A page from `start` on, with its margins, and the length of the first margin.
fn window_at(file: &File, start: u64) -> io::Result<(Vec<u8>, usize)> {
    let before = start.min(MARGIN_BYTES as u64);
    let window = read_at(
        file,
        start - before,
        before + (PAGE_BYTES + MARGIN_BYTES) as u64,
    )?;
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
fn skip_lines(mut file: &File, count: u64) -> io::Result<(u64, u64)> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(64 << 10, file);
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

fn read_at(mut file: &File, position: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(io::SeekFrom::Start(position))?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}
