//! What a person would see on a job's terminal. It is kept in a file, where any process finds it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use cordon_policy::redact::{Redactor, StreamRedactor};
use cordon_sandbox::plan::TERMINAL_SIZE;

/// How often it is stored while output goes on.
pub const FRAME: Duration = Duration::from_millis(100);
const FILE_NAME: &str = "screen";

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

    pub fn store(&mut self, is_wanted: bool) -> io::Result<()> {
        // Again, for a secret that had colours in it.
        let text = is_wanted.then(|| {
            self.redactor
                .text(&self.emulator.screen().contents())
                .into_owned()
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
