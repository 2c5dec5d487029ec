//! Copies a settings file in each of the formats that package managers use.
//!
//! Comments are left out, since people keep their old tokens there.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use serde_json::Value;
use xmltree::{Element, XMLNode};

use super::scrub::{Scrubber, pattern};
use crate::config::SettingsFormat;

/// `None` if `text` can't be parsed.
pub fn copy(format: SettingsFormat, text: &str, scrubber: &Scrubber<'_>) -> Option<String> {
    match format {
        SettingsFormat::Ini => Some(ini(text, scrubber)),
        SettingsFormat::Properties => Some(properties(text, scrubber)),
        SettingsFormat::Toml => {
            toml::to_string(&tree(toml::from_str(text).ok()?, "", scrubber)?).ok()
        }
        SettingsFormat::Yaml => match yaml_serde::from_str(text).ok()? {
            Value::Null => Some(String::new()),
            settings => yaml_serde::to_string(&tree(settings, "", scrubber)?).ok(),
        },
        SettingsFormat::Xml => xml(text, scrubber),
        SettingsFormat::Withheld => Some(String::new()),
        SettingsFormat::Script => Some(script(text, scrubber)),
        SettingsFormat::Text | SettingsFormat::Git => Some(scrubber.redact(text)),
    }
}

fn ini(text: &str, scrubber: &Scrubber<'_>) -> String {
    let mut settings: Vec<String> = Vec::new();
    let mut indent = usize::MAX;
    for line in text.lines().filter(|line| !is_comment(line, ['#', ';'])) {
        let depth = line.len() - line.trim_start().len();
        let line = line.trim();
        match settings.last_mut() {
            // For pip, a value goes on in the lines that are indented further. For npm, it does
            // not.
            Some(setting) if depth > indent && !has_key(line) => {
                *setting += &format!("\n    {line}")
            }
            _ => {
                indent = if line.starts_with('[') {
                    usize::MAX
                } else {
                    depth
                };
                settings.push(line.to_owned());
            }
        }
    }
    let copy = |setting: &String| {
        if setting.starts_with('[') {
            return Some(format!(
                "{}]\n",
                scrubber.redact(setting.split(']').next()?)
            ));
        }
        // For npm, a key alone means true.
        if setting
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte == b'-')
        {
            return scrubbed(setting, "", scrubber).map(|_| format!("{setting}\n"));
        }
        // npm has colons in its keys, and pip lets one stand for the `=`.
        let start = setting.lines().next()?;
        let end = [
            start.find('='),
            start.find(": "),
            start.ends_with(':').then(|| start.len() - 1),
            start.find(":http"),
        ];
        let (key, value) = setting.split_at(end.into_iter().flatten().min()?);
        let value = value[1..]
            .split([' ', '\t'])
            .take_while(|word| !word.starts_with(['#', ';']));
        let value = scrubbed(key, &Vec::from_iter(value).join(" "), scrubber)?;
        Some(format!(
            "{}={}\n",
            key.trim(),
            value.trim_start_matches(' ')
        ))
    };
    settings.iter().filter_map(copy).collect()
}

fn has_key(line: &str) -> bool {
    line.split_once('=')
        .is_some_and(|(key, _)| !key.contains("://"))
}

fn properties(text: &str, scrubber: &Scrubber<'_>) -> String {
    static SETTING: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"^("[^"]*"|(?:\\.|[^\s=:])+)(\s*[\s=:]\s*)(.*)$"#));
    let copy = |line: &str| {
        let (_, [key, separator, value]) = SETTING.captures(line.trim())?.extract();
        // Java writes `https\://`.
        let value = value
            .split(" #")
            .next()?
            .replace("\\:", ":")
            .replace("\\=", "=");
        Some(format!(
            "{key}{separator}{}\n",
            scrubbed(key, &value, scrubber)?
        ))
    };
    let mut settings = vec![String::new()];
    for line in text.lines().filter(|line| !is_comment(line, ['#', '!'])) {
        let start = settings.pop().unwrap_or_default();
        match line.trim().strip_suffix('\\') {
            Some(unfinished) => settings.push(start + unfinished),
            None => settings.extend([start + line.trim(), String::new()]),
        }
    }
    settings
        .iter()
        .filter_map(|setting| copy(setting))
        .collect()
}

fn is_comment(line: &str, marks: [char; 2]) -> bool {
    line.trim().is_empty() || line.trim_start().starts_with(marks)
}

/// The value that a line with this key may have, if any.
fn scrubbed(key: &str, value: &str, scrubber: &Scrubber<'_>) -> Option<String> {
    if let Some(placeholder) = scrubber.placeholder_for(value) {
        return Some(placeholder);
    }
    let key = key.trim().trim_matches(['"', '\'']).trim_end_matches("[]");
    let name = key.rsplit([':', '.']).next()?;
    (scrubber.admits(key, name) && scrubber.keeps(key)).then(|| scrubber.value(value))?
}

fn tree(value: Value, path: &str, scrubber: &Scrubber<'_>) -> Option<Value> {
    match value {
        Value::Object(fields) => {
            let copy = |(name, value): (String, Value)| {
                let name = scrubber.value(&name)?;
                if let Some(placeholder) = value
                    .as_str()
                    .and_then(|text| scrubber.placeholder_for(text))
                {
                    return Some((name, placeholder.into()));
                }
                let path = beneath(path, &name);
                scrubber
                    .admits(&path, &name)
                    .then(|| Some((name, tree(value, &path, scrubber)?)))?
            };
            Some(Value::Object(fields.into_iter().filter_map(copy).collect()))
        }
        Value::Array(items) => Some(
            items
                .into_iter()
                .filter_map(|item| tree(item, path, scrubber))
                .collect(),
        ),
        _ if !scrubber.keeps(path) => None,
        Value::String(text) => scrubber.value(&text).map(Value::String),
        other => Some(other),
    }
}

fn xml(text: &str, scrubber: &Scrubber<'_>) -> Option<String> {
    // Without the declaration, which may name the encoding that the text had before it was decoded.
    let body = text
        .trim_start()
        .strip_prefix("<?xml")
        .and_then(|rest| rest.split_once("?>"));
    let mut top = Element::parse(body.map_or(text, |(_, body)| body).as_bytes()).ok()?;
    scrub_element(&mut top, "", scrubber);
    let mut copy = Vec::new();
    top.write(&mut copy).ok()?;
    String::from_utf8(copy).ok()
}

fn scrub_element(element: &mut Element, path: &str, scrubber: &Scrubber<'_>) {
    // What an attribute's prefix was is not kept, and Maven needs none of them.
    element.attributes.clear();
    element.children.retain_mut(|node| match node {
        XMLNode::Element(child) => {
            let path = beneath(path, &child.name);
            scrub_element(child, &path, scrubber);
            scrubber.admits(&path, child.name.rsplit('.').next().unwrap_or_default())
        }
        XMLNode::Text(text) | XMLNode::CData(text) => {
            scrubber.keeps(path) && scrubber.value(text).map(|clean| *text = clean).is_some()
        }
        XMLNode::Comment(_) | XMLNode::ProcessingInstruction(..) => false,
    });
}

fn beneath(path: &str, name: &str) -> String {
    if path.is_empty() {
        name.to_owned()
    } else {
        format!("{path}.{name}")
    }
}

/// A script can hand a secret from one variable to the next. So if it mentions any, it keeps only
/// its addresses, and the strings that follow a word in `keep`.
fn script(text: &str, scrubber: &Scrubber<'_>) -> String {
    static PIECE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r#"(?s)//[^\n]*|/\*.*?\*/|(?:(\w+)[\s=:(]*)?(""".*?"""|'''.*?'''|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"#,
        )
    });
    let mut words = text.split(|character: char| !character.is_alphanumeric());
    let mentions_secret = words.any(|word| scrubber.is_secret(word));
    let copy = |piece: &Captures<'_>| {
        let Some(string) = piece.get(2).map(|string| string.as_str()) else {
            return String::new();
        };
        let word = piece.get(1).map_or("", |word| word.as_str());
        let is_harmless = !mentions_secret || string.contains("://") || scrubber.keeps(word);
        let copy = scrubber
            .value(string)
            .filter(|_| is_harmless && !scrubber.is_secret(word));
        piece[0].replace(string, copy.as_deref().unwrap_or("\"withheld\""))
    };
    PIECE.replace_all(text, copy).into_owned()
}
