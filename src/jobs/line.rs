//! Refuses input that a terminal would cut.
//!
//! Unless a program edits its lines itself, the kernel collects each line before the program gets
//! it, and silently drops what does not fit.

use crate::api::{Code, Result};

const MAX_LINE_BYTES: usize = 4095;
/// Enter, and the keys that hand a line over or throw it away: Ctrl-C, Ctrl-D, Ctrl-U, Ctrl-Z and
/// Ctrl-\.
const LINE_ENDS: &[u8] = b"\r\n\x03\x04\x15\x1a\x1c";

/// The line that the kernel may be collecting.
#[derive(Clone, Copy, Default)]
pub struct TypedLine {
    bytes: usize,
}

impl TypedLine {
    /// The line once `keys` are typed too. `reads_lines` is how the terminal is set now. That holds
    /// only up to the first Enter, which may start any program.
    pub fn after(self, keys: &[u8], reads_lines: bool) -> Result<Self> {
        let mut lengths = keys.split(|key| LINE_ENDS.contains(key)).map(<[u8]>::len);
        let first = lengths.next().filter(|_| reads_lines);
        let first = first.map_or(0, |length| self.bytes + length);
        let mut last = Self::default();
        for bytes in [first].into_iter().chain(lengths) {
            if bytes > MAX_LINE_BYTES {
                let error = format!(
                    "the terminal would cut a line of more than {MAX_LINE_BYTES} bytes, so nothing \
                     was typed"
                );
                return Err(Code::TooLarge.because(error).fix("put it in a file"));
            }
            last = Self { bytes };
        }
        Ok(last)
    }
}
