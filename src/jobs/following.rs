//! Following a job's output as it is stored, so that it works for another process's job too.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::ByteSlice;

use super::screen::{FRAME, Screen};
use crate::api::{Cursor, Run, State, Step, Stream};
use crate::blocking::unblock;
use crate::run::Excerpt;
use crate::store::{Log, OutputReader};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A program that has written nothing for this long has probably answered.
const QUIET: Duration = Duration::from_millis(500);
/// One that asks a question on a line of its own looks just like one that is at work.
const LONG_QUIET: Duration = Duration::from_secs(3);
/// How much of an agent's stored steps a result has at most.
const STEPS_BYTES: u64 = 6000;
const SCANNED_BYTES: usize = 1 << 20;

/// What ends a wait before the job ends.
#[derive(Clone)]
pub enum Awaited {
    End,
    /// The echo of `typed` does not count.
    Text {
        wanted: String,
        typed: String,
    },
    Quiet,
    /// Quiet with a line begun or a screen drawn, or else for longer.
    Prompt,
}

struct Follower {
    folder: PathBuf,
    awaited: Awaited,
    since: Cursor,
    /// How far each stream has been searched.
    searched: Cursor,
    /// The sizes and the screen at the last look, and since when they have been so.
    seen: (Cursor, Option<String>),
    changed: Instant,
    /// What the screen showed before the input, which is no answer to it.
    old_screen: Option<String>,
}

/// Returns when the output after `since` has what is `awaited`. `folder` is the job's.
pub async fn follow(
    folder: PathBuf,
    awaited: Awaited,
    since: Cursor,
    old_screen: Option<String>,
) -> io::Result<()> {
    if matches!(awaited, Awaited::End) {
        return std::future::pending().await;
    }
    let mut follower = Follower {
        folder,
        awaited,
        since,
        searched: since,
        seen: (since, None),
        changed: Instant::now(),
        old_screen,
    };
    loop {
        let has_come;
        (has_come, follower) = unblock(|| (follower.look(), follower)).await;
        if has_come? {
            let is_typed =
                matches!(&follower.awaited, Awaited::Text { typed, .. } if !typed.is_empty());
            if is_typed || follower.seen.1.is_some() {
                // The screen lags behind the output.
                tokio::time::sleep(FRAME + POLL_INTERVAL).await;
            }
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

impl Follower {
    fn look(&mut self) -> io::Result<bool> {
        let [stdout, stderr] = open_both(&self.folder)?;
        let sizes = Cursor {
            stdout: stdout.size(),
            stderr: stderr.size(),
            steps: 0,
        };
        let now = (sizes, Screen::stored(&self.folder));
        if now != self.seen {
            self.seen = now;
            self.changed = Instant::now();
        }
        let is_quiet = self.changed.elapsed() >= QUIET;
        let screen = &self.seen.1;
        Ok(match &self.awaited {
            Awaited::End => false,
            Awaited::Quiet => is_quiet,
            Awaited::Prompt => {
                let (_, last) = stdout.read(sizes.stdout.saturating_sub(1), 1)?;
                let looks_like_one = screen.is_some() || !matches!(last[..], [] | [b'\n']);
                (is_quiet && looks_like_one) || self.changed.elapsed() >= LONG_QUIET
            }
            Awaited::Text { wanted, typed } => {
                let times_on = |screen: &Option<String>| {
                    screen
                        .as_ref()
                        .map_or(0, |text| text.matches(wanted).count())
                };
                if typed.contains(wanted) {
                    let (_, start) = stdout.read(self.since.stdout, SCANNED_BYTES)?;
                    if without_echo(&start, typed).contains_str(wanted) {
                        return Ok(true);
                    }
                    self.searched.stdout = self
                        .searched
                        .stdout
                        .max(self.since.stdout + start.len() as u64);
                }
                times_on(screen) > times_on(&self.old_screen) + typed.matches(wanted).count()
                    || search(&stdout, &mut self.searched.stdout, wanted)?
                    || search(&stderr, &mut self.searched.stderr, wanted)?
            }
        })
    }
}

/// Each typed line comes back once, after the program's prompt.
fn without_echo(mut output: &[u8], typed: &str) -> Vec<u8> {
    let mut rest = Vec::new();
    for line in typed
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
    {
        if let Some((before, after)) = output.split_once_str(line) {
            rest.extend(before);
            output = after;
        }
    }
    [&rest, output].concat()
}

/// Searches from `offset` to the end, and leaves it where the next search must begin.
fn search(stored: &OutputReader, offset: &mut u64, wanted: &str) -> io::Result<bool> {
    let mut end = *offset;
    while end < stored.size() {
        let (start, bytes) = stored.read(*offset, SCANNED_BYTES + wanted.len())?;
        if bytes.contains_str(wanted) {
            return Ok(true);
        }
        let is_stuck = start + bytes.len() as u64 <= end;
        end = start + bytes.len() as u64;
        // The text may lie across two reads, but not across a part that has been dropped.
        *offset = if is_stuck {
            end
        } else {
            end.saturating_sub(wanted.len() as u64).max(start)
        };
        if bytes.is_empty() {
            break;
        }
    }
    Ok(false)
}

/// Where a job's output ends now. Of a running job, a character that is still incomplete is left
/// out.
pub fn end_of(folder: &Path, state: State) -> io::Result<Cursor> {
    let [stdout, stderr] = open_both(folder)?.map(|stored| {
        let (_, last) = stored.read(stored.size().saturating_sub(3), 3)?;
        let is_begun =
            |bytes: &&[u8]| str::from_utf8(bytes).is_err_and(|error| error.error_len().is_none());
        let begun = last
            .utf8_chunks()
            .last()
            .map(|chunk| chunk.invalid())
            .filter(is_begun);
        io::Result::Ok(
            stored.size()
                - begun
                    .filter(|_| state == State::Running)
                    .map_or(0, <[u8]>::len) as u64,
        )
    });
    Ok(Cursor {
        stdout: stdout?,
        stderr: stderr?,
        steps: OutputReader::open(folder, Log::Steps)?.size(),
    })
}

/// Puts what has been stored after `since` into `run`.
pub fn fill(run: &mut Run, folder: &Path, since: Cursor) -> io::Result<()> {
    let end = end_of(folder, run.state)?;
    let [stdout, stderr] = open_both(folder)?;
    Excerpt::fill(
        run,
        &Excerpt::of_stored(&stdout, since.stdout, end.stdout)?,
        &Excerpt::of_stored(&stderr, since.stderr, end.stderr)?,
    );
    if let Some(agent) = &mut run.agent {
        agent.steps = latest_steps(folder, since.steps, end.steps)?;
    }
    run.cursor = Some(end);
    Screen::show_in(run, folder);
    Ok(())
}

fn latest_steps(folder: &Path, since: u64, end: u64) -> io::Result<Vec<Step>> {
    let start = since.max(end.saturating_sub(STEPS_BYTES));
    let (_, lines) =
        OutputReader::open(folder, Log::Steps)?.read(start, end.saturating_sub(start) as usize)?;
    // The first line may be cut.
    Ok(lines.lines().flat_map(serde_json::from_slice).collect())
}

fn open_both(folder: &Path) -> io::Result<[OutputReader; 2]> {
    let open = |stream| OutputReader::open(folder, Log::Output(stream));
    Ok([open(Stream::Stdout)?, open(Stream::Stderr)?])
}
