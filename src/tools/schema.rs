//! JSON schemas in the small dialect that every client understands.
//!
//! One `type` a field, optional by absence from `required`, and no `$ref`, union or `format`.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

pub type Object = Map<String, Value>;

/// The schema of a tool's arguments, and the description from its doc comment.
pub fn input<T: JsonSchema>() -> (Object, String) {
    let mut schema = generate::<T>(SchemaSettings::default().for_deserialize());
    let description = schema
        .remove("description")
        .and_then(|text| text.as_str().map(String::from));
    schema.entry("properties").or_insert(json!({}));
    (schema, description.unwrap_or_default())
}

/// Some clients check an error against the output schema too, so it allows for one. Plain text has
/// none. It has no prose, which every tool that gives a run would repeat.
pub fn output<T: JsonSchema>() -> Option<Object> {
    let mut schema = generate::<T>(SchemaSettings::default().for_serialize());
    schema.retain(|key, _| key == "type" || key == "properties");
    schema.get_mut("properties")?["error"] = json!({
        "type": "object",
        "properties": { "code": { "type": "string" }, "message": { "type": "string" } },
    });
    remove(&mut schema, "description");
    Some(for_clients(schema))
}

/// Without the formats, which are cordon's own notes.
pub fn for_clients(mut schema: Object) -> Object {
    remove(&mut schema, "format");
    schema
}

fn remove(schema: &mut Object, keyword: &str) {
    visit(schema, &|schema| drop(schema.shift_remove(keyword)));
}

fn generate<T: JsonSchema>(settings: SchemaSettings) -> Object {
    let generator = settings
        .with(|settings| settings.inline_subschemas = true)
        .into_generator();
    let mut schema = generator
        .into_root_schema_for::<T>()
        .as_object()
        .cloned()
        .unwrap_or_default();
    visit(&mut schema, &flatten);
    schema
}

fn flatten(schema: &mut Object) {
    schema.retain(|key, value| !(matches!(key.as_str(), "$schema" | "title") || value.is_null()));
    // An `Option` shows as a second type, or as one more value of an enum.
    if let Some(kind @ Value::Array(_)) = schema.get_mut("type") {
        *kind = kind[0].take();
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description
            .split("\n\n")
            .map(|paragraph| paragraph.replace('\n', " "))
            .collect::<Vec<_>>()
            .join("\n\n");
    }
}

/// Calls `change` with `schema`, and with each schema in it.
fn visit(schema: &mut Object, change: &dyn Fn(&mut Object)) {
    change(schema);
    for (key, value) in schema {
        match (key.as_str(), value) {
            ("properties", Value::Object(fields)) => fields
                .values_mut()
                .filter_map(Value::as_object_mut)
                .for_each(|field| visit(field, change)),
            ("items" | "additionalProperties", Value::Object(inner)) => visit(inner, change),
            _ => {}
        }
    }
}
