//! What a person would see on a job's terminal. It is kept in a file, where any process finds it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use cordon_policy::redact::{Redactor, StreamRedactor};
use cordon_sandbox::plan::TERMINAL_SIZE;

use crate::api::Run;

/// How often it is stored while output goes on.
pub const FRAME: Duration = Duration::from_millis(100);
const FILE_NAME: &str = "screen";
/// In that file, it comes before each highlighted text. No screen holds one.
const SEPARATOR: &str = "\x0c";
const MAX_HIGHLIGHTS: usize = 20;

pub struct Screen {
    emulator: vt100::Parser<Replies>,
    redactor: Arc<Redactor>,
    /// Before the emulator, since a secret that has partly scrolled away would not be recognised.
    pending: StreamRedactor,
    folder: PathBuf,
    stored: Option<String>,
}

/// What the terminal has to say to the program. Some draw nothing until they have an answer.
#[derive(Default)]
struct Replies(String);

impl Screen {
    pub fn new(folder: PathBuf, redactor: Arc<Redactor>) -> Self {
        let [rows, columns] = TERMINAL_SIZE;
        Self {
            emulator: vt100::Parser::new_with_callbacks(rows, columns, 0, Replies::default()),
            redactor,
            pending: StreamRedactor::default(),
            folder,
            stored: None,
        }
    }

    pub fn draw(&mut self, bytes: &[u8]) {
        self.emulator
            .process(&self.pending.push(&self.redactor, bytes));
    }

    pub fn pause(&mut self) {
        self.emulator.process(&self.pending.pause(&self.redactor));
    }

    pub fn now(&self) -> &vt100::Screen {
        self.emulator.screen()
    }

    pub fn resize(&mut self, [rows, columns]: [std::num::NonZeroU16; 2]) {
        self.emulator.screen_mut().set_size(rows, columns);
    }

    pub fn take_replies(&mut self) -> String {
        std::mem::take(&mut self.emulator.callbacks_mut().0)
    }

    /// Whether a program has switched to a screen of its own, as editors and pagers do.
    pub fn is_alternate(&self) -> bool {
        self.emulator.screen().alternate_screen()
    }

    /// Its text, and the parts of it that stand out.
    pub fn read(&self) -> (String, Vec<String>) {
        // Again, for a secret that had colours in it.
        let text = self.redactor.text(&self.now().contents()).into_owned();
        // A part of a secret would not be recognised by itself.
        let marked = highlighted(self.now())
            .into_iter()
            .filter(|(_, part)| text.contains(part));
        let marked = marked.map(|(row, part)| format!("row {}: {part}", row + 1));
        let (row, column) = self.now().cursor_position();
        let cursor = format!("cursor: row {}, column {}", row + 1, column + 1);
        let cursor = Some(cursor).filter(|_| !self.now().hide_cursor());
        let marked = marked.take(MAX_HIGHLIGHTS).chain(cursor).collect();
        (text, marked)
    }

    pub fn store(&mut self, is_wanted: bool) -> io::Result<()> {
        let text = is_wanted.then(|| {
            let (text, highlighted) = self.read();
            [vec![text], highlighted].concat().join(SEPARATOR)
        });
        if text == self.stored {
            return Ok(());
        }
        let file = self.folder.join(FILE_NAME);
        self.stored = text;
        let Some(text) = &self.stored else {
            return fs::remove_file(file);
        };
        let draft = file.with_extension("new");
        fs::create_dir_all(&self.folder)?;
        fs::write(&draft, text)?;
        fs::rename(draft, file)
    }

    /// `folder` is the job's.
    pub fn stored(folder: &Path) -> Option<String> {
        fs::read_to_string(folder.join(FILE_NAME)).ok()
    }

    pub fn show_in(run: &mut Run, folder: &Path) {
        let stored = Self::stored(folder);
        let mut parts = stored
            .iter()
            .flat_map(|it| it.split(SEPARATOR))
            .map(String::from);
        run.screen = parts.next();
        run.highlighted = parts.collect();
    }
}

/// What may mark a menu's choice, each with its row: a background, or else a colour or a weight.
fn highlighted(screen: &vt100::Screen) -> Vec<(u16, String)> {
    let mut marked = unusual(screen, |cell| cell.bgcolor());
    let mut by_letters = unusual(screen, |cell| {
        (cell.fgcolor(), cell.bold(), cell.dim(), cell.underline())
    });
    by_letters.retain(|(row, _)| marked.iter().all(|(other, _)| other != row));
    // Many colours are a syntax's, and mark nothing.
    if marked.len() + by_letters.len() <= MAX_HIGHLIGHTS {
        marked.extend(by_letters);
    }
    marked.sort_by_key(|(row, _)| *row);
    marked
}

/// The texts whose `look` is not that of most text.
fn unusual<Look: Copy + PartialEq>(
    screen: &vt100::Screen,
    look: fn(&vt100::Cell) -> Look,
) -> Vec<(u16, String)> {
    let (rows, columns) = screen.size();
    let cells =
        |row| Vec::from_iter((0..columns.get()).filter_map(|column| screen.cell(row, column)));
    let rows = Vec::from_iter((0..rows.get()).map(cells));
    let look = |cell: &vt100::Cell| (cell.inverse(), look(cell));
    let stretches = rows.iter().zip(0..).flat_map(|(cells, row)| {
        let stretches = cells.chunk_by(|one, next| look(one) == look(next));
        stretches.map(move |cells| {
            let cells_with_text = cells.iter().filter(|cell| !cell.is_wide_continuation());
            let text = cells_with_text.map(|cell| {
                if cell.has_contents() {
                    cell.contents()
                } else {
                    " "
                }
            });
            (
                row,
                look(cells[0]),
                String::from_iter(text).trim().to_owned(),
            )
        })
    });
    let stretches = Vec::from_iter(stretches.filter(|(.., text)| !text.is_empty()));
    let mut lengths = Vec::new();
    for (_, look, text) in &stretches {
        match lengths.iter().position(|(known, _)| known == look) {
            Some(known) => lengths[known].1 += text.len(),
            None => lengths.push((*look, text.len())),
        }
    }
    // Reverse video stands out, however much of it there is.
    let plain = lengths
        .into_iter()
        .filter(|((is_inverse, _), _)| !is_inverse);
    let usual = plain
        .max_by_key(|(_, length)| *length)
        .map(|(look, _)| look);
    let others = stretches
        .into_iter()
        .filter(|(_, look, _)| Some(*look) != usual);
    others.map(|(row, _, text)| (row, text)).collect()
}

impl vt100::Callbacks for Replies {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        numbers: &[&[u16]],
        action: char,
    ) {
        let (row, column) = screen.cursor_position();
        match (prefix, numbers, action) {
            (None, [[6]], 'n') => self.0 += &format!("\x1b[{};{}R", row + 1, column + 1),
            // Asked what it is, it says: a VT100.
            (None, _, 'c') => self.0 += "\x1b[?1;2c",
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_is_found_by_whatever_marks_it() {
        let marked = |text: &str| {
            let mut screen = Screen::new("unused".into(), Arc::new(Redactor::new([])));
            screen.draw(format!("\x1b[?25l{text}").as_bytes());
            screen.pause();
            screen.read().1
        };
        for style in ["7", "44", "36", "1", "4"] {
            let menu = format!("Open it\r\n\x1b[{style}mSave\x1b[m\r\nQuit");
            assert_eq!(marked(&menu), ["row 2: Save"], "{style}");
        }
        let titled = "\x1b[7mTitle\x1b[m\r\n\x1b[2mOpen it\x1b[m\r\nSave";
        assert_eq!(marked(titled), ["row 1: Title", "row 3: Save"]);
        assert!(marked(&"plain \x1b[31mif\x1b[m\r\n".repeat(30)).is_empty());
        assert_eq!(marked("one\r\ntw\x1b[?25h"), ["cursor: row 2, column 3"]);
    }
}
