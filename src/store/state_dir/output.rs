//! A job's output, in files that another process can read while they grow.
//!
//! A stream is a row of segments, each named for the offset at which it starts. The first holds
//! half the limit and stays. Of the later ones, a quarter each, only the last two stay.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::api::Stream;

/// What a job writes as it goes.
#[derive(Clone, Copy)]
pub enum Log {
    Output(Stream),
    /// An agent's, one JSON object a line.
    Steps,
}

pub struct OutputWriter {
    folder: PathBuf,
    log: Log,
    limit: u64,
    written: u64,
    /// The open segment, and the offset at which it is full. A silent stream makes no file.
    current: Option<(File, u64)>,
    tail: VecDeque<PathBuf>,
}

impl OutputWriter {
    pub fn new(folder: PathBuf, log: Log, limit: u64) -> Self {
        Self {
            folder,
            log,
            limit,
            written: 0,
            current: None,
            tail: VecDeque::new(),
        }
    }

    pub fn size(&self) -> u64 {
        self.written
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (mut file, end) = match self.current.take() {
                Some((file, end)) if end > self.written => (file, end),
                _ => self.next_segment()?,
            };
            let (now, later) = bytes.split_at(bytes.len().min((end - self.written) as usize));
            file.write_all(now)?;
            self.written += now.len() as u64;
            self.current = Some((file, end));
            bytes = later;
        }
        Ok(())
    }

    fn next_segment(&mut self) -> io::Result<(File, u64)> {
        let path = self
            .folder
            .join(format!("{}{}", prefix(self.log), self.written));
        let share = if self.written == 0 {
            fs::create_dir_all(&self.folder)?;
            self.limit.div_ceil(2)
        } else {
            self.tail.push_back(path.clone());
            self.limit.div_ceil(4)
        };
        let file = File::create(path)?;
        if self.tail.len() > 2 {
            self.tail.pop_front().map(fs::remove_file).transpose()?;
        }
        Ok((file, self.written + share))
    }
}

/// The segments that existed when it was opened.
pub struct OutputReader(Vec<Segment>);

struct Segment {
    file: File,
    start: u64,
    end: u64,
}

impl OutputReader {
    pub fn open(folder: &Path, log: Log) -> io::Result<Self> {
        let mut segments = Vec::new();
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self(segments)),
            other => other?,
        };
        for entry in entries.collect::<io::Result<Vec<_>>>()? {
            let name = entry.file_name();
            let Some(start) = name
                .to_str()
                .and_then(|name| name.strip_prefix(prefix(log))?.parse().ok())
            else {
                continue;
            };
            match File::open(entry.path()) {
                Ok(file) => segments.push(Segment {
                    start,
                    end: start + file.metadata()?.len(),
                    file,
                }),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {} // The writer has just dropped it.
                Err(error) => return Err(error),
            }
        }
        segments.sort_by_key(|segment| segment.start);
        Ok(Self(segments))
    }

    pub fn size(&self) -> u64 {
        self.0.last().map_or(0, |segment| segment.end)
    }

    /// Reads up to `most` adjoining bytes, from `offset` or the first kept byte after it. Returns
    /// where they start.
    pub fn read(&self, offset: u64, most: usize) -> io::Result<(u64, Vec<u8>)> {
        let mut segments = self
            .0
            .iter()
            .filter(|segment| segment.end > offset)
            .peekable();
        let start = segments
            .peek()
            .map_or(offset, |first| first.start.max(offset));
        let mut bytes = Vec::new();
        for Segment {
            file,
            start: segment_start,
            end,
        } in segments
        {
            let mut file = file;
            let position = start + bytes.len() as u64;
            let Some(inside) = position.checked_sub(*segment_start) else {
                break;
            };
            file.seek(SeekFrom::Start(inside))?;
            file.take((end - position).min((most - bytes.len()) as u64))
                .read_to_end(&mut bytes)?;
        }
        Ok((start, bytes))
    }
}

fn prefix(log: Log) -> &'static str {
    match log {
        Log::Output(Stream::Stdout) => "stdout.",
        Log::Output(Stream::Stderr) => "stderr.",
        Log::Steps => "steps.",
    }
}
