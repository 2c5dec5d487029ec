//! What each subscription's login file holds, and how its tokens are refreshed. Each follows the
//! source of the agent that writes the file.
//!
//! No address is taken from a file, since earlier releases let runs change those.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use cordon_policy::config::Provider;
use http::header::CONTENT_TYPE;
use http::{Request, request};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::api::Timestamp;

const PLACEHOLDER: &str = "placeholder-cordon-adds-the-real-token";
/// Placeholders last until then, so that no agent tries to refresh them.
const FAR_OFF: Timestamp = Timestamp(4_102_444_800_000);
const OPENAI_CLAIMS: &str = "https://api.openai.com/auth";
const CODEX_CLIENT: &str = "app_EMoamEEZ73f0CkXaXp7hrann";

pub struct LoginData {
    provider: Provider,
    pub file: Value,
    /// The keys that lead to the object with the tokens.
    place: Vec<String>,
}

impl LoginData {
    /// `None` if it has no access token.
    pub fn parse(provider: Provider, text: &str) -> Option<Self> {
        let file: Value = serde_json::from_str(text).ok()?;
        let place = match provider {
            Provider::Chatgpt => vec!["tokens".into()],
            Provider::Nous => vec!["providers".into(), "nous".into()],
            // Its entries are named for their issuer and client.
            Provider::Xai => {
                let sessions = file
                    .as_object()?
                    .iter()
                    .filter(|(_, entry)| entry["key"].is_string());
                vec![
                    sessions
                        .max_by_key(|(_, entry)| entry["refresh_token"].is_string())?
                        .0
                        .clone(),
                ]
            }
        };
        Some(Self {
            provider,
            file,
            place,
        })
        .filter(|this| !this.access_token().is_empty())
    }

    fn tokens(&self) -> &Value {
        self.place
            .iter()
            .fold(&self.file, |object, key| &object[key])
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.tokens()[key].as_str()
    }

    pub fn access_token(&self) -> &str {
        self.text(self.provider.access_key()).unwrap_or_default()
    }

    /// What a request needs besides the token.
    pub fn account_headers(&self) -> Vec<(&'static str, &str)> {
        if self.provider != Provider::Chatgpt {
            return Vec::new();
        }
        let claims = claims(self.text("id_token").unwrap_or_default());
        let is_fedramp = claims[OPENAI_CLAIMS]["chatgpt_account_is_fedramp"] == true;
        let account = self.text("account_id").map(|id| ("chatgpt-account-id", id));
        account
            .into_iter()
            .chain(is_fedramp.then_some(("x-openai-fedramp", "true")))
            .collect()
    }

    pub fn expires(&self) -> Option<SystemTime> {
        let by_claim = || {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(
                claims(self.access_token())["exp"].as_u64()?,
            ))
        };
        let by_file = || {
            humantime::parse_rfc3339_weak(self.text("expires_at")?.trim_end_matches("+00:00")).ok()
        };
        by_claim().or_else(by_file)
    }

    /// The request's head and body, if the login can be refreshed.
    pub fn refresh_request(&self) -> Option<(request::Builder, String)> {
        let token = self.text("refresh_token")?;
        let request = Request::post(self.provider.token_endpoint().1);
        let (request, token_field) = match self.provider {
            Provider::Chatgpt => {
                let body = json!({ "client_id": CODEX_CLIENT, "grant_type": "refresh_token", "refresh_token": token });
                return Some((
                    request.header(CONTENT_TYPE, "application/json"),
                    body.to_string(),
                ));
            }
            Provider::Xai => (request, Some(token)),
            Provider::Nous => (request.header("x-nous-refresh-token", token), None),
        };
        let fields = [
            ("refresh_token", token_field),
            (
                "client_id",
                self.text("oidc_client_id").or(self.text("client_id")),
            ),
            ("principal_type", self.text("principal_type")),
            ("principal_id", self.text("principal_id")),
        ];
        let encode = |(name, value): (_, Option<_>)| {
            Some(format!(
                "&{name}={}",
                utf8_percent_encode(value?, NON_ALPHANUMERIC)
            ))
        };
        let form: String = fields.into_iter().filter_map(encode).collect();
        let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        Some((request, format!("grant_type=refresh_token{form}")))
    }

    /// Takes in the answer to a refresh.
    pub fn renew(&mut self, answer: &Value) {
        let lifetime = answer["expires_in"]
            .as_u64()
            .map(|seconds| Duration::from_secs(seconds.min(1 << 30)));
        let tokens = self
            .place
            .iter()
            .fold(&mut self.file, |object, key| &mut object[key]);
        let renamed = [
            ("access_token", self.provider.access_key()),
            ("refresh_token", "refresh_token"),
        ];
        for (name, key) in renamed
            .into_iter()
            .filter(|(name, _)| answer[name].is_string())
        {
            tokens[key] = answer[name].clone();
        }
        if self.provider == Provider::Chatgpt {
            if answer["id_token"].is_string() {
                tokens["id_token"] = answer["id_token"].clone();
            }
            self.file["last_refresh"] = json!(Timestamp::now());
        } else {
            tokens["expires_at"] = json!(lifetime.map(Timestamp::after));
        }
    }

    /// The file that a run gets.
    pub fn placeholders(&self) -> Value {
        let stand_in = |mut claims: Value| {
            claims["exp"] = (FAR_OFF.0 / 1000).into();
            let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
            format!(
                "{}.{}.{PLACEHOLDER}",
                encode(json!({ "typ": "JWT", "alg": "none" })),
                encode(claims)
            )
        };
        match self.provider {
            // Without an account, Codex does not ask for its workspace's settings.
            Provider::Chatgpt => {
                let plan = &claims(self.text("id_token").unwrap_or_default())[OPENAI_CLAIMS]["chatgpt_plan_type"];
                let token = stand_in(json!({ OPENAI_CLAIMS: { "chatgpt_plan_type": plan } }));
                let tokens = json!({ "id_token": token, "access_token": token, "refresh_token": PLACEHOLDER });
                json!({ "auth_mode": "chatgpt", "tokens": tokens, "last_refresh": Timestamp::now() })
            }
            // The rest of its entry has the account's privacy settings.
            Provider::Xai => {
                let mut entry = self.tokens().clone();
                entry["key"] = PLACEHOLDER.into();
                entry["refresh_token"] = PLACEHOLDER.into();
                entry["expires_at"] = json!(FAR_OFF);
                json!({ &self.place[0]: entry })
            }
            Provider::Nous => {
                let scope = self.text("scope").unwrap_or("inference:invoke");
                let token = stand_in(json!({ "scope": scope }));
                let nous = json!({
                    "access_token": token, "refresh_token": PLACEHOLDER, "expires_at": FAR_OFF, "scope": scope,
                    "agent_key": token, "agent_key_expires_at": FAR_OFF, "client_id": self.text("client_id"),
                    "inference_base_url": format!("https://{}/v1", self.provider.api_host()),
                });
                json!({ "version": 1, "active_provider": "nous", "providers": { "nous": nous } })
            }
        }
    }
}

/// Of a JSON Web Token. `Null` for any other.
fn claims(token: &str) -> Value {
    let read = || {
        serde_json::from_slice(
            &BASE64_URL_SAFE_NO_PAD
                .decode(token.split('.').nth(1)?)
                .ok()?,
        )
        .ok()
    };
    read().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fedramp_account_gets_that_header() {
        for is_fedramp in [true, false] {
            let claims = json!({ OPENAI_CLAIMS: { "chatgpt_account_is_fedramp": is_fedramp } });
            let id_token = format!(
                "e30.{}.x",
                BASE64_URL_SAFE_NO_PAD.encode(claims.to_string())
            );
            let file = json!({ "tokens": { "access_token": "made-up", "id_token": id_token } });
            let login = LoginData::parse(Provider::Chatgpt, &file.to_string()).unwrap();
            assert_eq!(
                login
                    .account_headers()
                    .contains(&("x-openai-fedramp", "true")),
                is_fedramp
            );
        }
    }
}
