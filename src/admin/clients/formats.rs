//! Puts cordon's entry into a client's file, and keeps the rest of the text, comments included.

use std::collections::BTreeSet;

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstRootNode};
use serde_json::{Map, Value, json};
use toml_edit::{Item, Table};

use crate::api::{Code, Error, Result};
use crate::operator::edit::parse_toml;

const NAME: &str = "cordon";

#[derive(Clone, Copy)]
pub enum Format {
    /// With comments and trailing commas, as editors allow.
    Json,
    Toml,
    Yaml,
}

impl Format {
    /// Always an object.
    pub fn parse(self, text: &str) -> Result<Value> {
        let value = match self {
            Self::Json => parse_json(text)?.to_serde_value().unwrap_or_default(),
            Self::Toml => toml::from_str(text).map_err(invalid)?,
            Self::Yaml => serde_json::to_value(
                yaml_serde::from_str::<yaml_serde::Value>(text).map_err(invalid)?,
            )
            .map_err(invalid)?,
        };
        match value {
            Value::Null => Ok(json!({})),
            Value::Object(_) => Ok(value),
            _ => Err(invalid("it holds no table of settings")),
        }
    }

    pub fn without_entry(self, text: &str, section: &str) -> Result<String> {
        Ok(match self {
            Self::Json => {
                let root = parse_json(text)?;
                let servers = root
                    .object_value()
                    .and_then(|top| top.object_value(section));
                servers
                    .and_then(|servers| servers.get(NAME))
                    .into_iter()
                    .for_each(|own| own.remove());
                root.to_string()
            }
            Self::Toml => toml_without(text, section)?,
            Self::Yaml => yaml_without(text, section),
        })
    }

    pub fn with_entry(
        self,
        text: &str,
        section: &str,
        entry: &Map<String, Value>,
    ) -> Result<String> {
        match self {
            Self::Json => json_with(text, section, entry),
            Self::Toml => toml_with(text, section, entry),
            Self::Yaml => Ok(yaml_with(
                text,
                section,
                entry,
                &self.parse(text)?[section][NAME],
            )),
        }
    }
}

fn parse_json(text: &str) -> Result<CstRootNode> {
    let strict = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..ParseOptions::default()
    };
    CstRootNode::parse(text, &strict).map_err(invalid)
}

/// Adds `item` to the array `key`, unless that has one with its `id`.
pub fn json_with_item(text: &str, key: &str, item: &Value) -> Result<String> {
    let root = parse_json(text)?;
    let top = root.object_value_or_set();
    if top.get(key).is_none() {
        // At the end, it would change the line before it by a comma.
        top.insert(0, key, CstInputValue::Array(Vec::new()));
    }
    let items = top
        .array_value(key)
        .ok_or_else(|| invalid(format_args!("its `{key}` is no list")))?;
    if !items
        .elements()
        .iter()
        .flat_map(|other| other.to_serde_value())
        .any(|other| other["id"] == item["id"])
    {
        items.append(input(item));
    }
    Ok(root.to_string())
}

pub fn json_without_item(text: &str, key: &str, id: &str) -> Result<String> {
    let root = parse_json(text)?;
    let items = root.object_value().and_then(|top| top.array_value(key));
    let own = items
        .iter()
        .flat_map(|items| items.elements())
        .filter(|item| item.to_serde_value().is_some_and(|item| item["id"] == id));
    own.for_each(|item| item.remove());
    Ok(root.to_string())
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        Value::Object(fields) => CstInputValue::Object(
            fields
                .iter()
                .map(|(key, it)| (key.clone(), input(it)))
                .collect(),
        ),
    }
}

fn json_with(text: &str, section: &str, entry: &Map<String, Value>) -> Result<String> {
    let root = parse_json(text)?;
    let own = root
        .object_value_or_set()
        .object_value_or_set(section)
        .object_value_or_set(NAME);
    for property in own.properties() {
        if !property
            .name()
            .and_then(|name| name.decoded_value().ok())
            .is_some_and(|name| entry.contains_key(&name))
        {
            property.remove();
        }
    }
    for (key, value) in entry {
        match own.get(key) {
            Some(property) if property.to_serde_value().as_ref() == Some(value) => {}
            Some(property) => property.set_value(input(value)),
            None => drop(own.append(key, input(value))),
        }
    }
    Ok(root.to_string())
}

fn toml_with(text: &str, section: &str, entry: &Map<String, Value>) -> Result<String> {
    let mut document = parse_toml(text)?;
    let before = Format::Toml.parse(text)?;
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let servers = document.entry(section).or_insert(Item::Table(implicit));
    let fresh = if servers.is_table() {
        toml_edit::table()
    } else {
        toml_edit::value(toml_edit::InlineTable::new())
    };
    let own = servers[NAME]
        .or_insert(fresh)
        .as_table_like_mut()
        .ok_or_else(|| invalid("its entry is no table"))?;
    let stale: Vec<_> = own
        .iter()
        .map(|(key, _)| key.to_owned())
        .filter(|key| !entry.contains_key(key))
        .collect();
    stale.iter().for_each(|key| drop(own.remove(key)));
    for (key, value) in entry
        .iter()
        .filter(|(key, value)| before[section][NAME][key] != **value)
    {
        let written = toml::Value::try_from(value).map_err(invalid)?.to_string();
        let mut written: toml_edit::Value = written.parse().map_err(invalid)?;
        match own.get_mut(key).and_then(Item::as_value_mut) {
            Some(old) => {
                *written.decor_mut() = old.decor().clone();
                *old = written;
            }
            None => drop(own.insert(key, Item::Value(written))),
        }
    }
    Ok(document.to_string())
}

/// No YAML library keeps comments, so this works on lines. JSON is valid YAML, which settles the
/// quoting.
fn yaml_with(text: &str, section: &str, entry: &Map<String, Value>, before: &Value) -> String {
    let mut lines: Vec<String> = text.lines().map(String::from).collect();

    let start = lines
        .iter()
        .position(|line| indent(line) == 0 && has_key(line, section))
        .unwrap_or_else(|| {
            lines.push(format!("{section}:"));
            lines.len() - 1
        });
    if let Some((key, rest)) = lines[start].split_once(':')
        && let Some(rest) = ["{}", "null", "~"]
            .iter()
            .find_map(|empty| rest.trim_start().strip_prefix(empty))
    {
        lines[start] = format!("{key}:{rest}");
    }
    let end = block_end(&lines, start);
    let step = lines[start + 1..end]
        .iter()
        .find(|line| has_content(line))
        .map_or(2, |line| indent(line));
    let own = (start + 1..end)
        .find(|index| indent(&lines[*index]) == step && has_key(&lines[*index], NAME));
    let own = own.unwrap_or_else(|| {
        lines.insert(end, String::new());
        end
    });
    let has_block = block_end(&lines, own) > own + 1;
    if !has_block {
        lines[own] = format!("{}{NAME}:", " ".repeat(step));
    }
    let margin = lines[own + 1..]
        .iter()
        .find(|line| has_block && has_content(line))
        .map_or(2 * step, |line| indent(line));
    let keys: BTreeSet<_> = entry
        .keys()
        .chain(before.as_object().into_iter().flat_map(Map::keys))
        .collect();
    for key in keys
        .into_iter()
        .filter(|key| !has_block || entry.get(*key) != before.get(*key))
    {
        let end = block_end(&lines, own);
        let old = (own + 1..end)
            .find(|index| indent(&lines[*index]) == margin && has_key(&lines[*index], key));
        // A list may stand level with its key.
        let items = |old: usize| {
            lines[old + 1..end]
                .iter()
                .take_while(|line| line.trim_start().starts_with("- "))
                .count()
        };
        // A table that only grows keeps its lines.
        if let (Some(old), Some(Value::Object(fields)), Some(earlier)) =
            (old, entry.get(key), before[key].as_object())
            && let Some(first) = lines[old + 1..block_end(&lines, old)]
                .iter()
                .find(|line| has_content(line))
            && lines[old]
                .split('#')
                .next()
                .is_some_and(|line| line.trim_end().ends_with(':'))
            && earlier
                .iter()
                .all(|(name, value)| fields.get(name) == Some(value))
        {
            let margin = " ".repeat(indent(first));
            let new = fields
                .iter()
                .filter(|(name, _)| !earlier.contains_key(*name));
            let end = block_end(&lines, old);
            lines.splice(
                end..end,
                new.map(|(name, value)| format!("{margin}{name}: {value}")),
            );
            continue;
        }
        let place = old.map_or(end..end, |old| {
            old..block_end(&lines, old).max(old + 1 + items(old))
        });
        lines.splice(
            place,
            entry
                .get(key)
                .map(|value| format!("{}{key}: {value}", " ".repeat(margin))),
        );
    }
    lines.join("\n") + "\n"
}

fn toml_without(text: &str, section: &str) -> Result<String> {
    let mut document = parse_toml(text)?;
    let servers = document.get_mut(section).and_then(Item::as_table_like_mut);
    let removed = servers.and_then(|servers| servers.remove(NAME));
    // The comments above a table belong to it, even if they head the whole file.
    let above = removed.as_ref().and_then(Item::as_table);
    let above = above.and_then(|table| table.decor().prefix()?.as_str());
    let mut edited = document.to_string();
    if let Some(comments) = above.filter(|above| above.contains('#')) {
        let unchanged = text.find(&format!("{comments}[")).unwrap_or(0);
        let place = edited.get(..unchanged).map_or(edited.len(), str::len);
        edited.insert_str(place, comments);
    }
    Ok(edited)
}

fn yaml_without(text: &str, section: &str) -> String {
    let mut lines: Vec<String> = text.lines().map(String::from).collect();
    let is_section = |line: &String| indent(line) == 0 && has_key(line, section);
    if let Some(start) = lines.iter().position(is_section) {
        let named = (start + 1..block_end(&lines, start)).filter(|at| has_key(&lines[*at], NAME));
        if let Some(own) = named.min_by_key(|at| indent(&lines[*at])) {
            lines.drain(own..block_end(&lines, own));
            // An empty section would be a null.
            if block_end(&lines, start) == start + 1 && !lines[start].contains('#') {
                lines.remove(start);
            }
        }
    }
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

fn has_content(line: &str) -> bool {
    !line.trim().is_empty() && !line.trim_start().starts_with('#')
}

fn has_key(line: &str, key: &str) -> bool {
    line.split_once(':')
        .is_some_and(|(own, _)| own.trim().trim_matches(['"', '\'']) == key)
}

/// Just past the last line that is indented further than the one at `start`.
fn block_end(lines: &[String], start: usize) -> usize {
    let following = lines
        .iter()
        .enumerate()
        .skip(start + 1)
        .filter(|(_, line)| has_content(line));
    let inner = following.take_while(|(_, line)| indent(line) > indent(&lines[start]));
    inner.last().map_or(start, |(index, _)| index) + 1
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Code::InvalidArgument.because(cause)
}
