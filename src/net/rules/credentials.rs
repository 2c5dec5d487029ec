//! Puts a secret in the place of its placeholder, in the requests that its credential names.

use base64::prelude::{BASE64_STANDARD, Engine};
use bstr::ByteSlice;
use cordon_policy::config::{
    Credential, PlainPath, Profile, Secrets, TOKEN_USER, Target, VariableName, placeholder,
};
use http::header::HOST;
use http::{HeaderMap, HeaderValue, Method, Request};
use secrecy::{ExposeSecret, SecretString};

use crate::api::text::abridged;
use crate::api::{Denial, DenialKind};

/// Some servers let these change the method, the path or the host.
const OVERRIDES: [&str; 9] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-original-uri",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-host",
    "forwarded",
];

pub struct Credentials {
    profile: String,
    entries: Vec<Entry>,
}

struct Entry {
    name: VariableName,
    credential: Credential,
    placeholder: String,
    secret: Option<SecretString>,
}

impl Credentials {
    pub fn new(profile: &Profile, secrets: &Secrets) -> Self {
        let entry = |(name, credential): (&VariableName, &Credential)| Entry {
            name: name.clone(),
            credential: credential.clone(),
            placeholder: placeholder(name),
            secret: secrets.get(name).cloned(),
        };
        Self {
            profile: profile.name.clone(),
            entries: profile.credentials.iter().map(entry).collect(),
        }
    }

    /// Whether any is for `target`. No other host's TLS is decrypted.
    pub fn cover(&self, target: &Target) -> bool {
        self.entries.iter().any(|entry| entry.is_for(target))
    }

    /// The secrets that `target` may have been sent, in each form.
    pub fn secrets_for(&self, target: &Target) -> Vec<Vec<u8>> {
        let entries = self.entries.iter().filter(|entry| entry.is_for(target));
        let secrets =
            entries.filter_map(|entry| Some(entry.secret.as_ref()?.expose_secret().as_bytes()));
        secrets
            .flat_map(|secret| within_base64(secret).chain([secret.to_vec()]))
            .collect()
    }

    /// For a request over TLS to `target`. Returns each text that was put into it.
    pub fn fill<B>(
        &self,
        request: &mut Request<B>,
        target: &Target,
    ) -> Result<Vec<Vec<u8>>, Denial> {
        let mut sent = Vec::new();
        for entry in &self.entries {
            let header = &entry.credential.header.0;
            if !entry.is_in(request.headers()) {
                continue;
            }
            let secret = self
                .secret_for(entry, request, target)
                .map_err(|why| denial(request, "https", target, entry, &why))?;
            let values = request
                .headers_mut()
                .iter_mut()
                .filter(|(name, _)| name == header);
            for (_, value) in values {
                sent.extend(entry.put(secret, value));
            }
        }
        Ok(sent)
    }

    /// For a request that would go to `target` in the clear.
    pub fn check_plain<B>(&self, request: &Request<B>, target: &Target) -> Result<(), Denial> {
        match self
            .entries
            .iter()
            .find(|entry| entry.is_in(request.headers()))
        {
            Some(entry) => Err(denial(
                request,
                "http",
                target,
                entry,
                "a secret is sent only over https",
            )),
            None => Ok(()),
        }
    }

    /// The secret, or why this request does not get it.
    fn secret_for<'a, B>(
        &self,
        entry: &'a Entry,
        request: &Request<B>,
        target: &Target,
    ) -> Result<&'a str, String> {
        let Credential {
            paths,
            methods,
            header,
            ..
        } = &entry.credential;
        let name = &entry.name;
        let unlisted = |what: &str, key: &str| {
            let profile = &self.profile;
            Err(format!(
                "its {what} is not among the `{key}` of [credentials.{name}]; the operator can \
                 add it in the profile {profile}"
            ))
        };
        let headers = request.headers();
        let method = request.method();

        if !entry.is_for(target) {
            return unlisted("host", "hosts");
        }
        let hosts = headers
            .get_all(HOST)
            .iter()
            .map(|host| host.to_str().unwrap_or_default());
        let mut hosts = hosts.chain(request.uri().authority().map(|host| host.as_str()));
        if hosts.any(|host| Target::parse(host, 443).as_ref() != Ok(target)) {
            return Err("its Host header names another host than it was sent to".into());
        }
        if !headers
            .get_all(&header.0)
            .iter()
            .any(|value| entry.is_in_value(value))
        {
            return Err(format!(
                "the placeholder is replaced only in the header {header}"
            ));
        }
        if let Some(name) = OVERRIDES.iter().find(|name| headers.contains_key(**name)) {
            return Err(format!("its header {name} could make it another request"));
        }
        if [Method::TRACE, Method::CONNECT].contains(method) {
            return Err("that method would show the secret".into());
        }
        if !methods.is_empty() && methods.iter().all(|listed| listed.0 != method) {
            return unlisted("method", "methods");
        }
        if !paths.is_empty() {
            let path = PlainPath::new(request.uri().path()).ok_or(
                "its path has a `..` or an escape that a server could read as another path",
            )?;
            if !paths.iter().any(|pattern| pattern.matches(&path)) {
                return unlisted("path", "paths");
            }
        }
        match entry.secret.as_ref().map(ExposeSecret::expose_secret) {
            None => Err(format!(
                "cordon has no secret {name}; the operator can set it under [secrets]"
            )),
            Some(secret) if secret.contains(char::is_control) => Err("the secret holds a line \
                                                                      break or a control \
                                                                      character, which no header \
                                                                      can"
            .into()),
            Some(secret) => Ok(secret),
        }
    }
}

impl Entry {
    fn is_for(&self, target: &Target) -> bool {
        self.credential
            .hosts
            .iter()
            .any(|rule| rule.matches(target))
    }

    /// Whether the run means to sign in with it. In any other header it is just text.
    fn is_in(&self, headers: &HeaderMap) -> bool {
        [&self.credential.header.0, &http::header::AUTHORIZATION]
            .into_iter()
            .flat_map(|name| headers.get_all(name))
            .any(|value| self.is_in_value(value))
    }

    fn is_in_value(&self, value: &HeaderValue) -> bool {
        basic_login(value)
            .as_deref()
            .unwrap_or(value.as_bytes())
            .contains_str(&self.placeholder)
    }

    /// Returns the text in `value` that gives the secret away now, if it had the placeholder.
    fn put(&self, secret: &str, value: &mut HeaderValue) -> Option<Vec<u8>> {
        self.is_in_value(value).then_some(())?;
        let (filled, sent) = match basic_login(value) {
            Some(login) => {
                // As for git's remotes, a secret may bring its own user.
                let has_user = secret.contains(':')
                    && login == format!("{TOKEN_USER}:{}", self.placeholder).as_bytes();
                let login = if has_user {
                    secret.into()
                } else {
                    login.replace(&self.placeholder, secret)
                };
                let encoded = BASE64_STANDARD.encode(login);
                (
                    format!("Basic {encoded}").into_bytes(),
                    encoded.into_bytes(),
                )
            }
            None => (
                value.as_bytes().replace(&self.placeholder, secret),
                secret.into(),
            ),
        };
        *value = HeaderValue::from_bytes(&filled).ok()?;
        value.set_sensitive(true);
        Some(sent)
    }
}

/// What the base64 of any text that holds `secret` has in it. That depends on where it begins.
fn within_base64(secret: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let whole_groups = |start: usize| Some(secret.get(start..)?.as_chunks::<3>().0.as_flattened());
    (0..3)
        .filter_map(whole_groups)
        .map(|bytes| BASE64_STANDARD.encode(bytes).into_bytes())
}

/// `USER:PASSWORD`, if `value` is Basic authentication.
fn basic_login(value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("basic")
        .then(|| BASE64_STANDARD.decode(encoded.trim()).ok())?
}

fn denial<B>(
    request: &Request<B>,
    scheme: &str,
    target: &Target,
    entry: &Entry,
    why: &str,
) -> Denial {
    let whole = format!(
        "{} {scheme}://{target}{}",
        request.method(),
        request.uri().path()
    );
    let what = abridged(&whole, 300);
    Denial::new(
        DenialKind::Credential,
        &what,
        format_args!("{what} does not get {}: {why}", entry.name),
    )
}
