//! Reads arguments as models really send them: `"10"` for a number, `""` for nothing, a list as
//! JSON in a string.
//!
//! A value changes only if its schema leaves one sensible reading. Any other stays as it is, and
//! is then refused by name.

use serde_json::Value;

use super::schema::Object;
use crate::api::text::KEYWORD;

/// As a field's `format`: text of which even the empty one means something.
pub const VERBATIM: &str = "verbatim";
/// As a field's `format`: a file's mode in octal.
pub const OCTAL: &str = "octal";

pub fn conform(arguments: &mut Object, schema: &Object) {
    let required = schema.get("required").and_then(Value::as_array);
    arguments.retain(|name, value| {
        let field = &schema["properties"][name];
        convert(value, field);
        let is_required = required.is_some_and(|names| names.iter().any(|it| it == name));
        is_required || !means_nothing(value, field)
    });
}

/// Some models fill in every argument, also those that they don't mean.
fn means_nothing(value: &Value, schema: &Value) -> bool {
    // Such a list narrows the call. Without it, the call would do more than was asked.
    let must_have_items = schema.get("minItems").is_some();
    let is_free_text =
        schema["type"] == "string" && schema["format"] != KEYWORD && schema.get("enum").is_none();
    match value {
        _ if schema.is_null() || must_have_items || schema["format"] == VERBATIM => false,
        Value::String(text) if is_free_text => text.is_empty(),
        Value::String(text) => is_word_for_nothing(text),
        Value::Array(items) => items.is_empty() && schema["type"] == "object",
        _ => false,
    }
}

pub fn is_word_for_nothing(text: &str) -> bool {
    ["", "null", "none"].contains(&&*text.trim().to_ascii_lowercase())
}

fn convert(value: &mut Value, schema: &Value) {
    if let Some(converted) = converted(value, schema) {
        *value = converted;
    }
    match value {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| convert(item, &schema["items"])),
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| convert(field, &schema["additionalProperties"])),
        _ => {}
    }
}

fn converted(value: &Value, schema: &Value) -> Option<Value> {
    let parsed = |text: &str| serde_json::from_str::<Value>(text).ok();
    match (schema["type"].as_str()?, value) {
        ("boolean", Value::String(_) | Value::Number(_)) => {
            let word = value.as_str().map_or_else(
                || value.to_string(),
                |text| text.trim().to_ascii_lowercase(),
            );
            match &*word {
                "true" | "yes" | "1" => Some(true.into()),
                "false" | "no" | "0" => Some(false.into()),
                _ => None,
            }
        }
        ("number" | "integer", Value::String(text)) => {
            let number = parsed(text).filter(Value::is_number)?;
            converted(&number, schema).or(Some(number))
        }
        ("integer", Value::Number(number)) if number.is_f64() => {
            let number = number.as_f64()?;
            (number == (number as i64) as f64).then(|| (number as i64).into())
        }
        ("string", Value::String(text)) => {
            let mut variants = schema["enum"].as_array()?.iter();
            variants
                .find(|variant| {
                    variant
                        .as_str()
                        .is_some_and(|it| it.eq_ignore_ascii_case(text.trim()))
                })
                .cloned()
        }
        // 420 could also be the decimal for 0644.
        ("string", Value::Number(mode)) if schema["format"] == OCTAL && mode.as_u64()? <= 0o777 => {
            None
        }
        // Of 1.10, only 1.1 has arrived.
        ("string", Value::Number(number)) => (!number.is_f64()).then(|| number.to_string().into()),
        ("string", Value::Bool(flag)) => Some(flag.to_string().into()),
        ("string", Value::Array(items)) if items.len() == 1 => {
            items.first().filter(|item| item.is_string()).cloned()
        }
        ("object", Value::String(text)) => parsed(text).filter(Value::is_object),
        ("array", Value::String(text)) => parsed(text).filter(Value::is_array).or_else(|| {
            // With a separator in it, it could be one item or several.
            let is_one_word = !text.contains(|it: char| it.is_whitespace() || ",[".contains(it));
            (is_one_word && !is_word_for_nothing(text)).then(|| vec![value.clone()].into())
        }),
        _ => None,
    }
}
