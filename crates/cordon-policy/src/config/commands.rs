//! system_run's allow-list: which programs, and with which subcommands, flags and paths.

use std::collections::BTreeMap;
use std::env;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::document::Document;
use super::patterns::Pattern;
use crate::api::{Code, Result};

const DEFAULT: &str = "git,python3,ls,cat,head,tail,grep,rg,which,whoami,hostname,uname,date,pwd,\
                       echo,wc,find,du,df,ps,uptime,free";

/// An absent list allows anything. An empty one allows nothing.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CommandRule {
    /// The arguments must begin with one of these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subcommands: Option<Vec<String>>,
    /// The only flags that may be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flags: Option<Vec<String>>,
    /// The only folders that the command sees, besides the system's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<String>>,
    /// What the command does not see. Only a drop-in's settings have this.
    #[serde(skip)]
    pub hide: Vec<Pattern>,
}

impl CommandRule {
    fn refused_flag<'a>(&self, args: &'a [String]) -> Option<&'a String> {
        let flags = self.flags.as_ref()?;
        args.iter().find(|arg| !is_permitted(arg, flags))
    }
}

#[derive(Debug)]
pub struct Commands(pub BTreeMap<String, CommandRule>);

impl Commands {
    /// `table` is `[commands]` in `document`.
    pub(super) fn new(
        table: Option<&BTreeMap<toml::Spanned<String>, CommandRule>>,
        document: &Document,
    ) -> Result<Self> {
        let mut rules = BTreeMap::new();
        for (name, rule) in table.into_iter().flatten() {
            if name.get_ref().trim().contains(['/', ' ']) {
                return Err(document.error_at(
                    name.span().start,
                    "a command is a bare name, with no path or argument",
                ));
            }
            rules.insert(name.get_ref().trim().to_owned(), rule.clone());
        }
        let names = env::var("ALLOWED_COMMANDS")
            .ok()
            .or_else(|| table.is_none().then(|| DEFAULT.to_owned()));
        let Some(names) = names else {
            return Ok(Self(rules));
        };
        Ok(Self(
            split_names(&names)
                .map(|name| {
                    (
                        name.to_owned(),
                        rules.get(name).cloned().unwrap_or_default(),
                    )
                })
                .collect(),
        ))
    }

    /// The entry with the longest name that the command begins with. A drop-in's may name a
    /// subcommand too.
    pub fn find(&self, name: &str, args: &[String]) -> Option<(&String, &CommandRule)> {
        let words = || [name].into_iter().chain(args.iter().map(String::as_str));
        let fits = |key: &str| key.split(' ').eq(words().take(key.split(' ').count()));
        self.0
            .iter()
            .rfind(|(key, _)| fits(key))
            .filter(|_| !name.contains('/'))
    }

    /// The first of `words` that goes on with no entry's name, or is a flag that the entry refuses.
    pub fn refused_argument<'a>(&self, words: &'a [String]) -> Option<&'a String> {
        let Some((key, rule)) = self.find(&words[0], &words[1..]) else {
            let in_common = |key: &String| {
                let pairs = key.split(' ').zip(words);
                pairs.take_while(|(own, word)| own == word).count()
            };
            return words.get(self.0.keys().map(in_common).max()?);
        };
        rule.refused_flag(&words[key.split(' ').count()..])
    }

    /// Returns the rule that allows `name` to run with `args`.
    pub fn check(&self, name: &str, args: &[String]) -> Result<&CommandRule> {
        let refuse = |what: String| {
            Err(Code::NotAllowed
                .because(what)
                .fix("see list_allowed_commands, or use exec"))
        };
        let Some((key, rule)) = self.find(name, args) else {
            return refuse(format!("`{name}` is not among system_run's commands"));
        };
        // A flag in front might take the next word as its value, so the subcommand has to come
        // first.
        let begins_with = |subcommand: &String| {
            let words: Vec<_> = subcommand.split_whitespace().collect();
            !words.is_empty() && args.get(..words.len()).is_some_and(|first| first == words)
        };
        if let Some(subcommands) = &rule.subcommands
            && !subcommands.iter().any(begins_with)
        {
            return refuse(format!(
                "`{name}` must be followed at once by one of: {}",
                subcommands.join(", ")
            ));
        }
        if let Some(flags) = &rule.flags
            && let Some(arg) = rule.refused_flag(&args[key.matches(' ').count()..])
        {
            return refuse(format!(
                "`{name}` may not be given `{arg}`; its flags are: {}",
                flags.join(" ")
            ));
        }
        Ok(rule)
    }
}

fn split_names(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ', '"', '\'', '\t', '\r', '\n', '\u{feff}'])
        .filter(|name| !name.is_empty())
}

/// `--` does not end the check: it may be another flag's value, and some programs read on past it.
fn is_permitted(arg: &str, flags: &[String]) -> bool {
    let listed = |flag: &str| flags.iter().any(|listed| listed.trim() == flag);
    match arg.strip_prefix('-') {
        None | Some("" | "-") => true,
        _ if listed(arg) => true,
        Some(long) if long.starts_with('-') => {
            arg.split_once('=').is_some_and(|(flag, _)| listed(flag))
        }
        // A cluster of short flags, of which the last may carry a number, as in `-qn5`.
        Some(cluster) => {
            let letters = cluster.trim_end_matches(|character: char| character.is_ascii_digit());
            let letters = if letters.is_empty() { cluster } else { letters };
            letters.chars().all(|letter| listed(&format!("-{letter}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, line: &str) -> bool {
        let commands = Commands([("x".to_owned(), toml::from_str(rule).unwrap())].into());
        commands
            .check(
                "x",
                &line
                    .split_whitespace()
                    .map(String::from)
                    .collect::<Vec<_>>(),
            )
            .is_ok()
    }

    #[test]
    fn flags_are_compared_one_by_one() {
        let rule = r#"flags = ["-l", "-a", "-n", "--color", "-name"]"#;
        for line in [
            "-la",
            "-l -a file",
            "--color=never",
            "-n5",
            "-name x",
            "- --",
        ] {
            assert!(allows(rule, line), "{line}");
        }
        for line in [
            "-lR",
            "--col",
            "--colors=x",
            "-5",
            "-- -R",
            "file -R",
            "-l=R",
        ] {
            assert!(!allows(rule, line), "{line}");
        }
    }

    #[test]
    fn a_subcommand_comes_first() {
        let rule = r#"subcommands = ["status", "stash list"]"#;
        assert!(allows(rule, "status -s") && allows(rule, "stash list"));
        for line in ["", "push", "-C status push", "stash", "stash drop"] {
            assert!(!allows(rule, line), "{line}");
        }
    }
}
