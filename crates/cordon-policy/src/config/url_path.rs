//! The `paths` of a credential, and whether a request's path is safely among them.
//!
//! Servers differ in how they decode and tidy a path. So one that could mean two things matches
//! nothing.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde_with::{DeserializeFromStr, SerializeDisplay};

/// A path in which `*` stands for any text within one segment, or at the end for all the rest.
#[derive(Clone, Debug, SerializeDisplay, DeserializeFromStr)]
pub struct PathPattern {
    text: String,
    segments: Vec<String>,
}

/// A path that every server takes to lie where it seems to. Its segments are decoded.
pub struct PlainPath(Vec<String>);

impl PlainPath {
    /// `None` if a server might step upwards in it, or cut it short.
    pub fn new(path: &str) -> Option<Self> {
        // Some servers decode twice, and some take a backslash for a slash or drop a `;parameter`.
        let once = decode(path)?;
        let twice = decode(&once)?;
        let is_dots =
            |piece: &str| piece.contains('.') && piece.chars().all(|it| ". ".contains(it));
        let is_plain = decode(&twice)? == twice
            && !twice.contains(char::is_control)
            && !twice.split(['/', '\\', ';', '?', '#']).any(is_dots);
        if !is_plain {
            return None;
        }
        let mut segments = Vec::new();
        for segment in path.strip_prefix('/')?.split('/') {
            let segment = decode(segment)?;
            // npm writes @scope/name as one segment. Elsewhere an encoded slash is part of a name.
            match segment.split_once('/').filter(|_| segment.starts_with('@')) {
                Some((scope, name)) => segments.extend([scope, name].map(String::from)),
                None => segments.push(segment),
            }
        }
        Some(Self(segments))
    }
}

impl PathPattern {
    pub fn matches(&self, PlainPath(path): &PlainPath) -> bool {
        let mut path = path.iter();
        for (position, pattern) in self.segments.iter().enumerate() {
            let Some(segment) = path.next() else {
                return false;
            };
            let Some((start, end)) = pattern.split_once('*') else {
                if pattern != segment {
                    return false;
                }
                continue;
            };
            let Some(middle) = segment
                .strip_prefix(start)
                .and_then(|rest| rest.strip_suffix(end))
            else {
                return false;
            };
            if end.is_empty() && position + 1 == self.segments.len() {
                return true;
            }
            // A server could see another number of segments there.
            if segment.is_empty() || middle.contains(['/', '\\', '%', ';', '?', '#']) {
                return false;
            }
        }
        path.next().is_none()
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // People who know other globs write `**` for the rest.
        let single = text.strip_suffix("**").map(|start| format!("{start}*"));
        let PlainPath(segments) = PlainPath::new(single.as_deref().unwrap_or(text))
            .filter(|path| path.0.iter().all(|part| part.matches('*').count() <= 1))
            .filter(|_| !text.contains(['?', '#']))
            .ok_or_else(|| {
                format!(
                    "{text:?} is not a path like /repos/me/app/*, with no query, no `..` and at \
                     most one * between two slashes"
                )
            })?;
        Ok(Self {
            text: text.to_owned(),
            segments,
        })
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn decode(text: &str) -> Option<String> {
    Some(percent_decode_str(text).decode_utf8().ok()?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(pattern: &str, matching: &str, others: &str) {
        let pattern: PathPattern = pattern.parse().unwrap();
        let matches = |path| PlainPath::new(path).is_some_and(|path| pattern.matches(&path));
        for path in matching.split_whitespace() {
            assert!(matches(path), "{pattern} must match {path}");
        }
        for path in others.split_whitespace() {
            assert!(!matches(path), "{pattern} must not match {path}");
        }
    }

    #[test]
    fn a_path_that_only_looks_alike_does_not_match() {
        check(
            "/me/app/*",
            "/me/app/ /me/app/issues/1 /me/%61pp/x /me/app/compare/a...b /me/app/a%2Fb \
             /me/app/5%25",
            r"/me/app /me/app-docs/x /me/App/x //me/app/x /me%2fapp/x /me/app%2fx /x/me/app/y
              /me/app/../b /me/app/%2e%2E/b /me/app/..%2fb /me/app/%252e%252e/b /me/app/..;/b
              /me/app/..\b /me/app/..%5cb /me/app/..%20/b /me/app/..%00 /me/app/.%09./b
              /me/app/%c0%ae%c0%ae/b /me/app/%25252e%25252e/b /me/app/..%3f /me/app/x/../../b *",
        );
    }

    #[test]
    fn a_star_takes_one_segment_unless_it_is_last() {
        check(
            "/a/*/c",
            "/a/b/c",
            "/a/b/b/c /a/b%2fb/c /a//c /a/b/c/d /a/b%3f/c",
        );
        check("/a/*.tgz", "/a/b.tgz", "/a/b/c.tgz /a/b;.tgz");
        check(
            " /me/app.git** ",
            "/me/app.git /me/app.git/info/refs",
            "/me/app",
        );
        check("/user", "/user", "/user/ /users /user/keys");
    }

    #[test]
    fn an_encoded_slash_separates_only_a_scope_from_its_package() {
        for pattern in ["/@me/*", "/@me%2f*"] {
            check(
                pattern,
                "/@me%2fa /%40me%2Fa /@me/a/-/a.tgz",
                "/@men%2fa /@me%2f..%2fa",
            );
        }
        check(
            "/p/me%2Fapp/*",
            "/p/me%2fapp/x",
            "/p/me/app/x /p/me%2Fapp%2Fsub/x",
        );
    }

    #[test]
    fn what_is_no_pattern_is_refused() {
        for text in [
            "",
            "repos/*",
            "https://example.com/a",
            "/a?b",
            "/a/../b",
            "/**/a",
        ] {
            assert!(text.parse::<PathPattern>().is_err(), "{text}");
        }
    }
}
