//! An agent's settings as plain data, in whichever format their file's name says.

use std::path::Path;

use serde_json::Value;

#[derive(Clone, Copy)]
pub enum Format {
    /// With comments too.
    Json,
    Toml,
    Yaml,
}

impl Format {
    pub fn of(file: &Path) -> Option<Self> {
        match file.extension()?.to_str()? {
            "json" | "jsonc" => Some(Self::Json),
            "toml" => Some(Self::Toml),
            "yaml" | "yml" => Some(Self::Yaml),
            _ => None,
        }
    }

    /// The parser's error is not passed on, since it would quote the file.
    pub fn parse(self, content: &[u8]) -> Option<Value> {
        let text = str::from_utf8(content).ok()?.trim_start_matches('\u{feff}');
        match self {
            Self::Json => jsonc_parser::parse_to_serde_value(text, &Default::default()).ok(),
            Self::Toml => toml::from_str(text).ok(),
            Self::Yaml => yaml_serde::from_str(text).ok(),
        }
    }

    pub fn render(self, settings: &Value) -> Option<String> {
        match self {
            Self::Json => Some(settings.to_string()),
            Self::Toml => toml::to_string(settings).ok(),
            Self::Yaml => yaml_serde::to_string(settings).ok(),
        }
    }
}
