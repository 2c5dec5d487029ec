//! Keeps an agent from taking a task such as `/login is broken` for one of its slash commands, in
//! which case the model would never see it.

use cordon_policy::config::Agent;

/// Agents look past white space for the slash, so it takes a word to hide it.
const LEAD_IN: &str = "Prompt: ";

#[derive(Default)]
pub struct SlashCommands {
    /// The names of those that come with the agent.
    pub builtin: Vec<String>,
    /// All that it offers, the user's own among them. Absent unless it has said.
    pub listed: Option<Vec<String>>,
}

impl SlashCommands {
    pub fn of(agent: &Agent) -> Self {
        Self {
            builtin: agent.builtin_commands.clone(),
            listed: None,
        }
    }

    /// Whether it depends on `listed` how `text` is sent.
    pub fn needs_list(&self, text: &str) -> bool {
        self.listed.is_none() && trimmed(text).starts_with('/')
    }

    /// Whether `text` is one of the agent's built-in commands, and nothing else.
    pub fn is_builtin(&self, text: &str) -> bool {
        let name = trimmed(text).strip_prefix('/');
        name.is_some_and(|name| self.builtin.iter().any(|builtin| builtin == name))
    }

    /// `text` as it is to be sent. It stays a command if it starts with one of the user's own, or
    /// is nothing but a built-in one.
    pub fn escape(&self, text: &str) -> String {
        // Gemini CLI takes `$ help` for `/help`.
        let Some(rest) = trimmed(text).strip_prefix(['/', '$']) else {
            return text.to_owned();
        };
        let name = rest.split_whitespace().next().unwrap_or_default();
        let is_among = |names: &Vec<String>| names.iter().any(|other| other == name);
        let is_unknown = trimmed(text).starts_with('/')
            && self.listed.as_ref().is_some_and(|names| !is_among(names));
        if is_unknown || (is_among(&self.builtin) && !self.is_builtin(text)) {
            format!("{LEAD_IN}{text}")
        } else {
            text.to_owned()
        }
    }
}

/// JavaScript counts a byte order mark as white space.
fn trimmed(text: &str) -> &str {
    text.trim_matches(|character: char| character.is_whitespace() || character == '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_own_commands_and_bare_built_in_ones_stay_commands() {
        let commands = SlashCommands {
            builtin: vec!["help".into()],
            listed: Some(vec!["help".into(), "mine".into()]),
        };
        for text in ["/mine", "/mine now", "/help\n", "see /help", "$5 is due"] {
            assert_eq!(commands.escape(text), text);
        }
        for text in [
            "/help is slow",
            "\u{feff} /login",
            "/mine/a.rs",
            "$ help",
            "/",
        ] {
            assert_eq!(commands.escape(text), format!("Prompt: {text}"));
        }
        assert_eq!(SlashCommands::default().escape("/bin/ls"), "/bin/ls");
    }
}
