//! A git config that a run has written.

use cordon_policy::git::{Entry, is_armed, without};

use super::{SEPARATOR, spell};

const WORDS: &[&str] = &[
    "\n[core]\n",
    "\n[CORE] ",
    "\n[remote \"a\"]\n",
    "\n[remote.A]\n",
    "\n[alias]\n",
    "\n[filter \"a\\\"b\"]\n",
    "\n\tpager = x",
    "\n\tPager",
    "\n\turl = ext::x",
    "\n\turl = ../lib",
    "\n\tname = ",
    "\n\tclean = x",
    " \"a b\" ",
    " ; x",
    "\\\n",
    "\\n",
    "\r",
];

/// Entries that are written read the same. Disarming leaves nothing armed, and keeps all else.
/// Returns whether something was armed.
pub fn git_config(input: &[u8]) -> bool {
    let text = spell(input.split(|it| *it == SEPARATOR).next().unwrap(), WORDS);
    let Some(entries) = Entry::parse_all(&text) else {
        return false;
    };
    if let Some(written) = Entry::write_all(&entries) {
        assert_eq!(Entry::parse_all(&written).as_ref(), Some(&entries));
    }
    let (armed, plain): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_armed);
    let Some(disarmed) = without(&text, &armed, &[]) else {
        return false;
    };
    let left = Entry::parse_all(&disarmed).unwrap();
    assert!(!left.iter().any(is_armed), "{left:?}");
    let by_key = |mut entries: Vec<Entry>| {
        entries.sort_by(|one, other| one.key.cmp(&other.key));
        entries
    };
    assert_eq!(by_key(left), by_key(plain));
    !armed.is_empty()
}
