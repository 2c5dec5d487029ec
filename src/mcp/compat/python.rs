//! What shows of Python in the answers of the two servers that are written in it.

use std::io;
use std::ops::Range;

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use serde_json::{Map, Value};

/// As `json.dumps` writes it: with spaces, and in ASCII.
pub fn dumps(value: &Value) -> String {
    let mut text = Vec::new();
    // Neither a `Value` nor a `Vec` can fail.
    let _ = value.serialize(&mut Serializer::with_formatter(&mut text, Dumps));
    String::from_utf8_lossy(&text).into_owned()
}

struct Dumps;

impl Formatter for Dumps {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }

    fn write_string_fragment<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        fragment.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}

/// Reads a tool's arguments as pydantic does, or refuses them in its words.
pub fn validate(
    tool: &str,
    schema: &Map<String, Value>,
    arguments: &mut Map<String, Value>,
) -> Result<(), String> {
    let required = schema.get("required").and_then(Value::as_array);
    let mut faults = Vec::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let is_required = required.is_some_and(|names| names.iter().any(|it| it == name));
        let is_nullable = !is_required && field.get("default").is_none();
        let fault = match arguments.get_mut(name) {
            None if is_required => Some("Field required [type=missing]"),
            None => None,
            Some(Value::Null) if is_nullable => None,
            Some(value) => coerce(value, &field["type"]).err(),
        };
        faults.extend(fault.map(|fault| format!("\n{name}\n  {fault}")));
    }
    let (count, plural) = (faults.len(), if faults.len() == 1 { "" } else { "s" });
    match &*faults.concat() {
        "" => Ok(()),
        faults => Err(format!(
            "{count} validation error{plural} for {tool}Arguments{faults}"
        )),
    }
}

fn coerce(value: &mut Value, kind: &Value) -> Result<(), &'static str> {
    match (kind.as_str(), &*value) {
        (Some("string"), Value::String(_)) | (Some("array"), Value::Array(_)) => {}
        (Some("string"), _) => return Err("Input should be a valid string [type=string_type]"),
        (Some("array"), _) => return Err("Input should be a valid list [type=list_type]"),
        (_, Value::Bool(flag)) => *value = i64::from(*flag).into(),
        (_, Value::Number(number)) => match number.as_f64().filter(|it| it.fract() == 0.0) {
            Some(whole) => *value = number.as_i64().unwrap_or(whole as i64).into(),
            None => {
                return Err(
                    "Input should be a valid integer, got a number with a fractional \
                            part [type=int_from_float]",
                );
            }
        },
        (_, Value::String(_)) => {
            return Err(
                "Input should be a valid integer, unable to parse string as an integer \
                        [type=int_parsing]",
            );
        }
        _ => return Err("Input should be a valid integer [type=int_type]"),
    }
    Ok(())
}

/// As `repr` writes a string.
pub fn repr(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('\n', r"\n");
    if text.contains('\'') && !text.contains('"') {
        format!("\"{escaped}\"")
    } else {
        format!("'{}'", escaped.replace('\'', r"\'"))
    }
}

/// The text of an `OSError`.
pub fn os_error(errno: i32, path: &str) -> String {
    let error = io::Error::from_raw_os_error(errno).to_string();
    let cause = error.split(" (os error").next().unwrap_or_default();
    format!("[Errno {errno}] {cause}: {}", repr(path))
}

/// What `[start:end]` takes from a list of this length.
pub fn slice(length: usize, start: i64, end: i64) -> Range<usize> {
    let index = |index: i64| match usize::try_from(index) {
        Ok(index) => index.min(length),
        Err(_) => length.saturating_sub(index.unsigned_abs() as usize),
    };
    index(start)..index(end).max(index(start))
}

/// `shlex.split`. Unlike a shell, it knows no comment and no continued line.
pub fn split(line: &str) -> Result<Vec<String>, &'static str> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None, ' ' | '\t' | '\r' | '\n') => words.extend(word.take()),
            (None | Some('"'), '\\') => {
                let escaped = characters.next().ok_or("No escaped character")?;
                let stays = quote.is_some() && !matches!(escaped, '"' | '\\');
                let word = word.get_or_insert_default();
                word.extend(stays.then_some('\\'));
                word.push(escaped);
            }
            (None, '"' | '\'') => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (Some(open), _) if character == open => quote = None,
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    quote.map_or(Ok(words), |_| Err("No closing quotation"))
}
