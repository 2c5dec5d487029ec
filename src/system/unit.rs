//! A systemd unit's name, state and journal.

use std::collections::HashMap;
use std::str::FromStr;

use crate::api::host::Unit;
use crate::api::{Code, Error, Result};

const TYPES: [&str; 11] = [
    "service",
    "socket",
    "timer",
    "target",
    "mount",
    "automount",
    "path",
    "scope",
    "slice",
    "swap",
    "device",
];
const PROPERTIES: &str = "--property=Id,Description,LoadState,ActiveState,SubState,UnitFileState,StateChangeTimestamp,\
                          Result,MainPID,MemoryCurrent,NRestarts";

/// With its type. It can be taken for neither an option nor a pattern.
#[derive(Debug, PartialEq)]
pub struct UnitName(pub(super) String);

impl FromStr for UnitName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = plain_name(text, "unit", "@._:-")?;
        let has_type = name
            .rsplit_once('.')
            .is_some_and(|(_, kind)| TYPES.contains(&kind));
        Ok(Self(if has_type {
            name.to_owned()
        } else {
            format!("{name}.service")
        }))
    }
}

impl UnitName {
    /// Not `systemctl status`, which shows the arguments of the unit's processes.
    pub fn status_command(&self) -> Vec<String> {
        ["systemctl", "show", PROPERTIES, "--", &self.0]
            .map(String::from)
            .into()
    }
}

pub fn journal_command(unit: Option<&UnitName>, lines: usize) -> Vec<String> {
    let command = [
        "journalctl",
        "--no-pager",
        "--output=short-iso",
        &format!("--lines={lines}"),
    ]
    .map(String::from);
    command
        .into_iter()
        .chain(unit.map(|UnitName(name)| format!("--unit={name}")))
        .collect()
}

pub fn parse_status(shown: &str) -> Result<Unit> {
    let properties: HashMap<_, _> = shown
        .lines()
        .filter_map(|line| line.split_once('='))
        .collect();
    let optional = |name| {
        properties
            .get(name)
            .filter(|value| !value.is_empty())
            .map(|value| (*value).to_owned())
    };
    let text = |name| optional(name).unwrap_or_default();
    let number = |name| optional(name)?.parse().ok();
    if text("LoadState") == "not-found" {
        return Err(Code::NotFound.because(format_args!("there is no unit {}", text("Id"))));
    }
    Ok(Unit {
        name: text("Id"),
        description: text("Description"),
        load_state: text("LoadState"),
        active_state: text("ActiveState"),
        sub_state: text("SubState"),
        unit_file_state: optional("UnitFileState"),
        since: optional("StateChangeTimestamp"),
        result: optional("Result"),
        main_pid: number("MainPID").filter(|pid| *pid != 0),
        memory_bytes: number("MemoryCurrent"),
        restarts: number("NRestarts"),
    })
}
/// A name of this length still fits in that of a unit.
const MAX_NAME_BYTES: usize = 120;

/// Letters, digits and `marks`, beginning with a letter or digit.
pub(super) fn plain_name<'a>(text: &'a str, what: &str, marks: &str) -> Result<&'a str> {
    let name = text.trim();
    let is_plain = name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || marks.contains(character));
    is_plain.then_some(name).ok_or_else(|| {
        Code::InvalidArgument.because(format_args!("{text:?} is not the name of a {what}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_an_option_a_pattern_or_a_path() {
        for text in [
            "",
            "-H",
            "--root=/x",
            "a b",
            "a*",
            "a/b",
            "../a",
            ".",
            "a\nb",
            "a;b",
            "$a",
            "%h",
        ] {
            assert!(text.parse::<UnitName>().is_err(), "{text}");
        }
        assert_eq!(
            " getty@tty1 ".parse(),
            Ok(UnitName("getty@tty1.service".into()))
        );
        assert_eq!(
            "php8.2-fpm".parse(),
            Ok(UnitName("php8.2-fpm.service".into()))
        );
        assert_eq!("a.timer".parse(), Ok(UnitName("a.timer".into())));
    }
}
