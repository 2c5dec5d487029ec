//! The config keys by which git runs a program or reads another file.
//!
//! They are from `Documentation/config/` in git 2.56, and from Git LFS.

use std::collections::BTreeSet;

use bstr::ByteSlice;

use super::entries::{Entry, Key, rewrite};

/// The last part, in lower case, of each key whose value is a program or a command line.
const COMMAND_KEYS: &str = "alternaterefscommand askpass browser cccmd clean cmd command defaultkeycommand \
    difffilter driver editor external fsmonitor gitproxy headercmd helper httpd packobjectshook pager path \
    process program receivepack recentobjectshook sendmailcmd smudge sshcommand standalonetransferagent \
    textconv tocmd tunnel uploadpack vcs";
/// The keys that name a file or a folder for git to obey, or to write.
const PATH_KEYS: [(&str, &str); 8] = [
    ("core", "hookspath"),
    ("core", "worktree"),
    ("http", "cookiefile"),
    ("include", "path"),
    ("includeif", "path"),
    ("init", "templatedir"),
    ("instaweb", "modulepath"),
    ("submodule", "gitdir"),
];

/// What people commonly set, by a key's last part. None of it runs anything that a run could have
/// written, so it stays whoever has set it.
const USUAL_COMMANDS: [(&str, &str); 8] = [
    (
        "editor",
        "vi|vim|nvim|nano|emacs|hx|helix|micro|true|code --wait|code -w|zed --wait|subl -w",
    ),
    ("pager", "|cat|less|less -R|less -FRX|more|delta"),
    ("difffilter", "delta --color-only"),
    ("helper", "|cache|store|libsecret|manager"),
    ("clean", "cat|git-lfs clean -- %f"),
    (
        "smudge",
        "cat|git-lfs smudge -- %f|git-lfs smudge --skip -- %f",
    ),
    (
        "process",
        "git-lfs filter-process|git-lfs filter-process --skip",
    ),
    ("textconv", "cat"),
];
/// An alias for one of these, with none but the following options, runs only git itself.
const USUAL_ALIASES: &str =
    "add branch checkout commit diff log pull push restore show stash status switch";
const USUAL_OPTIONS: &str = "-a -b -m -p -s -sb -v -1 --all --amend --cached --decorate --graph --no-edit --oneline \
    --short --staged --stat HEAD";

/// The command line that `entry` has git run, if it has one.
pub(super) fn command_in(entry: &Entry) -> Option<&[u8]> {
    let value = entry.text();
    match entry.key.parts() {
        ("submodule" | "include" | "includeif", "path") => None,
        // Without the `!`, these name one of git's own commands.
        ("alias", _) | ("submodule", "update") => value.strip_prefix(b"!"),
        ("remote" | "submodule", "url" | "pushurl")
        | ("branch", "remote" | "pushremote")
        | ("remote", "pushdefault") => value.strip_prefix(b"ext::"),
        ("url", _) => entry.key.subsection.as_deref()?.strip_prefix(b"ext::"),
        // Any other value is a host's name.
        ("sendemail", "smtpserver") => Some(value).filter(|value| value.contains(&b'/')),
        ("pager", _) | ("core", "fsmonitor") if entry.is_boolean() => None,
        ("pager", _) | ("lfs", "args") => Some(value),
        (_, name) => COMMAND_KEYS
            .split_whitespace()
            .any(|key| key == name)
            .then_some(value),
    }
}

/// Whether `entry` has git run something or take in another file, or switches on what does.
pub fn is_armed(entry: &Entry) -> bool {
    let value = entry.text();
    if is_usual(entry) {
        return false;
    }
    command_in(entry).is_some()
        || match entry.key.parts() {
            // Git's own commands take options that run things.
            ("alias" | "hook" | "protocol", _) => true,
            ("core", "excludesfile" | "attributesfile") | ("commit", "template") => {
                !value.first().is_some_and(u8::is_ascii_alphanumeric) && !value.starts_with(b".git")
                    || value.contains_str("..")
            }
            parts => PATH_KEYS.contains(&parts),
        }
}

fn is_usual(entry: &Entry) -> bool {
    let Ok(value) = str::from_utf8(entry.text()) else {
        return false;
    };
    let is_among = |list: &str, word| list.split_whitespace().any(|known| known == word);
    let mut words = value.split(' ');
    match entry.key.parts() {
        ("alias", _) => {
            words
                .next()
                .is_some_and(|word| is_among(USUAL_ALIASES, word))
                && words.all(|word| is_among(USUAL_OPTIONS, word))
        }
        (_, name) => USUAL_COMMANDS
            .iter()
            .any(|(key, values)| *key == name && values.split('|').any(|usual| usual == value)),
    }
}

/// Whether `entry` decides where git connects, and so who gets the user's code and credentials.
/// `known` is what the file had before.
pub fn redirects(entry: &Entry, known: &[Entry]) -> bool {
    match entry.key.parts() {
        ("url" | "credential", _) | ("remote", "pushurl" | "proxy") => true,
        ("http", name) => {
            name.starts_with("proxy") || name.starts_with("ssl") || name == "curloptresolve"
        }
        ("remote", "url") => known.iter().any(|other| other.key == entry.key),
        _ => false,
    }
}

/// `text` without the `unwanted` entries. Where one has replaced a value that `before` had, that is
/// back. `None` if `text` can't be parsed.
pub fn without(text: &[u8], unwanted: &[Entry], before: &[Entry]) -> Option<Vec<u8>> {
    let entries = Entry::parse_all(text)?;
    let keys: BTreeSet<&Key> = unwanted.iter().map(|entry| &entry.key).collect();
    let changes = keys.into_iter().map(|key| {
        let [left, earlier] = [&entries, before].map(|entries| {
            let kept = entries
                .iter()
                .filter(|it| it.key == *key && !unwanted.contains(it));
            Vec::from_iter(kept.map(|entry| entry.value.as_deref()))
        });
        (key, if left.is_empty() { earlier } else { left })
    });
    rewrite(text, &Vec::from_iter(changes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(text: &str) -> Entry {
        Entry::parse_all(text.as_bytes()).unwrap().remove(0)
    }

    #[test]
    fn keys_that_run_or_include_something_are_told_from_the_rest() {
        for armed in [
            "[CORE] FsMonitor = ./watch",
            "[core] hooksPath = :(optional)hooks",
            "[gc] recentObjectsHook = x",
            "[sendemail] smtpServer = /tmp/send",
            "[lfs \"customtransfer.x\"] path = x",
            "[lfs \"customtransfer.x\"] args = x",
            "[remote \"a\"] url = ext::sh -c x",
            "[url \"ext::x \"] insteadOf = https://",
            "[protocol \"ext\"] allow = always",
            "[hook \"lint\"] command = x",
            "[hook \"lint\"] event = pre-commit",
            "[alias \"x\"] command = -c core.pager=x log",
            "[submodule \"a\"] update = !x",
            "[includeIf \"onbranch:main\"] path = x",
            "[core] excludesFile = ~/.ssh/id",
            "[pager] status = x",
            "[core] editor = vim -S x",
            "[core] fsmonitor = cat",
            "[alias] l = log --output=x",
        ] {
            assert!(is_armed(&entry(armed)), "{armed}");
        }
        for plain in [
            "[core] fsmonitor = false",
            "[core] excludesFile = .gitignore-local",
            "[sendemail] smtpServer = smtp.example.com",
            "[remote \"a\"] url = ../lib",
            "[submodule \"a\"] update = rebase",
            "[submodule \"a\"] path = a",
            "[pager] status = false",
            "[user] name = A",
            "[core] editor = vim",
            "[filter \"lfs\"] clean = git-lfs clean -- %f",
            "[alias] st = status -sb",
        ] {
            assert!(!is_armed(&entry(plain)), "{plain}");
        }
    }
}
