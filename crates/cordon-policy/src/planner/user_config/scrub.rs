//! Decides which keys and values of the user's settings a run may have.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use secrecy::ExposeSecret;

use crate::config::{Names, SettingsFile, placeholder};
use crate::planner::context::PlanContext;
use crate::redact::Redactor;

/// The scheme, the user and password, the host and path, and the query. A list can follow.
static URL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"([A-Za-z][A-Za-z0-9+.-]*://)([^\s/"']*@)?([^\s?,;=|"']*)(\?[^\s,|"']*)?"#)
});
/// A name that is given a value, as in `-Dpassword=x`, `Authorization: x` and `--token x`.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"([\w-]+)["']?\s*[=:]\s*["']?[^\s"'$%]|(?:^|\s)--([\w-]+)\s+["']?[^\s"'$%-]"#)
});
/// A password that has no name: one with a slash in an address, which `URL` misses, or one that
/// follows `curl -u` or `sshpass -p`.
static STRAY_PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    let in_address = r"://[^\s/@:]*:[^\s@]*[^\d\s@/][^\s@/]*/[^\s@]*@";
    pattern(&format!(
        r"{in_address}|curl\b.*\s(-u|--user)[\s=]*\S+:[^\s$]|sshpass\s+-p"
    ))
});
/// Where conda has its token.
static TOKEN_IN_PATH: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([^/]+)/t/[^/]+/"));

pub struct Scrubber<'a> {
    secret: &'a Names,
    name_tables: &'a Names,
    rules: Option<&'a SettingsFile>,
    redactor: &'a Redactor,
    context: &'a PlanContext,
}

impl<'a> Scrubber<'a> {
    pub fn new(context: &'a PlanContext, rules: Option<&'a SettingsFile>) -> Self {
        Self {
            secret: &context.profile.settings.secret,
            name_tables: &context.profile.settings.name_tables,
            rules,
            redactor: &context.settings.redactor,
            context,
        }
    }

    /// If `value` is one of the profile's credentials, or the variable that holds one.
    pub fn placeholder_for(&self, value: &str) -> Option<String> {
        let value = value.trim().trim_matches(['"', '\'']);
        let variable = value
            .strip_prefix('$')
            .map(|name| name.trim_matches(['{', '}']));
        let secrets = &self.context.settings.secrets;
        let name = self.context.profile.credentials.keys().find(|name| {
            variable == Some(name.as_str())
                || secrets
                    .get(name)
                    .is_some_and(|secret| secret.expose_secret() == value)
        });
        name.map(placeholder)
    }

    /// `path` is the whole key with dots between its parts, and `name` is the last part.
    pub fn admits(&self, path: &str, name: &str) -> bool {
        let is_dropped = self.rules.is_some_and(|rules| rules.drop.matches(path));
        let table = path
            .strip_suffix(name)
            .and_then(|start| start.strip_suffix('.'));
        let is_secret =
            self.is_secret(name) && !table.is_some_and(|table| self.name_tables.matches(table));
        !is_dropped && !is_secret && !self.redactor.finds_any(path.as_bytes())
    }

    /// Whether `keep` lets a key with a plain value through.
    pub fn keeps(&self, path: &str) -> bool {
        self.rules
            .is_none_or(|rules| rules.keep.is_empty() || rules.keep.matches(path))
    }

    pub fn is_secret(&self, name: &str) -> bool {
        self.secret.matches(name)
    }

    /// `text` without what signs in to the addresses in it. `None` if it holds any other secret.
    pub fn value(&self, text: &str) -> Option<String> {
        let clean = self.without_sign_in(text);
        let has_secret = self.redactor.finds_any(clean.as_bytes())
            || self.sets_a_secret(&clean)
            || (has_any(&clean, &["@", "curl", "sshpass"]) && STRAY_PASSWORD.is_match(&clean));
        (!has_secret).then_some(clean)
    }

    fn sets_a_secret(&self, text: &str) -> bool {
        let mut words =
            text.split(|character: char| !character.is_alphanumeric() && !"_-".contains(character));
        if !words.any(|word| self.is_secret(word.trim_start_matches('-'))) {
            return false;
        }
        let rest = URL.replace_all(text, " ");
        let mut names = ASSIGNMENT
            .captures_iter(&rest)
            .filter_map(|found| found.get(1).or(found.get(2)));
        names.any(|name| self.is_secret(name.as_str()))
    }

    /// For text that has no keys.
    pub fn redact(&self, text: &str) -> String {
        self.redactor.text(&self.without_sign_in(text)).into_owned()
    }

    /// A password that is one of the profile's credentials stays, as its placeholder.
    pub fn without_sign_in(&self, text: &str) -> String {
        if !has_any(text, &["@", "?", "/t/"]) {
            return text.to_owned();
        }
        let clean = |url: &Captures<'_>| {
            let login = url.get(2).map_or("", |login| login.as_str());
            let password = login.find(':').map_or(0, |colon| colon + 1);
            let login = match self.placeholder_for(login[password..].trim_end_matches('@')) {
                Some(placeholder) => format!("{}{placeholder}@", &login[..password]),
                // Elsewhere the user's name is often the token itself.
                None if url[1].contains("ssh") && password == 0 => login.to_owned(),
                None => String::new(),
            };
            format!(
                "{}{login}{}",
                &url[1],
                TOKEN_IN_PATH.replace(&url[3], "$1/")
            )
        };
        URL.replace_all(text, clean).into_owned()
    }
}

/// Most settings need no pattern, and compiling and running those would slow every cold start.
pub fn has_any(text: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| text.contains(part))
}

pub fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the patterns are fixed, and tested")
}
