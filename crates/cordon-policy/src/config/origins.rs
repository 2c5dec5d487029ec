//! Tells which file or project each rule of a profile comes from.

use toml::Value;

use super::profile::Profile;

/// Each source's name with its rules. A later one is laid over an earlier one.
#[derive(Default)]
pub struct Origins(Vec<(String, Value)>);

impl Origins {
    pub fn add(&mut self, name: impl ToString, rules: &Profile) {
        let rules = Value::try_from(rules).ok();
        self.0.extend(rules.map(|rules| (name.to_string(), rules)));
    }

    /// The source of `value`, which stands at the keys `path` or in the list there.
    pub fn of(&self, path: &[&str], value: &Value) -> Option<&str> {
        let has = |rules: &Value| {
            let found = path.iter().try_fold(rules, |table, key| table.get(key));
            found.is_some_and(|it| {
                it == value || it.as_array().is_some_and(|all| all.contains(value))
            })
        };
        let source = self.0.iter().rfind(|(_, rules)| has(rules));
        source.map(|(name, _)| name.as_str())
    }

    /// The source of the rule that `text` starts with, as in `read = ["/a"]`.
    pub fn of_rule(&self, text: &str) -> Option<&str> {
        let source = self.0.iter().rfind(|(_, rules)| states(rules, "", text));
        source.map(|(name, _)| name.as_str())
    }
}

fn states(value: &Value, key: &str, text: &str) -> bool {
    match value {
        Value::Table(table) => table.iter().any(|(key, value)| states(value, key, text)),
        Value::Array(items) => items.iter().filter_map(Value::as_str).any(|item| {
            let rest = text.strip_prefix("installs.").unwrap_or(text);
            rest.starts_with(&format!("{key} = [\"{item}\"]"))
        }),
        other => text.starts_with(&format!("{key} = {other}")),
    }
}
