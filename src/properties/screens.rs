//! What a program draws on its terminal.

use std::num::NonZeroU16;
use std::sync::Arc;

use cordon_policy::redact::Redactor;

use super::{SEPARATOR, spell};
use crate::jobs::Screen;

const SECRET: &str = "made-up-secret";
const WORDS: &[&str] = &[
    "\x1b[",
    "\x1b[",
    "\x1b[7m",
    "\x1b[m",
    "\x1b[?1049h",
    "\x1b[6n",
    "\x1b7",
    "\x1b8",
    "\x1bM",
    ";",
    "2",
    "65535",
    "H",
    "r",
    "@",
    "P",
    "L",
    "X",
    "\r\n",
    "\t",
    "漢",
    "\u{301}",
    "made-up",
    "-secret",
];

/// No output and no change of size brings the emulator down. The model gets neither a control
/// character nor a secret. Returns whether something was highlighted.
pub fn screens(input: &[u8]) -> bool {
    let mut screen = Screen::new("unused".into(), Arc::new(Redactor::new([SECRET])));
    for (index, field) in input.split(|byte| *byte == SEPARATOR).enumerate() {
        if let [rows, columns, ..] = field
            && index > 0
        {
            screen.resize(
                [rows, columns].map(|it| NonZeroU16::MIN.saturating_add(u16::from(it % 32))),
            );
        }
        screen.draw(&spell(field, WORDS));
    }
    screen.pause();
    let (text, highlighted) = screen.read();
    for part in highlighted.iter().chain([&text]) {
        assert!(!part.contains(SECRET), "{part:?}");
        assert!(
            !part.contains(|it: char| it.is_control() && it != '\n'),
            "{part:?}"
        );
    }
    highlighted.len() > 1
}
