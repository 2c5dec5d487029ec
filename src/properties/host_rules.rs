//! The network allow-list.

use cordon_policy::config::{HostRule, Target};

use super::fields;

pub const HOST_WORDS: &[&str] = &[
    "example.com",
    "example",
    ".com",
    "a",
    "A",
    ".",
    "*",
    "*.",
    "-",
    ":443",
    ":80",
    ":",
    "localhost",
    "127.0.0.1",
    "10.0.0.1",
    "[::1]",
    "::1",
    "[::ffff:10.0.0.1]",
    "[",
    "]",
    " ",
    "@",
    "0",
    "+",
];

/// A rule and a host both read back as they are shown, and the rule matches just as the manual
/// words it. Returns whether it matched.
pub fn host_rules(input: &[u8]) -> bool {
    let [wildcard, labels, shared] = fields(
        input,
        [
            &["*.", "*", "", "", "a."],
            &["a.", "b.", "a", "", ""],
            HOST_WORDS,
        ],
    );
    let Ok(rule) = format!("{wildcard}{shared}").parse::<HostRule>() else {
        return false;
    };
    assert_eq!(rule.to_string().parse().as_ref(), Ok(&rule));
    assert_eq!(
        format!(" {} ", rule.to_string().to_uppercase())
            .parse()
            .as_ref(),
        Ok(&rule)
    );

    let Ok(target) = Target::parse(&format!("{labels}{shared}"), 443) else {
        return false;
    };
    let shown = target.to_string();
    let listed = rule.to_string();
    assert_eq!(Target::parse(&shown, 1).as_ref(), Ok(&target));
    // It goes into a header, and into a command that the operator is told to paste.
    assert!(
        shown
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte)),
        "{shown}"
    );
    assert!(!shown.starts_with('-'), "{shown}");

    let labels = |text: &str| text.split(['.', ':']).map(String::from).collect::<Vec<_>>();
    let theirs = labels(&shown);
    let ours = labels(&listed);
    let is_name = shown.parse::<std::net::SocketAddr>().is_err();
    let expected = match &ours[..] {
        [star, port] if star == "*" => theirs.last() == Some(port),
        [star, rest @ ..] if star == "*" => {
            is_name && theirs.len() > rest.len() && theirs.ends_with(rest)
        }
        _ => shown == listed,
    };
    assert_eq!(rule.matches(&target), expected, "{listed} {shown}");
    expected
}
