//! Carries git's fetches and pushes to the profile's repositories, and adds the token that the
//! sandbox never holds.
//!
//! A request only picks a repository and one of git's four operations. Its path is never passed on.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, LOCATION, SET_COOKIE};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use secrecy::{ExposeSecret, SecretString};

use super::forward::{Background, Reply, plain};
use super::gate::Gate;
use super::upstream;
use crate::config::{GIT_ROUTE, Profile, Remote, Secrets, VariableName};
use crate::wire::{Denial, DenialKind};

const OPERATIONS: [(Method, &str); 4] = [
    (Method::GET, "/info/refs?service=git-upload-pack"),
    (Method::POST, "/git-upload-pack"),
    (Method::GET, "/info/refs?service=git-receive-pack"),
    (Method::POST, "/git-receive-pack"),
];
/// Some servers let other headers change the method or the path.
const HEADERS: [&str; 8] = [
    "accept",
    "accept-encoding",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "transfer-encoding",
    "user-agent",
];

pub struct Remotes {
    /// In the profile's order.
    listed: Vec<(Remote, VariableName, Option<SecretString>)>,
    may_push: bool,
}

impl Remotes {
    pub fn new(profile: &Profile, secrets: &Secrets, may_push: bool) -> Self {
        let listed = profile
            .git
            .remotes
            .iter()
            .map(|(remote, name)| (remote.clone(), name.clone(), secrets.get(name).cloned()));
        Self {
            listed: listed.collect(),
            may_push,
        }
    }

    pub(super) async fn answer(
        &self,
        mut request: Request<Incoming>,
        gate: &Gate,
        background: &Background,
    ) -> Reply {
        let path = request
            .uri()
            .path_and_query()
            .map_or("", |path| path.as_str())
            .to_owned();
        let found = || {
            let (number, rest) = path.strip_prefix(GIT_ROUTE)?.split_once('/')?;
            let entry = self.listed.get(number.parse::<usize>().ok()?)?;
            Some((entry, rest, rest.strip_prefix(entry.0.bare_path())?))
        };
        let Some(((remote, name, secret), whole, rest)) = found() else {
            return plain(
                StatusCode::FORBIDDEN,
                "that is none of the repositories under [git.remotes]",
            );
        };
        let refuse = |why: &dyn std::fmt::Display| {
            gate.note_refusal(Denial::new(DenialKind::Git, remote, why));
            plain(StatusCode::FORBIDDEN, why)
        };

        let rest = rest.strip_prefix(".git").unwrap_or(rest);
        let Some((_, operation)) = OPERATIONS
            .iter()
            .find(|(method, path)| method == request.method() && *path == rest)
        else {
            // Git rewrites by prefix, so `app-docs` arrives here along with `app`. It goes on by
            // itself, with no token.
            return match HeaderValue::try_from(format!("{}/{whole}", remote.origin)) {
                Ok(address) if request.method() == Method::GET => {
                    let mut reply = plain(
                        StatusCode::TEMPORARY_REDIRECT,
                        "that is not under [git.remotes]",
                    );
                    reply.headers_mut().insert(LOCATION, address);
                    reply
                }
                _ => refuse(&format_args!(
                    "the token for {remote} is only for git's fetch and push"
                )),
            };
        };
        if !self.may_push && operation.ends_with("receive-pack") {
            return refuse(&format_args!(
                "a review run can't push to {remote}; apply its changes, and push from another run"
            ));
        }
        let Some(credential) = secret.as_ref().and_then(basic) else {
            return refuse(&format_args!(
                "{remote} needs the secret {name}; the operator can set it under [secrets]"
            ));
        };
        let Ok(uri) = format!("/{}{operation}", remote.path).parse() else {
            return refuse(&format_args!("{remote} is not a valid address"));
        };

        let passed = request
            .headers()
            .iter()
            .filter(|(name, _)| HEADERS.contains(&name.as_str()));
        let headers: HeaderMap = passed
            .map(|(name, value)| (name.clone(), value.clone()))
            .chain([(AUTHORIZATION, credential)])
            .collect();
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        match upstream::exchange(&remote.origin, request, gate, background).await {
            // Git would otherwise ask for a password.
            Ok(reply) if reply.status() == StatusCode::UNAUTHORIZED => refuse(&format_args!(
                "{remote} refused {name} (HTTP 401); the operator can change it under [secrets]"
            )),
            Ok(reply) if reply.status().is_redirection() => {
                let place = reply
                    .headers()
                    .get(LOCATION)
                    .and_then(|it| it.to_str().ok()?.split("/info/refs").next())
                    .unwrap_or("?");
                refuse(&format_args!(
                    "{remote} has moved to {place}; the operator can list that under [git.remotes]"
                ))
            }
            Ok(mut reply) => {
                reply.headers_mut().remove(SET_COOKIE);
                reply
            }
            Err(error) => plain(
                StatusCode::BAD_GATEWAY,
                format_args!("can't reach {remote}: {error}"),
            ),
        }
    }
}

/// Most forges take a token as the password of any user. For the others, the secret is
/// `USER:PASSWORD`.
fn basic(secret: &SecretString) -> Option<HeaderValue> {
    let user = if secret.expose_secret().contains(':') {
        ""
    } else {
        "x-access-token:"
    };
    let mut value = HeaderValue::try_from(format!(
        "Basic {}",
        BASE64_STANDARD.encode([user, secret.expose_secret()].concat())
    ))
    .ok()?;
    value.set_sensitive(true);
    Some(value)
}
