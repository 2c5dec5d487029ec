//! Redacts a result by its type, which its JSON schema describes.
//!
//! Every string is text that may hold a secret, unless the type says otherwise. Keys, the values of
//! enums and keywords stay, so a secret that is a common word can't break a result's shape.

use std::any::TypeId;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::*;
use cordon_policy::redact::Redactor;
use parking_lot::Mutex;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::api::text::{KEYWORD, PAGE};
use crate::api::{Code, Result};

/// A result that may be shown to a client.
#[derive(Debug)]
pub struct Redacted(Value);

/// Whose secrets are out of a result's pages already.
#[derive(Clone, Copy, PartialEq)]
enum Pages {
    Ours,
    AnotherHosts,
}

impl Redacted {
    /// For a result that is made of nothing but redacted ones, the client's own words and fixed
    /// text.
    pub fn reshaped(result: &impl Serialize) -> Result<Self> {
        to_json(result).map(Self)
    }

    pub fn into_json(self) -> Value {
        self.0
    }

    pub fn of<T: Serialize + JsonSchema + 'static>(
        redactor: &Redactor,
        result: &T,
    ) -> Result<Self> {
        let mut json = to_json(result)?;
        walk(redactor, &mut json, &schema::<T>(), Pages::Ours);
        Ok(Self(json))
    }

    /// For what another cordon gives as a `T`. Whatever does not fit the type is taken for text.
    pub fn of_host<T: JsonSchema + 'static>(redactor: &Redactor, mut json: Value) -> Self {
        walk(redactor, &mut json, &schema::<T>(), Pages::AnotherHosts);
        Self(json)
    }

    /// A redacted copy. After an error there is none, and `value` must be withheld.
    pub fn copy<T: Serialize + DeserializeOwned + JsonSchema + 'static>(
        redactor: &Redactor,
        value: &T,
    ) -> Result<T> {
        serde_json::from_value(Self::of(redactor, value)?.0).map_err(|_| failure())
    }
}

fn walk(redactor: &Redactor, value: &mut Value, schema: &Value, pages: Pages) {
    match value {
        _ if schema["enum"]
            .as_array()
            .is_some_and(|variants| variants.contains(value)) => {}
        Value::String(_) if schema["format"] == KEYWORD => {}
        Value::String(_) if schema["format"] == PAGE => {}
        Value::String(text) => {
            if let Cow::Owned(redacted) = redactor.text(text) {
                *text = redacted;
            }
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| walk(redactor, item, &schema["items"], pages)),
        Value::Object(fields) => {
            for (key, field) in fields.iter_mut() {
                let own = schema["properties"]
                    .get(key)
                    .unwrap_or(&schema["additionalProperties"]);
                walk(redactor, field, own, pages);
            }
            if pages == Pages::AnotherHosts {
                redact_pages(redactor, fields, &schema["properties"]);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn redact_pages(redactor: &Redactor, fields: &mut Map<String, Value>, properties: &Value) {
    let is_base64 = fields
        .get("encoding")
        .is_some_and(|encoding| encoding == "base64");
    let mut has_found = false;
    for (_, field) in fields
        .iter_mut()
        .filter(|(key, _)| properties[key]["format"] == PAGE)
    {
        let Value::String(text) = field else { continue };
        let redacted = match is_base64.then(|| BASE64_STANDARD.decode(&*text)) {
            Some(Ok(bytes)) => BASE64_STANDARD.encode(redactor.part(&bytes, 0..bytes.len())),
            _ => redactor.text(text).into_owned(),
        };
        has_found |= redacted != *text;
        *text = redacted;
    }
    if has_found && properties.get("redacted").is_some() {
        fields.insert("redacted".into(), true.into());
    }
}

fn to_json(result: &impl Serialize) -> Result<Value> {
    serde_json::to_value(result).map_err(|_| failure())
}

/// Without its cause, since serde's errors quote the value.
fn failure() -> crate::api::Error {
    Code::Internal.because("the result is withheld, because it could not be redacted")
}

fn schema<T: JsonSchema + 'static>() -> Arc<Value> {
    static KNOWN: Mutex<BTreeMap<TypeId, Arc<Value>>> = Mutex::new(BTreeMap::new());
    let generate = || {
        let settings = SchemaSettings::default()
            .for_serialize()
            .with(|settings| settings.inline_subschemas = true);
        Arc::new(
            settings
                .into_generator()
                .into_root_schema_for::<T>()
                .to_value(),
        )
    };
    let mut known = KNOWN.lock();
    Arc::clone(known.entry(TypeId::of::<T>()).or_insert_with(generate))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;
    use crate::api::{OutputPage, Run};

    #[derive(Debug, Serialize, Deserialize, JsonSchema)]
    struct Strict {
        address: std::net::IpAddr,
    }

    #[test]
    fn a_value_that_does_not_survive_redaction_is_withheld() {
        let value = Strict {
            address: [192, 0, 2, 1].into(),
        };
        assert!(Redacted::copy(&Redactor::new(["other"]), &value).is_ok());
        let error = Redacted::copy(&Redactor::new(["192.0.2.1"]), &value).unwrap_err();
        assert!(error.message.contains("withheld") && !error.message.contains("192"));
    }

    #[test]
    fn a_key_of_any_name_is_redacted_unless_the_type_exempts_it() {
        let redactor = Redactor::new(["exited"]);
        let given = json!({ "state": "exited", "stdout": "exited", "content": "exited", "review": "exited" });
        assert_eq!(
            Redacted::of_host::<Run>(&redactor, given).into_json(),
            json!({ "state": "exited", "stdout": "[REDACTED]", "content": "[REDACTED]", "review": "[REDACTED]" })
        );
        let page = Redacted::of_host::<OutputPage>(&redactor, json!({ "content": "it exited" }));
        assert_eq!(page.into_json(), json!({ "content": "it [REDACTED]" }));
    }
}
