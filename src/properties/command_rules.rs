//! Splitting a command line, and system_run's rules.

use cordon_policy::config::{CommandRule, Commands, split_words};

use super::fields;

const WORDS: &[&str] = &[
    " ", " ", " ", " -l", " -a", " -R", " -n", " --color", " --exec", "l", "R", "5", "=", "-", "'",
    "\"", "\\", "$", ";", "|", "\n", "#", "file", "\t", "\r", "\u{a0}",
];

/// Words survive quoting, and a command that is let through has no flag that is off the list, as
/// `getopt` reads them. Returns whether it was let through.
pub fn command_rules(input: &[u8]) -> bool {
    let [rest] = fields(input, [WORDS]);
    if let Ok(quoted) = shlex::try_quote(&rest) {
        assert_eq!(
            split_words(&format!("x {quoted} y")).unwrap(),
            ["x", &rest, "y"]
        );
    }
    let Ok(words) = split_words(&format!("x status{rest}")) else {
        return false;
    };
    if !rest.contains(['\'', '"', '\\']) {
        let expected: Vec<_> = format!("x status{rest}")
            .trim()
            .split([' ', '\t'])
            .filter(|word| !word.is_empty())
            .map(String::from)
            .collect();
        assert_eq!(words, expected);
        assert!(
            !words
                .concat()
                .contains(['|', '&', ';', '<', '>', '`', '\n']),
            "{words:?}"
        );
    }

    let list = |words: &[&str]| Some(words.iter().copied().map(String::from).collect());
    let rule = CommandRule {
        subcommands: list(&["status"]),
        flags: list(&["-l", "-a", "-n", "--color"]),
        ..CommandRule::default()
    };
    if Commands([("x".to_owned(), rule)].into())
        .check(&words[0], &words[1..])
        .is_err()
    {
        return false;
    }
    assert_eq!(words[..2], ["x", "status"]);
    for word in words
        .iter()
        .filter(|word| word.starts_with('-') && *word != "--")
    {
        match word.strip_prefix("--") {
            Some(long) => assert_eq!(long.split('=').next(), Some("color")),
            None => {
                assert!(
                    word[1..]
                        .chars()
                        .all(|letter| "lan".contains(letter) || letter.is_ascii_digit()),
                    "{word}"
                )
            }
        }
    }
    true
}
